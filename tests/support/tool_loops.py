"""One tool loop through each of the three APIs. Each yields every turn's prompt, cached and output tokens.

They send back just what the official clients were given. `result` makes the tool's result for a turn's number.
"""

import itertools

import anthropic
import openai


def chat_loop(url, model, task, schemas, result, extra):
    client, messages = openai.OpenAI(base_url=f"{url}/v1", api_key="unused"), [{"role": "user", "content": task}]
    tools = [{"type": "function", "function": {"name": name, "parameters": one}} for name, one in schemas.items()]
    for turn in itertools.count():
        reply = client.chat.completions.create(model=model, messages=messages, tools=tools, extra_body=extra)
        messages.append(message := reply.choices[0].message)
        messages += [{"role": "tool", "tool_call_id": call.id, "content": result(turn)} for call in message.tool_calls]
        yield reply.usage.prompt_tokens, reply.usage.prompt_tokens_details.cached_tokens, reply.usage.completion_tokens


def responses_loop(url, model, task, schemas, result, extra):
    """It sends the whole history in one turn, and `previous_response_id` in the next."""
    client, items = openai.OpenAI(base_url=f"{url}/v1", api_key="unused"), [{"role": "user", "content": task}]
    tools, history = [{"type": "function", "name": name, "parameters": one} for name, one in schemas.items()], {}
    for turn in itertools.count():
        reply = client.responses.create(model=model, tools=tools, extra_body=extra, **history or {"input": items})
        calls = [item for item in reply.output if item.type == "function_call"]
        outputs = [{"type": "function_call_output", "call_id": call.call_id, "output": result(turn)} for call in calls]
        items += [*reply.output, *outputs]
        history = {} if history else {"input": outputs, "previous_response_id": reply.id}
        yield reply.usage.input_tokens, reply.usage.input_tokens_details.cached_tokens, reply.usage.output_tokens


def messages_loop(url, model, task, schemas, result, extra):
    """Its system prompt has a header that differs in every request, as Claude Code's has."""
    client, messages = anthropic.Anthropic(base_url=url, api_key="unused"), [{"role": "user", "content": task}]
    tools = [{"name": name, "input_schema": one} for name, one in schemas.items()]
    if extra.get("tool_choice") == "required":
        extra = extra | {"tool_choice": {"type": "any"}}
    asked = {"model": model, "max_tokens": 1000, "tools": tools, "thinking": {"type": "adaptive"}, "extra_body": extra}
    for turn in itertools.count():
        system = [{"type": "text", "text": f"x-anthropic-billing-header: cc_version=2.1.0; cch={turn:05x};"}]
        reply = client.messages.create(system=system, messages=messages, **asked)
        uses = [block for block in reply.content if block.type == "tool_use"]
        blocks = [{"type": "tool_result", "tool_use_id": use.id, "content": result(turn)} for use in uses]
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": blocks}]
        cached = reply.usage.cache_read_input_tokens
        yield reply.usage.input_tokens + cached, cached, reply.usage.output_tokens


LOOPS = {"Chat completions": chat_loop, "Responses": responses_loop, "Messages": messages_loop}


def cached_and_reusable(turns):
    """A turn can reuse the last one's prompt and output, but for the final token, which the model never read."""
    return sum(cached for _, cached, _ in turns[1:]), sum(prompt + output - 1 for prompt, _, output in turns[:-1])

"""An agent's loop through the Responses and Messages APIs, under each family's real template.

A turn's prompt and the model's answer must begin the next turn's prompt, or the prefix cache would miss.
"""

import asyncio
import json

import msgspec
import pytest

from octavo.protocol.messages.logprobs import Logprobs
from octavo.protocol.messages.requests import Chat, Delta, Finished, Options
from octavo.services.serving.anthropic.events import MessageWriter
from octavo.services.serving.anthropic.requests import MessagesRequest
from octavo.services.serving.responses.events import ResponseWriter
from octavo.services.serving.responses.requests import ResponsesRequest
from octavo.services.serving.responses.store import MemoryStore
from octavo.services.serving.responses.stored import StoredResponses
from octavo.services.tokenizer.inputs.chat import Conversation
from octavo.services.tokenizer.tools.parser import OutputParser
from octavo.services.tokenizer.vocabulary import Vocabulary
from support.grammars import closed
from support.models import llama2_style_tokenizer
from support.templates import real_templates

# Each template, with what ends a turn of calls.
FAMILIES = {
    "Qwen3.5-4B": "<|im_end|>",
    "Qwen-Qwen3-0.6B": "<|im_end|>",
    "openai-gpt-oss-120b": "<|call|>",
    "google-gemma-4-31B-it": "<|tool_response>",
    "GLM-4.7-Flash": "<|observation|>",
    "deepseek-ai-DeepSeek-V3.2": "<\uff5cend▁of",
    "deepseek-ai-DeepSeek-V4": "<\uff5cend▁of",
    "moonshotai-Kimi-K2": "<|im_end|>",
    "MiniMax-M2": "[e~[",
    "LFM2.5-8B-A1B": "<|im_end|>",
    "meta-llama-Llama-3.1-8B-Instruct": "<|eot_id|>",
    "mistralai-Ministral-3-14B-Reasoning-2512": "</s>",
}
ARGUMENTS = {"code": '  print("é")\n', "digits": "007", "flag": False, "lines": [1, "2"], "ratio": 1e-07, "size": 2.0}
_TYPES = {str: "string", bool: "boolean", list: "array", float: "number"}
SCHEMA = closed(**{name: {"type": _TYPES[type(value)]} for name, value in ARGUMENTS.items()})
TOOL = {"name": "edit", "description": "Edits."}
TASK = {"role": "user", "content": "Mend it."}


class ResponsesAgent:
    def __init__(self):
        self._items = [TASK]

    async def ask(self):
        tools = [TOOL | {"type": "function", "parameters": SCHEMA}]
        body = {"instructions": "Be brief.", "input": self._items, "tools": tools, "reasoning": {"effort": "medium"}}
        request, stored = ResponsesRequest(body), StoredResponses(MemoryStore(0, 0), None)
        await request.translate(stored)
        return request.chat.request(), ResponseWriter(request, "m", stored)

    def take(self, reply):
        results = [{"type": "function_call_output", "call_id": reply["output"][-1]["call_id"], "output": "Done."}]
        self._items += reply["output"] + results


class MessagesAgent:
    def __init__(self):
        self._messages = [TASK]

    async def ask(self):
        body = {"system": "Be brief.", "messages": self._messages, "tools": [TOOL | {"input_schema": SCHEMA}]}
        request = await MessagesRequest.parse(body | {"thinking": {"type": "adaptive"}})
        return request.chat.request(), MessageWriter(request, "m", 1000)

    def take(self, reply):
        results = [{"type": "tool_result", "tool_use_id": reply["content"][-1]["id"], "content": "Done."}]
        self._messages += [{"role": "assistant", "content": reply["content"]}, {"role": "user", "content": results}]


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    tokenizer = llama2_style_tokenizer()
    tokenizer.chat_template = real_templates()[request.param]
    return Vocabulary(tokenizer), FAMILIES[request.param]


def answer_after(prompt, body, vocabulary, turn_end):
    """What a model would write that was trained on the template."""
    call = {"id": "abcdefghi", "function": {"name": "edit", "arguments": json.dumps(ARGUMENTS, ensure_ascii=False)}}
    turn = {"role": "assistant", "content": "", "reasoning_content": "First this.\n\nThen that.", "tool_calls": [call]}
    messages = [*body.messages, turn, {"role": "tool", "tool_call_id": call["id"], "content": "Done."}]
    whole = Conversation(Chat(messages), Options(tools=body.tools, reasoning_effort="medium"), vocabulary).text
    assert whole.startswith(prompt)
    return whole[len(prompt) : whole.index(turn_end, len(prompt))]


@pytest.mark.parametrize("agent_class", [ResponsesAgent, MessagesAgent])
def test_a_turns_prompt_and_answer_begin_the_next_prompt(family, agent_class):
    async def check():
        (vocabulary, turn_end), agent, so_far = family, agent_class(), ""
        for _ in range(4):
            body, writer = await agent.ask()
            chat = Conversation(body.chat(), body.options(), vocabulary)
            assert chat.text.startswith(so_far)
            answer, parser = answer_after(chat.text, body, vocabulary, turn_end), OutputParser(chat.form)
            for char in [*answer, ""]:
                text, reasoning, calls = parser.feed(char, ended=not char)
                reason = None if char else "tool_calls"
                writer.feed(Delta(0, 0, text, [], Logprobs(), reason, reasoning=reasoning, calls=tuple(calls)))
            await writer.finish(Finished(0, 0, 0, 0, []))
            agent.take(json.loads(msgspec.json.encode(writer.whole)))
            so_far = chat.text + answer

    asyncio.run(check())

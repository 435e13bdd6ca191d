"""The Messages API on the wire, held to the types of Anthropic's client."""

import json
import re

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent

from support.agents import CALLS, GREETING, MAX_LENGTH, OFF_SCRIPT, PREFACE, SCHEMAS, THOUGHT, WARM, stream, validate

PATH = "/v1/messages"
TOOLS = [{"name": name, "input_schema": schema} for name, schema in SCHEMAS.items()]
THINKING = {"thinking": {"type": "adaptive"}}
EVENTS = pydantic.TypeAdapter(RawMessageStreamEvent)


@pytest.fixture
def messages(agent_server):
    return anthropic.Anthropic(base_url=agent_server.url, api_key="unused", max_retries=0).messages


def user(content):
    return {"role": "user", "content": content}


def ask(text, **more):
    return {"model": "m", "max_tokens": 1000, "messages": [user(text)], **more}


def total_input(usage):
    return usage["input_tokens"] + usage["cache_read_input_tokens"]


def both(server, body):
    """The whole message, once the events are seen to add up to the same."""
    status, message = server.call(f"{PATH}?beta=true", body)
    assert status == 200, message
    start, *events, ending, stop = [event for event in stream(server, PATH, body) if event["type"] != "ping"]
    for event in (start, *events, ending, stop):
        EVENTS.validate_json(json.dumps(event), strict=True)
    blocks, fragments = [], ""
    for event in events:
        if event["type"] == "content_block_start":
            blocks.append(block := event["content_block"])
        elif event["type"] == "content_block_delta":
            [(key, text)] = [(key, text) for key, text in event["delta"].items() if key != "type"]
            if key == "partial_json":
                fragments += text
            else:
                block[key] += text
        elif block["type"] == "tool_use":
            block |= {"input": json.loads(fragments), "id": message["content"][event["index"]]["id"]}
            fragments = ""
        assert event["index"] == len(blocks) - 1
    assert (start["type"], stop["type"], blocks) == ("message_start", "message_stop", message["content"])
    assert ending["delta"].items() <= message.items()
    assert start["message"]["usage"]["input_tokens"] == total_input(ending["usage"]) == total_input(message["usage"])
    return validate(Message, message)


def answered(message, *outputs):
    uses = [block for block in message["content"] if block["type"] == "tool_use"]
    pairs = zip(uses, outputs, strict=True)
    blocks = [{"type": "tool_result", "tool_use_id": use["id"], "content": output} for use, output in pairs]
    return [{"role": "assistant", "content": message["content"]}, user(blocks)]


def test_thinking_text_and_calls_come_as_blocks_in_the_models_order(agent_server):
    message = both(agent_server, ask("Weather?", tools=TOOLS, **THINKING))
    thinking, text, *uses = message["content"]
    assert (thinking["thinking"], text["text"], message["stop_reason"]) == (THOUGHT, PREFACE, "tool_use")
    assert [(use["name"], use["input"]) for use in uses] == CALLS
    kinds = [block["type"] for block in both(agent_server, ask("Between!", tools=TOOLS))["content"]]
    assert kinds == ["tool_use", "text", "tool_use"]
    message = both(agent_server, ask("Hi"))
    assert (message["content"], message["stop_reason"]) == ([{"type": "text", "text": GREETING}], "end_turn")


def test_a_model_thinks_only_when_asked_to(messages):
    for more, first in (
        ({}, "text"),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}, "text"),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, "thinking"),
        ({"output_config": {"effort": "low"}}, "thinking"),
    ):
        assert messages.create(**ask("Weather?", tools=TOOLS, **more)).content[0].type == first


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_reply_that_is_sent_back_is_the_start_of_the_next_prompt(agent_server, messages, display):
    body = ask("Weather?", tools=TOOLS, thinking={"type": "adaptive", "display": display})
    first = both(agent_server, body)
    assert first["content"][0]["thinking"] == ("" if display == "omitted" else THOUGHT)
    body["messages"] += answered(first, "21", [{"type": "text", "text": "noon"}])
    second, seen = both(agent_server, body), total_input(first["usage"]) + first["usage"]["output_tokens"]
    assert second["content"][0]["text"] == WARM
    assert total_input(second["usage"]) == seen + len("[tool]21[tool]noon") + 1
    assert second["usage"]["cache_read_input_tokens"] >= seen - 16
    del body["max_tokens"]
    assert messages.count_tokens(**body).input_tokens == total_input(second["usage"])


def test_the_matched_stop_sequence_is_named(agent_server):
    message = both(agent_server, ask("Hi", stop_sequences=["!", "o w", " w"]))
    assert (message["content"][0]["text"], message["stop_reason"]) == ("Hell", "stop_sequence")
    assert message["stop_sequence"] == "o w"


def test_a_prefill_is_continued(messages):
    reply = messages.create(**ask("Hi") | {"messages": [user("Hi"), {"role": "assistant", "content": "Hello"}]})
    assert reply.content[0].text == GREETING.removeprefix("Hello")
    reply = messages.create(**ask("Hi") | {"messages": [user("Hi"), {"role": "assistant", "content": []}]})
    assert reply.content[0].text == GREETING


def test_input_that_is_cut_or_malformed_is_still_an_object_and_can_be_sent_back(agent_server, messages):
    cut = both(agent_server, ask("Weather?", tools=TOOLS, max_tokens=4))
    assert cut["stop_reason"] == "max_tokens"
    assert cut["content"][-1]["input"] == {"city": "Oslo", "INVALID_JSON": '{"city": "Oslo", "da'}
    body = ask("Stumble!", tools=TOOLS)
    with messages.stream(**body) as events:
        [use] = events.get_final_message().content
    assert use.input == {"city": "a\nb", "INVALID_JSON": '{"city": "a\nb", "days": two}'}
    body["messages"] += answered(both(agent_server, body), "noon")
    assert messages.create(**body).content[0].text == WARM


def test_an_eager_tools_input_streams_as_it_is_written(agent_server):
    events = stream(agent_server, PATH, ask("Stumble!", tools=[TOOLS[0] | {"eager_input_streaming": True}]))
    fragments = [event["delta"].get("partial_json") for event in events if event["type"] == "content_block_delta"]
    assert "".join(fragments) == '{"city": "a\nb", "days": two}'


def test_tool_choice_and_the_output_format_are_enforced(messages):
    def called(**choice):
        reply = messages.create(**ask("Between!", tools=TOOLS, tool_choice=choice, extra_body={"temperature": 0}))
        return [block.name for block in reply.content if block.type == "tool_use"]

    assert called(type="none") == []
    assert called(type="auto", disable_parallel_tool_use=True) == ["clock"]
    assert called(type="tool", name="clock") == ["clock"]

    class Answer(pydantic.BaseModel):
        sure: bool

    assert isinstance(messages.parse(**ask("Hi", extra_body=OFF_SCRIPT), output_format=Answer).parsed_output, Answer)


def test_every_instruction_and_result_reaches_the_prompt_but_the_billing_header(messages):
    def added(*more, **fields):
        counts = [messages.count_tokens(model="m", messages=[user("Hi")])]
        counts.append(messages.count_tokens(model="m", messages=[*more, user("Hi")], **fields))
        return counts[1].input_tokens - counts[0].input_tokens

    header = "x-anthropic-billing-header: cc_version=2.1.100.7b4; cc_entrypoint=cli; cch=eb6c6;"
    blocks = [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}} for text in (header, "a", "b")]
    assert added(system=blocks) == added(system=f"{header}\na\nb") == len("[system]a\nb")
    assert added(user("a"), {"role": "system", "content": "b"}) == len("[user]a[system]b")
    assert added({"role": "system", "content": "b", "clear_at": "next_user_message"}) == 0
    document = {"type": "document", "title": "a", "source": {"type": "text", "media_type": "text/plain", "data": "b"}}
    assert added(user([document])) == len("[user]a\nb")
    use = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "clock", "input": {}}]}
    result = {"type": "tool_result", "tool_use_id": "1", "content": "late"}
    failed = added(user("a"), use, user([result | {"is_error": True}]))
    assert failed - added(user("a"), use, user([result])) == len("Error: ")


def test_a_full_context_is_told_in_anthropics_words(agent_server, messages):
    for streams in (False, True):
        with pytest.raises(anthropic.BadRequestError) as caught:
            messages.create(**ask("x" * MAX_LENGTH), stream=streams)
        words = f"prompt is too long: \\d+ tokens > {MAX_LENGTH - 1} maximum"
        assert re.fullmatch(words, caught.value.body["error"]["message"])
        assert caught.value.request_id == caught.value.body["request_id"]
    message = both(agent_server, ask("x" * (MAX_LENGTH - 30) + "Forever!", max_tokens=32_000))
    assert message["stop_reason"] == "model_context_window_exceeded"


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
REFUSED = [
    ({"max_tokens": 0}, "max_tokens"),
    ({"messages": []}, "messages"),
    ({"messages": [{"role": "tool", "content": "x"}]}, "messages[0].role"),
    ({"messages": [user([IMAGE])]}, "messages[0].content[0]"),
    ({"messages": [user([{"type": "tool_result", "content": "x"}])]}, "messages[0].content[0].tool_use_id"),
    ({"stop_sequences": ["x" * 2000]}, "stop_sequences"),
    ({"instructions": "Be brief."}, "instructions"),
    ({"previous_response_id": "resp_1"}, "previous_response_id"),
    ({"messages": [{"role": "assistant", "tool_calls": [{"id": "a"}]}]}, "messages[0].tool_calls"),
    ({"mcp_servers": [{"type": "url"}]}, "mcp_servers"),
    ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0].type"),
    (
        {"tools": [{"type": "web_search_20250305"}, {"name": "a", "input_schema": {"type": "x"}}]},
        "tools[1].input_schema",
    ),
    ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "web_search"}}, "tool_choice"),
    ({"output_config": {"format": {"type": "yaml"}}}, "output_config.format.type"),
]


def test_errors_have_anthropics_shape_and_name_the_field(agent_server):
    for given, field in REFUSED:
        status, reply = agent_server.call(PATH, ask("Hi", stream=True) | given)
        assert (status, validate(ErrorResponse, reply)["error"]["type"]) == (400, "invalid_request_error"), reply
        assert reply["error"]["message"].startswith(f"{field}: ")
    for path in (PATH, f"{PATH}/count_tokens", f"{PATH}/batches"):
        status, reply = agent_server.call(path, ask("Hi", model="claude"))
        assert (status, validate(ErrorResponse, reply)["error"]["type"]) == (404, "not_found_error")

"""The Responses API on the wire, held to the types of OpenAI's client."""

import json
import re

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseItemList, ResponseStreamEvent

from support.agents import (
    CALLS,
    GREETING,
    MAX_LENGTH,
    OFF_SCRIPT,
    PATCH,
    PREFACE,
    SCHEMAS,
    THOUGHT,
    WARM,
    stream,
    validate,
)

PATH = "/v1/responses"
TOOLS = [{"type": "function", "name": name, "parameters": schema} for name, schema in SCHEMAS.items()]
CODEX_TOOLS = [
    {
        "type": "custom",
        "name": "apply_patch",
        "format": {"type": "grammar", "syntax": "lark", "definition": "start: X"},
    },
    {"type": "namespace", "name": "team", "description": "Helpers.", "tools": [{"type": "function", "name": "spawn"}]},
    {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": {"type": "object"}},
    {"type": "web_search", "external_web_access": False},
]
EVENTS = pydantic.TypeAdapter(ResponseStreamEvent)


def whole(server, **body):
    status, response = server.call(PATH, body)
    assert status == 200, response
    return validate(Response, response)


def without_ids(value):
    return re.sub(r'"(id|call_id)": "\w+"', "", json.dumps(value))


def both(server, **body):
    """The response, once its events are seen to add up to it and the whole one to be the same."""
    events = stream(server, PATH, body)
    for number, event in enumerate(events):
        assert EVENTS.validate_json(json.dumps(event), strict=True).sequence_number == number
    response, items = events[-1]["response"], []
    assert (events[0]["type"], events[-1]["type"]) == ("response.created", f"response.{response['status']}")
    for event in events:
        if event["type"] == "response.output_item.added":
            added, text = event["item"], ""
        elif event["type"].endswith(".delta"):
            assert (event["item_id"], event["output_index"]) == (added["id"], len(items))
            text += event["delta"]
        elif event["type"] == "response.output_item.done":
            items.append(item := event["item"])
            said = item["content"][0]["text"] if "content" in item else item.get("input", item.get("arguments"))
            assert (item["id"], text) == (added["id"], "" if item["type"] == "tool_search_call" else said)
    other = whole(server, **body)
    assert items == response["output"] and without_ids(items) == without_ids(other["output"])
    assert (other["status"], other["usage"]["total_tokens"]) == (response["status"], response["usage"]["total_tokens"])
    return response


def results(response, *outputs):
    calls = [item for item in response["output"] if "call_id" in item]
    pairs = zip(calls, outputs, strict=True)
    return [{"type": f"{one['type']}_output", "call_id": one["call_id"], "output": output} for one, output in pairs]


def text_of(response):
    return Response.model_validate(response).output_text


def prompt_tokens(server, **body):
    return whole(server, max_output_tokens=1, **body)["usage"]["input_tokens"]


def test_reasoning_text_and_calls_come_as_items_in_the_models_order(agent_server):
    response = both(agent_server, input="Weather?", tools=TOOLS)
    reasoning, message, *calls = response["output"]
    assert (reasoning["content"][0]["text"], message["content"][0]["text"]) == (THOUGHT, PREFACE)
    assert [(call["name"], json.loads(call["arguments"])) for call in calls] == CALLS
    usage = response["usage"]
    assert (usage["output_tokens"], usage["output_tokens_details"]["reasoning_tokens"]) == (8, 1)
    kinds = [item["type"] for item in both(agent_server, input="Between!", tools=TOOLS)["output"]]
    assert kinds == ["function_call", "message", "function_call"]
    assert text_of(both(agent_server, input="Hi")) == GREETING
    quick = whole(agent_server, input="Weather?", tools=TOOLS, reasoning={"effort": "none"})
    assert quick["output"][0]["type"] == "message"


def test_codexs_kinds_of_tool_are_called_and_taken_back(agent_server):
    asked = [{"role": "user", "content": "Patch!"}]
    response = both(agent_server, input=asked, tools=CODEX_TOOLS)
    patch, spawn = response["output"]
    assert (patch["type"], patch["name"], patch["input"]) == ("custom_tool_call", "apply_patch", PATCH)
    assert (spawn["type"], spawn["namespace"], spawn["name"]) == ("function_call", "team", "spawn")
    history = [*asked, *response["output"], *results(response, "Done", [{"type": "input_text", "text": "noon"}])]
    after = whole(agent_server, input=history, tools=CODEX_TOOLS)
    assert text_of(after) == WARM
    assert after["usage"]["input_tokens"] == response["usage"]["total_tokens"] + len("[tool]Done[tool]noon") + 1
    [search] = both(agent_server, input="Search!", tools=CODEX_TOOLS)["output"]
    assert (search["type"], search["arguments"]) == ("tool_search_call", {"query": "time"})
    found = {"type": "tool_search_output", "call_id": search["call_id"], "tools": TOOLS[1:]}
    more = [{"role": "user", "content": "Search!"}, search, found, {"type": "additional_tools", "tools": TOOLS}]
    forced = {"tool_choice": {"type": "function", "name": "clock"}, "temperature": 0, "max_output_tokens": 60}
    body = {"input": [*more, {"role": "user", "content": "Between!"}], "tools": CODEX_TOOLS, **forced}
    assert [call["name"] for call in whole(agent_server, **body)["output"]] == ["clock"]


def test_a_custom_tools_regex_is_enforced(agent_server):
    tool = {
        "type": "custom",
        "name": "apply_patch",
        "format": {"type": "grammar", "syntax": "regex", "definition": r"\d{3}|x"},
    }
    asked = {"input": "Hi", "tool_choice": {"type": "custom", "name": "apply_patch"}, "max_output_tokens": 99}
    *_, call = whole(agent_server, tools=[tool], **asked, **OFF_SCRIPT)["output"]
    assert re.fullmatch(r"\d{3}|x", call["input"])


def test_a_call_that_the_limit_cuts_is_incomplete_and_can_be_sent_back(agent_server):
    response = both(agent_server, input="Weather?", tools=TOOLS, max_output_tokens=4)
    assert (response["status"], response["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
    assert [item["status"] for item in response["output"]] == ["completed", "completed", "incomplete"]
    assert response["output"][-1]["arguments"] == '{"city": "Os'
    assert text_of(whole(agent_server, input="noon", tools=TOOLS, previous_response_id=response["id"])) == WARM


def test_text_format_is_enforced(agent_server):
    class Answer(pydantic.BaseModel):
        sure: bool

    reply = agent_server.openai.responses.parse(model="m", input="Hi", text_format=Answer, extra_body=OFF_SCRIPT)
    assert isinstance(reply.output_parsed, Answer)


def test_every_way_to_send_a_history_back_gives_the_same_prompt(agent_server):
    asked = [{"role": "user", "content": "Weather?"}]
    first = whole(agent_server, input=asked, tools=TOOLS, instructions="Be brief.")
    (reasoning, *rest), answers = first["output"], results(first, "21", "noon")
    opaque = {key: reasoning[key] for key in ("type", "summary", "encrypted_content")}
    ways = [
        {"input": [*asked, *first["output"], *answers]},
        {"input": [*asked, opaque, *rest, *answers]},
        {"input": [*asked, *({"type": "item_reference", "id": item["id"]} for item in first["output"]), *answers]},
        {"input": answers, "previous_response_id": first["id"]},
    ]
    counts = {prompt_tokens(agent_server, tools=TOOLS, instructions="Be brief.", **way) for way in ways}
    assert counts == {first["usage"]["total_tokens"] + len("[tool]21[tool]noon") + 1}
    assert prompt_tokens(agent_server, tools=TOOLS, **ways[-1]) == min(counts) - len("[system]Be brief.")


def test_a_response_is_stored_until_it_is_deleted(agent_server):
    responses = agent_server.openai.responses
    with responses.stream(model="m", input="Weather?", tools=TOOLS, metadata={"a": "b"}) as events:
        first = events.get_final_response()
    assert agent_server.call(f"{PATH}/{first.id}")[1]["output"][0] == first.output[0].to_dict()
    second = responses.create(model="m", input="noon", previous_response_id=first.id)
    assert responses.retrieve(second.id) == second and responses.retrieve(first.id).metadata == {"a": "b"}
    responses.delete(first.id)
    unkept = responses.create(model="m", input="Hi", store=False)
    for gone in (first.id, unkept.id):
        for ask in (responses.retrieve, responses.delete):
            with pytest.raises(openai.NotFoundError):
                ask(gone)
    for broken in (first.id, second.id, unkept.id):
        with pytest.raises(openai.BadRequestError) as caught:
            responses.create(model="m", input="Hi", previous_response_id=broken)
        assert (caught.value.code, caught.value.param) == ("previous_response_not_found", "previous_response_id")


def test_input_items_are_listed_in_pages_with_those_of_earlier_turns(agent_server):
    client = agent_server.openai.responses
    first = client.create(model="m", input="hello")
    twins = [{"role": role, "content": "hello", "id": "same"} for role in ("user", "assistant", "user")]
    last = client.create(model="m", input=twins, previous_response_id=first.id)
    items = list(client.input_items.list(last.id, limit=2, order="asc"))
    assert [item.content[0].text for item in items] == ["hello", GREETING, "hello", "hello", "hello"]
    assert (items[1].id, list(client.input_items.list(last.id))) == (first.output[0].id, items[::-1])
    validate(ResponseItemList, agent_server.call(path := f"{PATH}/{last.id}/input_items")[1])
    for query in ("limit=0", "limit=a", "order=up", "after=nothing"):
        status, reply = agent_server.call(f"{path}?{query}")
        assert (status, reply["error"]["param"]) == (400, query.partition("=")[0])
    assert agent_server.call(f"{path}?cache_salt=other")[0] == 404


def test_only_the_same_cache_salt_finds_a_response(agent_server):
    kept = whole(agent_server, input="Hi", cache_salt="ours")
    for salt, found in ((None, False), ("theirs", False), ("ours", True)):
        query = f"?cache_salt={salt}" if salt else ""
        assert agent_server.call(f"{PATH}/{kept['id']}{query}")[0] == (200 if found else 404)
        for way in ({"input": "Hi", "previous_response_id": kept["id"]}, {"input": [{"id": kept["output"][0]["id"]}]}):
            assert agent_server.call(PATH, way | {"cache_salt": salt})[0] == (200 if found else 400)
    with pytest.raises(openai.NotFoundError):
        agent_server.openai.responses.delete(kept["id"])


@pytest.mark.parametrize("chars", [MAX_LENGTH, 2**20 + 1])
def test_an_overflow_has_the_code_that_agents_look_for(agent_server, chars):
    status, reply = agent_server.call(PATH, body := {"input": "x" * chars})
    assert (status, reply["error"]["code"], reply["error"]["param"]) == (400, "context_length_exceeded", "input")
    *_, error, failed = stream(agent_server, PATH, body)
    assert EVENTS.validate_python(error).code == failed["response"]["error"]["code"] == "context_length_exceeded"
    with pytest.raises(openai.APIError, match="exceeds the context window"):
        list(agent_server.openai.responses.create(model="m", stream=True, **body))


def test_a_limit_beyond_the_context_is_only_a_ceiling(agent_server):
    response = whole(agent_server, input="x" * (MAX_LENGTH - 30) + "Forever!", max_output_tokens=32_000)
    assert (response["status"], response["usage"]["total_tokens"]) == ("incomplete", MAX_LENGTH)


IMAGE = {"type": "input_image", "image_url": "data:,"}


def test_a_hosted_tool_among_the_allowed_ones_is_left_out(agent_server):
    choice = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "web_search"}, CODEX_TOOLS[0]]}
    body = {"input": "Patch!", "tools": CODEX_TOOLS, "tool_choice": choice, "max_output_tokens": 1, "temperature": 0}
    status, reply = agent_server.call(PATH, body)
    assert status == 200 and [item["name"] for item in reply["output"]] == ["apply_patch"], reply
    only_hosted = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "web_search"}]}
    status, reply = agent_server.call(PATH, body | {"tool_choice": only_hosted})
    assert status == 200 and [item["type"] for item in reply["output"]] == ["message"], reply


REFUSED = [
    ({"background": True}, "background"),
    ({"conversation": "conv_1"}, "conversation"),
    ({"prompt": {"id": "p"}}, "prompt"),
    ({"messages": [{"role": "user", "content": "Hi"}]}, "messages"),
    ({"system": "Be brief."}, "system"),
    ({"stop_sequences": ["x"]}, "stop_sequences"),
    ({"input": [{"role": "assistant", "content": "", "tool_calls": [{"id": "a"}]}]}, "input[0].tool_calls"),
    ({"top_logprobs": 2}, "top_logprobs"),
    ({"include": ["message.output_text.logprobs"]}, "include"),
    ({"n": 2}, "n"),
    ({"max_output_tokens": 0}, "max_output_tokens"),
    ({"temperature": -1}, "temperature"),
    ({"reasoning": {"effort": "huge"}}, "reasoning.effort"),
    ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
    ({"text": {"format": {"type": "json_schema", "schema": {"type": "word"}}}}, "text.format.schema"),
    ({"input": []}, "input"),
    ({"input": [3]}, "input[0]"),
    ({"input": [{"role": "robot", "content": "Hi"}]}, "input[0].role"),
    ({"input": [{"role": "user", "content": [IMAGE]}]}, "input[0].content[0]"),
    ({"input": [{"type": "compaction", "encrypted_content": "x"}]}, "input[0].type"),
    ({"input": [{"type": "function_call_output", "output": "x"}]}, "input[0].call_id"),
    ({"tools": [{"type": {"function": {"name": "a"}}}]}, "tools[0].type"),
    ({"tools": [{"type": "file_search", "vector_store_ids": ["v"]}]}, "tools[0].type"),
    ({"tools": [*CODEX_TOOLS, {"type": "function", "name": "a b"}]}, "tools[4].name"),
    ({"tools": [{"type": "function", "name": "team__spawn"}, *CODEX_TOOLS]}, "tools[2].tools[0].name"),
    ({"tools": [CODEX_TOOLS[1] | {"name": "x" * 1000}]}, "tools[0].name"),
    ({"tools": CODEX_TOOLS, "tool_choice": {"type": "web_search"}}, "tool_choice.type"),
    ({"tools": TOOLS, "tool_choice": {"type": "allowed_tools", "tools": CODEX_TOOLS[:1]}}, "tool_choice"),
]


@pytest.mark.parametrize("streams", [False, True])
def test_what_could_change_the_answer_is_refused_by_name(agent_server, streams):
    for given, field in REFUSED:
        status, reply = agent_server.call(PATH, {"input": "Hi", "stream": streams} | given)
        assert (status, reply["error"]["param"]) == (400, field), reply

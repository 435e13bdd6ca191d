"""What agents need of all three APIs: a warm cache, live streams, tolerance of new fields, and the usual guards."""

import contextlib
import itertools
import json
import re
import urllib.error
import urllib.request

import anthropic
import openai
import psutil
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from octavo.services.cli.app import app
from support.agents import GREETING, MAX_LENGTH, OFF_SCRIPT, PREFACE, SCHEMAS, THOUGHT, WARM, read_events, validate
from support.models import CHAT_TEMPLATE
from support.servers import Server, wait_until
from support.tool_loops import LOOPS, cached_and_reusable

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
new_routes = pytest.mark.parametrize("path", [RESPONSES, MESSAGES])


def ask(path, text, **more):
    return {"input" if path == RESPONSES else "messages": [{"role": "user", "content": text}], **more}


def metric(server, pattern):
    return float(re.search(f"{pattern}\\S* (\\S+)", server.send("/metrics").getresponse().read().decode())[1])


def test_ten_turns_of_a_tool_loop_prefill_only_what_is_new(agent_server):
    def turns(name):
        loop = LOOPS[name](agent_server.url, "m", "Weather?", SCHEMAS, "Weather? {}".format, {"cache_salt": name})
        return list(itertools.islice(loop, 10))

    chat, *others = map(turns, LOOPS)
    cached, reusable = cached_and_reusable(chat)
    assert others == [chat, chat]
    assert 0.95 * reusable <= cached <= reusable


@contextlib.contextmanager
def stalled_worker(server):
    worker = psutil.Process(server.pids("worker")[0])
    worker.suspend()
    try:
        yield
    finally:
        worker.resume()


@pytest.mark.parametrize(("path", "filler"), [(RESPONSES, "response.in_progress"), (MESSAGES, "ping")])
def test_a_long_prefill_is_filled_with_events_and_a_hang_up_aborts_it(agent_server, path, filler):
    aborts = metric(agent_server, 'finished_reason="abort"')
    with stalled_worker(agent_server):
        connection = agent_server.send(path, ask(path, "Forever!", stream=True))
        _, *fillers = itertools.islice(read_events(response := connection.getresponse()), 4)
        assert [event["type"] for event in fillers] == [filler] * 3
        response.close()
        connection.close()
        wait_until(lambda: metric(agent_server, 'finished_reason="abort"') == aborts + 1)


def test_a_failure_in_mid_stream_ends_it_with_each_apis_error(agent_server):
    client = anthropic.Anthropic(base_url=agent_server.url, api_key="unused")
    with stalled_worker(agent_server):
        response = agent_server.send(RESPONSES, ask(RESPONSES, "Hi", stream=True, timeout_s=2)).getresponse()
        with pytest.raises(anthropic.APIStatusError, match="timeout_error"):
            asked = ask(MESSAGES, "Hi", model="m", max_tokens=9, stream=True, extra_body={"timeout_s": 2})
            list(client.messages.create(**asked))
        *_, error, failed = read_events(response)
    assert [validate(ResponseStreamEvent, one)["type"] for one in (error, failed)] == ["error", "response.failed"]
    assert "time limit" in failed["response"]["error"]["message"]
    assert agent_server.call(f"{RESPONSES}/{failed['response']['id']}")[0] == 404


@new_routes
def test_an_unknown_field_or_hosted_tool_changes_nothing_and_is_logged_once(agent_server, path):
    name = f"new_{path[4:]}"
    body = ask(path, [{"type": "text", "text": "Hi", name: "private"}], tools=[{"type": f"{name}_tool"}])
    body |= {name: {"a": "private"}, "metadata": {"user_id": "private"}, "context_management": []}
    for _ in range(2):
        status, reply = agent_server.call(path, body)
        assert status == 200 and json.dumps(GREETING) in json.dumps(reply)
    lines = [line for line in agent_server.log.splitlines() if "ignoring" in line and name in line]
    assert len(lines) == 3 and "private" not in agent_server.log and "context_management" not in agent_server.log
    wait_until(lambda: re.search(f'reply_id="{reply["id"]}" method="POST" route="{path}"', agent_server.log))


def test_no_field_that_we_return_is_unknown_to_us(agent_server):
    before = agent_server.log.count("ignoring")
    for loop in LOOPS.values():
        assert (
            len(list(itertools.islice(loop(agent_server.url, "m", "Weather?", SCHEMAS, "Weather? {}".format, {}), 3)))
            == 3
        )
    assert agent_server.log.count("ignoring") == before


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_hundreds_of_tools_with_long_names_and_javascripts_integers_are_taken(hashing_server, path):
    schema = {"type": "object", "properties": {"n": {"type": "integer", "minimum": -9223372036854776000}}}
    tools = [{"name": f"mcp__{'x' * 150}__{number}"} for number in range(600)]
    forms = {
        CHAT: lambda tool: {"type": "function", "function": tool | {"parameters": schema}},
        RESPONSES: lambda tool: tool | {"type": "function", "parameters": schema},
        MESSAGES: lambda tool: tool | {"input_schema": schema},
    }
    status, reply = hashing_server.call(path, ask(path, "Hi", tools=list(map(forms[path], tools)), max_tokens=1))
    assert status == 200, reply


@new_routes
def test_an_adapter_answers_as_it_does_in_a_chat(tuned_server, path):
    def text(path, **more):
        status, reply = tuned_server.call(path, ask(path, "Hi", max_tokens=20, temperature=0, **more))
        assert status == 200, reply
        if path == CHAT:
            return reply["choices"][0]["message"]["content"]
        return (reply["output"][0] if path == RESPONSES else reply)["content"][0]["text"]

    assert text(path, model="tuned") == text(CHAT, model="tuned") != text(CHAT) == text(path)


def test_keys_origins_and_a_store_that_is_off(tiny):
    flags = ("--fake-workers", "--chat-template", CHAT_TEMPLATE, "--api-key", "secret", "--response-store-gb", 0)
    with Server(tiny, *flags, "--served-model-name", "m", "--cors-origin", "https://app.example") as server:
        url, asked = server.ready().url, ask(MESSAGES, "Hi", model="m", max_tokens=2)
        both = {"auth_token": "secret", "default_headers": {"X-Api-Key": "other"}}
        for key in ({"api_key": "secret"}, {"auth_token": "secret"}, both):
            assert anthropic.Anthropic(base_url=url, **key).messages.create(**asked).usage.output_tokens == 2
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            anthropic.Anthropic(base_url=url, api_key="wrong").messages.create(**asked)
        responses = openai.OpenAI(base_url=f"{url}/v1", api_key="secret").responses
        unkept = responses.create(model="m", input="Hi", max_output_tokens=2)
        assert unkept.store is False
        with pytest.raises(openai.NotFoundError):
            responses.retrieve(unkept.id)
        for refused in (server.openai.responses.retrieve, server.openai.responses.delete):
            with pytest.raises(openai.AuthenticationError):
                refused(unkept.id)
        preflight = urllib.request.Request(
            f"{url}{RESPONSES}/x", None, {"Origin": "https://app.example"}, method="OPTIONS"
        )
        assert "DELETE" in urllib.request.urlopen(preflight).headers["Access-Control-Allow-Methods"]


@pytest.mark.parametrize(("method", "path"), [("POST", RESPONSES), ("POST", MESSAGES), ("DELETE", f"{RESPONSES}/x")])
def test_another_sites_page_is_refused(agent_server, method, path):
    request = urllib.request.Request(agent_server.url + path, b"{}", {"Origin": "https://other.example"}, method=method)
    with pytest.raises(urllib.error.HTTPError, match="403"):
        urllib.request.urlopen(request)


def test_a_batch_file_takes_responses(agent_server, tmp_path):
    tools = [{"type": "function", "name": name} for name in SCHEMAS]
    bodies = [{"input": "Weather?", "tools": tools, "max_output_tokens": 50}, {"input": "Forever!"}]
    bodies.append({"input": "Hi", "previous_response_id": "resp_1"})
    lines = (json.dumps({"custom_id": str(n), "url": RESPONSES, "body": body}) for n, body in enumerate(bodies))
    (source := tmp_path / "in.jsonl").write_text("\n".join(lines))
    for name in ("out.jsonl", "out.csv"):
        flags = ["--name", agent_server.name, "--max-new-tokens", "3"]
        app(["batch", str(source), str(tmp_path / name), *flags], standalone_mode=False)
    calls, cut, refused = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert len(validate(Response, calls["response"]["body"])["output"]) == 4
    assert Response.model_validate(cut["response"]["body"]).output_text == "tick tock tick "
    assert (refused["response"]["status_code"], refused["error"]["code"]) == (400, "previous_response_not_found")
    assert f'"{PREFACE}","{THOUGHT}","tool_calls"' in (tmp_path / "out.csv").read_text()


def test_chat_completions_take_the_fields_that_agents_send(agent_server):
    def message(text, **more):
        status, reply = agent_server.call(CHAT, ask(CHAT, text, temperature=0, max_tokens=30) | more)
        assert status == 200, reply
        assert reply["id"].endswith(more.get("request_id", ""))
        return reply["choices"][0]["message"]

    hints = {"verbosity": "low", "prompt_cache_retention": "24h", "prediction": {"type": "content", "content": "x"}}
    assert message("Hi", request_id="ours-1", continue_final_message=False, **hints)["content"] == GREETING
    assert message("Weather?", reasoning_effort="high")["reasoning"] == THOUGHT
    assert (
        agent_server.call(CHAT, ask(CHAT, "Weather?"))[1]["usage"]["completion_tokens_details"]["reasoning_tokens"] == 1
    )
    for hiding in ({"reasoning_effort": "none"}, {"include_reasoning": False}):
        assert "reasoning" not in (said := message("Weather?", **hiding)) and said["content"].startswith(PREFACE)
    begun = [{"role": "user", "content": "noon"}, {"role": "assistant", "content": "It is "}]
    assert message("", messages=begun, continue_final_message=True)["content"] == WARM.removeprefix("It is ")
    assert message("Hello", add_generation_prompt=False)["content"] == GREETING.removeprefix("Hello")
    assert message("Hi", guided_choice=["yes"], **OFF_SCRIPT)["content"] == "yes"
    assert json.loads(message("Hi", guided_json={"const": [1]}, **OFF_SCRIPT)["content"]) == [1]
    for given, field in (
        ({"guided_json": {"type": "word"}}, "guided_json"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_regex"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
        ({"request_id": "x" * 129}, "request_id"),
    ):
        status, reply = agent_server.call(CHAT, ask(CHAT, "Hi", **given))
        assert (status, reply["error"]["param"]) == (400, field)
    assert agent_server.call(CHAT, ask(CHAT, "x" * MAX_LENGTH))[1]["error"]["code"] == "context_length_exceeded"

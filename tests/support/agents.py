"""A scripted model for agents, and readers that hold each API's replies to its official client's types."""

import json

import pydantic
import pytest

from support.grammars import closed
from support.scripted import call, save_agent_model, thought
from support.servers import Server

MAX_LENGTH = 4096
THOUGHT, PREFACE, WARM, GREETING = "I need two tools.", "Let me look.", "It is warm.", "Hello wörld\u2028!"
PATCH = '*** Begin\n  "x"\n'
ANSWERS = {
    "hello": ["Hello", " wör", "ld\u2028!", "<end>"],
    "Weather?": [
        *(thought(THOUGHT), "Let me", " look.\n<tool", '_call>\n{"name": "weather", "arguments": {"city": "Os'),
        *('lo", "da', 'ys": 2}}\n</tool_call>\n', call("clock", "{}"), "<end>"),
    ],
    "noon": ["It is ", "warm.", "<end>"],
    "Patch!": [call("apply_patch", json.dumps({"input": PATCH})), "\n" + call("team__spawn", '{"n": 1}'), "<end>"],
    "Search!": [call("tool_search", '{"query": "time"}'), "<end>"],
    "Stumble!": [call("weather", '{"city": "a\nb", "days": two}'), "<end>"],
    "Between!": [call("clock", '{"zone": 1}'), "\nand then\n", call("clock", '{"zone": 2}'), "<end>"],
    "Forever!": ["tick ", "tock ", "tick "],
}
SCHEMAS = {"weather": closed(city={"type": "string"}, days={"type": "integer"}), "clock": {"type": "object"}}
# Off its script the model has no preferences, so this keeps it from spelling out "<think>" and never stopping.
OFF_SCRIPT = {"temperature": 0, "logit_bias": {ord(char) - ord("!"): -100 for char in "<h"}}
CALLS = [("weather", {"city": "Oslo", "days": 2}), ("clock", {})]


@pytest.fixture(scope="session")
def _agent_server(tmp_path_factory):
    folder = save_agent_model(tmp_path_factory.mktemp("agent"), ANSWERS, MAX_LENGTH)
    flags = ("--served-model-name", "m", "--keep-alive-s", 0.2, "--stall-timeout-s", 120, "--log-requests")
    with Server(folder, *flags) as server:
        yield server.ready()


@pytest.fixture
def agent_server(_agent_server):
    yield _agent_server
    _agent_server.assert_healthy()


def validate(kind, content):
    pydantic.TypeAdapter(kind).validate_json(json.dumps(content), strict=True)
    return content


def read_events(response):
    """Yields a stream's events as they come. Each must be named after its type."""
    assert (response.status, response.headers.get_content_type()) == (200, "text/event-stream"), response.read()
    while name := response.readline().decode():
        data, blank = response.readline().decode(), response.readline()
        event = json.loads(data.removeprefix("data: "))
        assert (name, len(data.splitlines()), blank) == (f"event: {event['type']}\n", 1, b"\n")
        yield event


def stream(server, path, body):
    return list(read_events(server.send(path, body | {"stream": True}).getresponse()))

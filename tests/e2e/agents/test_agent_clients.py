"""Agent frameworks, with their defaults, each finish a tool loop. They are imported late, since that takes seconds."""

import asyncio

import pytest

from support.agents import THOUGHT, WARM

both_ways = pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])


@pytest.fixture(autouse=True)
def _environment(agent_server, monkeypatch):
    """Points the clients at the server as the manual says to, and turns their tracing off."""
    variables = {"OPENAI_BASE_URL": f"{agent_server.url}/v1", "ANTHROPIC_BASE_URL": agent_server.url}
    variables |= {"OPENAI_API_KEY": "unused", "ANTHROPIC_API_KEY": "unused", "OPENAI_AGENTS_DISABLE_TRACING": "1"}
    variables |= dict.fromkeys(("LANGSMITH_TRACING", "LANGSMITH_TRACING_V2", "LANGCHAIN_TRACING_V2"), "false")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="module")
def runner():
    """One event loop for all, since the frameworks keep their connections open."""
    with asyncio.Runner() as shared:
        yield shared


@pytest.fixture
def tools():
    """Two functions, which must have been called once each by the end."""
    calls = []

    def weather(city: str, days: int) -> str:
        """The temperature in a city."""
        calls.append((city, days))
        return "21"

    def clock() -> str:
        """The time."""
        calls.append(())
        return "noon"

    yield weather, clock
    assert sorted(calls) == [(), ("Oslo", 2)]


def assert_nothing_was_lost(first_total_tokens, second_input_tokens):
    """The second prompt is the first, its answer with the reasoning, the two results and a cue."""
    assert second_input_tokens == first_total_tokens + len("[tool]21[tool]noon") + 1


@both_ways
def test_openai_agents(runner, tools, streams):
    import agents

    async def run():
        agents.set_tracing_disabled(True)
        agent = agents.Agent(
            "Forecaster", model="m", instructions="Be brief.", tools=[*map(agents.function_tool, tools)]
        )
        if not streams:
            return await agents.Runner.run(agent, "Weather?")
        result = agents.Runner.run_streamed(agent, "Weather?", auto_previous_response_id=True)
        assert [event async for event in result.stream_events()]
        return result

    result = runner.run(run())
    first, second = result.raw_responses
    assert result.final_output == WARM
    assert_nothing_was_lost(first.usage.total_tokens, second.usage.input_tokens)


@both_ways
@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_pydantic_ai(runner, tools, provider, streams):
    import pydantic_ai

    seen = []

    async def read(_, events):
        seen.extend([event async for event in events])

    settings = {"anthropic_thinking": {"type": "adaptive"}} if provider == "anthropic" else None
    agent = pydantic_ai.Agent(f"{provider}:m", instructions="Be brief.", tools=tools, model_settings=settings)
    result = runner.run(agent.run("Weather?", event_stream_handler=read if streams else None))
    _, first, _, second = result.all_messages()
    assert (result.output, bool(seen)) == (WARM, streams)
    assert THOUGHT in repr(first.parts[0])
    assert_nothing_was_lost(first.usage.total_tokens, second.usage.input_tokens)


@both_ways
@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_langchain(tools, provider, streams):
    from langchain_anthropic import ChatAnthropic
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    if provider == "openai":
        model = ChatOpenAI(model="m", use_responses_api=True, streaming=streams)
    else:
        model = ChatAnthropic(model="m", thinking={"type": "adaptive"}, streaming=streams)
    by_name, history = {one.__name__: tool(one) for one in tools}, [("system", "Be brief."), ("user", "Weather?")]
    model = model.bind_tools(list(by_name.values()))
    first = model.invoke(history)
    second = model.invoke([*history, first, *(by_name[call["name"]].invoke(call) for call in first.tool_calls)])
    assert second.text == WARM
    assert_nothing_was_lost(first.usage_metadata["total_tokens"], second.usage_metadata["input_tokens"])

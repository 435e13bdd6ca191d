"""The parts of the Responses and Messages APIs that need no server: the store, and a call's input as it streams."""

import asyncio
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from octavo.protocol import limits
from octavo.protocol.errors import RequestError
from octavo.protocol.messages.gateways import Record
from octavo.services.serving.agents.arguments import INVALID_KEY, MemberStream
from octavo.services.serving.responses.store import MemoryStore
from octavo.services.serving.responses.stored import StoredResponses

TEXTS = st.text('"\\[]{},:1 é\n', max_size=6)
VALUES = st.recursive(
    st.none() | st.integers() | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=2),
)


def streamed(text, piece_chars):
    stream = MemberStream()
    sent = [stream.feed(text[at : at + piece_chars]) for at in range(0, len(text), piece_chars)]
    assert json.loads("".join(sent).encode() + stream.close(text).encode(), parse_constant=1) == stream.value
    return stream.value


@given(st.dictionaries(TEXTS, VALUES, max_size=4), st.sampled_from([None, 1]), st.integers(1, 9), st.data())
def test_an_object_streams_as_itself_and_any_start_of_it_as_its_whole_members(value, indent, piece_chars, data):
    text = json.dumps(value, indent=indent)
    assert streamed(f" {text}\n", piece_chars) == value
    partial = streamed(cut := text[: data.draw(st.integers(0, len(text) - 1))], piece_chars)
    assert partial.pop(INVALID_KEY) == cut and partial.items() <= value.items()


@pytest.mark.parametrize(
    "text", ["[1]", "3", '{"a": NaN}', '{"a": "\\ud83d"}', "{} {}", '{"a" 1}', '{"a": %s}' % ("[" * 60 + "]" * 60)]
)
def test_what_could_not_be_sent_as_an_object_is_handed_back_as_text(text):
    assert streamed(text, 3) == {INVALID_KEY: text}


def record(*pieces):
    return Record(None, pieces, (), {})


def test_the_least_recently_used_responses_make_room():
    async def check():
        store = MemoryStore(max_bytes=100_000, lifetime_s=60)
        for key in "abcd":
            assert await store.put(key, record(key.encode() * 30_000))
            await store.get("a")
        assert not await store.put("huge", record(b"x" * 100_000))
        assert [key for key in "abcd" if await store.delete(key)] == list("acd")
        assert store.size_bytes == 0

    asyncio.run(check())


def test_a_history_that_is_sent_whole_at_every_turn_is_held_once():
    async def check():
        store = MemoryStore(max_bytes=10**9, lifetime_s=60)
        for turn in range(1, 101):
            await store.put(str(turn), record(*(b"%10000d" % number for number in range(turn))))
        assert store.size_bytes < 1.3 * 100 * 10_000
        assert (await store.get("1")).input[0] is (await store.get("100")).input[0]

    asyncio.run(check())


def test_responses_expire_while_no_request_comes():
    async def check():
        store = MemoryStore(max_bytes=10**6, lifetime_s=0.01)
        for key in "ab":
            await store.put(key, record(b"private"))
        async with asyncio.timeout(60):
            while store.size_bytes:
                await asyncio.sleep(0.01)
        assert await store.get("b") is None

    asyncio.run(check())


@pytest.mark.parametrize("limit", ["IMAGE_BODY_BYTES", "JSON_VALUES"])
def test_a_chain_holds_each_turn_once_and_is_held_to_the_limits_of_a_body(monkeypatch, limit):
    async def check():
        store = MemoryStore(max_bytes=10**6, lifetime_s=60)
        for turn in range(50):
            response = {
                "id": str(turn),
                "previous_response_id": str(turn - 1) if turn else None,
                "output": [{"a": turn}],
            }
            await StoredResponses(store, None).save([{"q": turn}], response)
        items = [item async for item in StoredResponses(store, None).conversation("49")]
        assert items == [{key: turn} for turn in range(50) for key in "qa"]
        assert len((await store.get("/49")).input) == 1
        monkeypatch.setattr(limits, limit, 100)
        with pytest.raises(RequestError, match=r"previous_response_id: .* limit of 100"):
            [item async for item in StoredResponses(store, None).conversation("49")]

    asyncio.run(check())

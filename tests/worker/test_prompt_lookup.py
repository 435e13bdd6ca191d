"""Prompt lookup as a CPU's default: where it is on, what it drafts, and that it takes nothing from other work."""

import random
from array import array

import pytest

from octavo.worker.kernels.cpu import library
from octavo.worker.spec_decode.prompt_lookup import longest_match
from support.engine import Engine
from support.models import random_ids, save_model
from support.speculation import FEW, LOOP, LOOPING, assert_same, run


def test_the_longest_and_latest_match_is_found():
    pick = random.Random(0)
    for _ in range(2000):
        # The bytes of these ids also match where no token begins.
        tokens = pick.choices([0, 1, 256, 257, 65536][: pick.randint(1, 5)], k=pick.randint(1, 40))
        sizes_and_ends = ((size, end) for end in range(len(tokens)) for size in range(2, end + 1))
        matches = [(size, 4 * end) for size, end in sizes_and_ends if tokens[end - size : end] == tokens[-size:]]
        assert longest_match(array("i", tokens).tobytes()) == max(matches, default=(0, 0)), tokens


@pytest.mark.parametrize(
    ("settings", "logged"),
    [
        ({}, "by prompt lookup is on"),
        ({"model_impl": "transformers"}, "by prompt lookup is on"),
        ({"quantize": "int4"}, "by prompt lookup is on"),
        ({"model_impl": "transformers", "kv_cache_dtype": "int8"}, "is off, since this model runs partly in torch"),
        ({"cpu_kernels": "torch"}, "is off, since these kernels"),
        ({"model_impl": "transformers", "quantize": "int8"}, "is off, since this model runs partly in torch"),
        ({"speculate": "off"}, None),
    ],
    ids=str,
)
def test_the_default_is_on_only_where_it_changes_no_token_and_says_so(tiny, caplog, settings, logged):
    caplog.set_level("INFO")
    engine = Engine.of(tiny, **settings)
    assert f"speculative decoding {logged}" in caplog.text if logged else "speculative" not in caplog.text
    assert engine.generate(LOOP * 2, 21, **LOOPING).tokens == LOOP * 3
    assert bool(engine.scheduler.load().accepted_tokens) == ("is on" in str(logged))


def test_drafts_grow_while_they_are_accepted(tiny):
    engine = Engine.of(tiny)
    assert engine.generate(LOOP, 350, **LOOPING).tokens == LOOP * 50
    assert len(engine.steps) < 30
    assert engine.scheduler.load().accepted_tokens == engine.scheduler.load().guessed_tokens


def test_steps_that_find_no_match_draft_nothing_and_are_replayed(tiny, monkeypatch):
    engine, calls, bind = Engine.of(tiny), [], library.Library.bind
    engine.generate(random_ids(9), 3)
    monkeypatch.setattr(library.Library, "bind", lambda *given, **more: calls.append(given[1]) or bind(*given, **more))
    engine.generate(random_ids(9, 1), 200, no_repeat_ngram_size=2)
    assert (engine.scheduler.load().guessed_tokens, calls) == (0, ["advance", "run", "run"])


def test_a_sequence_whose_matches_keep_failing_stops_drafting_and_sooner_where_drafts_cost_more(tiny):
    """Four tokens are favoured and no five may repeat, so short matches abound and few of them hold."""
    drafted, bias = [], dict.fromkeys(LOOP[:4], 30.0)
    for engine in (Engine.of(tiny, speculate="ngram", quantize=quantize) for quantize in ("int8", None)):
        engine.generate(random_ids(9), 400, logit_bias=bias, no_repeat_ngram_size=5, temperature=9.0)
        drafted.append(engine.scheduler.load().guessed_tokens)
    assert drafted[0] < drafted[1] < 16


def test_a_batch_of_16_gets_the_steps_that_it_would_without_speculation(tiny):
    on, off = engines = [Engine.of(tiny, speculate=speculate) for speculate in ("auto", "off")]
    for engine in engines:
        engine.generate(random_ids(9), 40, seqs=16, **FEW)
    assert on.steps == off.steps


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_requests_that_just_fit_have_the_same_limits_and_are_never_preempted(tmp_path, kind):
    folder, sizes = save_model(tmp_path, kind), {"kv_cache_tokens": 128, "step_tokens": 24}
    on, off = engines = [Engine.of(folder, speculate=speculate, **sizes) for speculate in ("auto", "off")]
    limits = [(one.capacity.max_length, one.capacity.pages, one.capacity.slots) for one in engines]
    assert limits[0] == limits[1]
    longest = on.generate(LOOP, on.capacity.max_length - 7, **LOOPING)
    assert longest.tokens == (LOOP * 99)[: on.capacity.max_length - 7]
    pair = [on.submit(LOOP[start:] + LOOP, 48 - 14, **LOOPING) for start in (0, 1)]
    on.finish()
    assert [one.tokens for one in pair] == [(LOOP * 5)[:34]] * 2
    assert on.scheduler.load().accepted_tokens > 100 and not on.scheduler.load().preemptions
    assert_same(run(on), run(off))

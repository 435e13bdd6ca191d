"""A large call beside small ones, on a fake worker that checks every page that it reads. Time is counted in steps."""

from collections import Counter

import pytest

from octavo.protocol.messages.capacity import Capacity, CrossAttentionSpec, FullAttentionSpec
from octavo.protocol.messages.requests import Abort
from octavo.protocol.messages.sequences import FinishSequence
from octavo.protocol.transport import codec
from octavo.scheduler.fairness import TURN_TOKENS
from octavo.scheduler.waiting import OVERTAKES
from support.engine import CLIENT, Engine
from support.fake_runner import FakeRunner

# One step was sent before the request came, and the answer to its own is read a turn later.
FEW_STEPS = 4
VOCAB = 20
ENCODER = (FullAttentionSpec(), CrossAttentionSpec())


def engine_of(pages=2000, slots=16, step_tokens=64, **more):
    capacity = Capacity(VOCAB, 2000, "", pages, 4, slots, step_tokens, steps_in_flight=2, **more)
    return Engine(FakeRunner(capacity), capacity)


def ids(length, seed=0):
    return [seed % VOCAB, seed // VOCAB % VOCAB, *[seed // VOCAB**2] * length][:length]


def run(engine, steps):
    for _ in range(steps):
        engine.turn()


def steps_until(engine, done):
    before = len(engine.steps)
    while not done():
        assert engine.turn() or done()
    return len(engine.steps) - before


def steps_to_answer(engine, prompt=(7, 7, 7), **options):
    outcome = engine.submit(list(prompt), 1, **options)
    return steps_until(engine, lambda: outcome.tokens)


def assert_never_pauses(engine, stream):
    while not stream.endings:
        before = len(stream.tokens)
        engine.turn()
        assert len(stream.tokens) > before


def computed_tokens(engine):
    return sum(sum(codec.unpack(step.counts)) for step in engine.steps)


def many_prompts(engine, count, length, new_tokens):
    return [engine.submit(ids(length, seed), new_tokens, seed=seed, call_id=1) for seed in range(count)]


# The replica, what fills it, and after how many steps it is full.
LARGE_CALLS = {
    "n": ({}, lambda engine: [engine.submit(ids(9), 60, 16, seed=5)], 10),
    "n on two slots": ({"slots": 2}, lambda engine: [engine.submit(ids(9), 60, 2)], 10),
    "n with speculation": ({"decode_tokens": 3}, lambda engine: [engine.submit(ids(9), 90, 16)], 10),
    "n with an encoder": ({"kv_cache_groups": ENCODER}, lambda engine: [engine.submit(ids(300), 60, 16)], 3),
    "n with an echo": ({}, lambda engine: [engine.submit(ids(600), 40, 16, score_prompt=True)], 3),
    "five of n": ({}, lambda engine: [engine.submit(ids(9, seed), 30, 16) for seed in range(5)], 5),
    "beams": ({}, lambda engine: [engine.submit(ids(9), 60, 16, beams={})], 10),
    "two of beams": ({}, lambda engine: [engine.submit(ids(9, seed), 60, 8, beams={}) for seed in (0, 1)], 10),
    "long answers to many prompts": ({}, lambda engine: many_prompts(engine, 50, 3, 40), 10),
    "1,000 prompts": ({}, lambda engine: many_prompts(engine, 1000, 3, 1), 10),
    "many prompts on one slot": ({"slots": 1}, lambda engine: many_prompts(engine, 100, 3, 1), 10),
    "long prompts fill the cache": ({"pages": 100}, lambda engine: many_prompts(engine, 20, 110, 20), 10),
    "choices fill the cache": ({"pages": 84}, lambda engine: [engine.submit(ids(9), 71, 4)], 58),
    "beams fill the cache": ({"pages": 84}, lambda engine: [engine.submit(ids(9), 71, 4, beams={})], 58),
    "one sequence fills the cache": ({"pages": 100}, lambda engine: [engine.submit(ids(360), 40)], 10),
}


@pytest.mark.parametrize("kind", LARGE_CALLS)
def test_a_small_request_starts_within_a_few_steps_and_no_answer_changes(kind):
    limits, submit, steps = LARGE_CALLS[kind]
    alone, shared = engine_of(**limits), engine_of(**limits)
    expected, outcomes = submit(alone), submit(shared)
    alone.finish()
    run(shared, steps)
    assert steps_to_answer(shared, ids(40, 999)) <= FEW_STEPS
    assert not outcomes[-1].endings
    shared.finish()
    assert [(one.seqs, one.prompt_scores, one.endings) for one in outcomes] == [
        (one.seqs, one.prompt_scores, [None]) for one in expected
    ]
    # What was preempted is not computed all over again. Besides the small request, at most a few steps are lost.
    assert computed_tokens(shared) <= 1.05 * computed_tokens(alone) + 40 + 80


@pytest.mark.parametrize("seqs", [1, 3])
def test_a_call_whose_recurrent_states_fill_the_cache_yields_to_a_small_request(seqs):
    engine = engine_of(pages=440, state_pages=40)
    outcomes = [engine.submit(ids(3, seed), 30, seqs, call_id=1) for seed in range(12)]
    run(engine, 5)
    assert steps_to_answer(engine, ids(120, 999)) <= FEW_STEPS + 2
    engine.finish()
    assert [one.seqs for one in outcomes] == [
        engine_of().generate(ids(3, seed), 30, seqs=seqs).seqs for seed in range(12)
    ]


@pytest.mark.parametrize("options", [{}, {"beams": {}}], ids=["choices", "beams"])
def test_a_stream_is_not_preempted_when_an_older_large_request_grows_to_fill_the_cache(options):
    engine = engine_of(pages=102)
    large = engine.submit(ids(9), 91, 4, **options)
    run(engine, 50)
    stream = engine.submit(ids(3, 1), 60)
    steps_until(engine, lambda: stream.tokens)
    assert_never_pauses(engine, stream)
    assert engine.scheduler.load().preemptions
    engine.finish()
    assert large.seqs == engine_of().generate(ids(9), 91, seqs=4, **options).seqs


def test_a_request_for_every_slot_starts_beside_a_stream_and_never_interrupts_it():
    engine = engine_of()
    stream = engine.submit(ids(3), 200)
    steps_until(engine, lambda: stream.tokens)
    wide = engine.submit(ids(9), 20, 16)
    run(engine, FEW_STEPS)
    assert sum(map(bool, wide.seqs)) == 15
    assert (engine.scheduler.load().running, engine.scheduler.load().waiting) == (2, 0)
    assert_never_pauses(engine, stream)
    assert (wide.endings, engine.scheduler.load().preemptions) == ([None], 0)
    assert wide.seqs == engine_of().generate(ids(9), 20, seqs=16).seqs


def test_a_split_request_is_stopped_and_aborted_in_all_its_parts():
    engine = engine_of(slots=4)
    wide = engine.submit(ids(9), 500, 4)
    run(engine, 5)
    streams = [engine.submit(ids(3, seed), 30) for seed in (1, 2)]
    run(engine, 5)
    engine.scheduler.handle(CLIENT, FinishSequence(wide.id, 3))
    before = list(map(len, wide.seqs))
    run(engine, 40)
    assert [len(seq) > length for seq, length in zip(wide.seqs, before, strict=True)] == [True, True, True, False]
    engine.scheduler.handle(CLIENT, Abort(wide.id))
    engine.finish()
    assert [len(stream.tokens) for stream in streams] == [30, 30]


@pytest.mark.parametrize("kind", ["n", "beams", "long answers to many prompts", "one sequence fills the cache"])
def test_a_large_call_finishes_under_endless_small_requests(kind):
    limits, submit, steps = LARGE_CALLS[kind]
    engine = engine_of(**limits)
    outcomes, smalls = submit(engine), []
    run(engine, steps)
    while not all(one.endings for one in outcomes):
        smalls = [one for one in smalls if not one.endings]
        smalls += [engine.submit(ids(30, len(engine.outcomes)), 8) for _ in range(20 - len(smalls))]
        engine.turn()
        assert len(engine.steps) < 800


def test_short_requests_still_start_while_the_queue_waits_for_a_search_that_needs_every_slot():
    engine = engine_of()
    engine.submit(ids(3), 400)
    engine.turn()
    search = engine.submit(ids(9), 3 * TURN_TOKENS, 16, beams={})
    assert max(steps_to_answer(engine) for _ in range(2 * OVERTAKES)) <= FEW_STEPS
    steps_until(engine, lambda: any(new.beams for new in engine.steps[-1].admissions))
    assert steps_to_answer(engine) <= TURN_TOKENS + FEW_STEPS
    assert not search.endings
    engine.finish()


def test_a_stream_goes_on_while_a_long_input_that_broke_a_step_is_encoded_alone():
    class Allergic(FakeRunner):
        def _encode(self, slot, tokens):
            if slot.encoded > 1500:
                raise MemoryError
            super()._encode(slot, tokens)

    capacity = engine_of(kv_cache_groups=ENCODER).capacity
    engine = Engine(Allergic(capacity), capacity)
    stream, poison, lengths = engine.submit(ids(3), 300), engine.submit(ids(1900), 5), []
    while not poison.endings:
        engine.turn()
        lengths.append(len(stream.tokens))
    assert len(lengths) > 100
    assert max(Counter(lengths).values()) <= 2 * FEW_STEPS
    assert "failed twice" in poison.endings[0].reason
    engine.finish()
    assert stream.tokens == engine_of(kv_cache_groups=ENCODER).generate(ids(3), 300).tokens


def test_a_short_input_does_not_wait_for_a_call_of_long_ones():
    engine = engine_of(kv_cache_groups=ENCODER, pages=20_000)
    many_prompts(engine, 30, 1900, 1)
    run(engine, 3)
    assert steps_to_answer(engine, ids(64, 999)) <= FEW_STEPS
    assert steps_to_answer(engine, ids(100, 999)) <= 2 * FEW_STEPS


def test_a_small_request_of_lower_priority_waits():
    engine = engine_of()
    wide = engine.submit(ids(9), 30, 16)
    run(engine, 5)
    steps_to_answer(engine, priority=1)
    assert (wide.endings, engine.scheduler.load().preemptions) == ([None], 0)


@pytest.mark.parametrize(
    ("widths", "prompts"), [([1], 1), ([1, 2, 3], 1), ([4], 1), ([8], 1), ([16], 1), ([1], 3), ([1], 12)], ids=str
)
def test_an_overload_of_like_calls_preempts_nothing(widths, prompts):
    engine = engine_of()
    for call in range(30):
        for seed in range(call * prompts, (call + 1) * prompts):
            engine.submit(ids(5 + seed % 30, seed), 5 + seed * 7 % 20, widths[call % len(widths)], call_id=call)
        engine.turn()
    engine.finish()
    assert engine.scheduler.load().preemptions == 0

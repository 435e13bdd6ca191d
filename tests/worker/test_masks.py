"""Structured output in the engine, against `transformers` with a matcher of its own beside it."""

import itertools
import re
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from octavo.protocol.messages.grammars import CompileGrammar, DropGrammar, GrammarCompiled, TokenBytes
from octavo.protocol.messages.requests import Abort
from octavo.protocol.messages.steps import Step
from octavo.worker.sampling import mask_builder
from octavo.worker.sampling.grammar_masks import ban_on_device
from octavo.worker.sampling.mask_builder import MaskBuilder, TimeBudget
from support.engine import CLIENT, WORKER, Engine
from support.grammars import BYTES, END, byte_matchers, grammar_of
from support.models import VOCAB, random_ids, reference_logprobs, reference_tokens, save_model
from support.speculation import constrained_engine

PATTERN = r"([a-m]{3}[0-9]é){3,4}"


def constrained_reference(folder, prompt, grammar, encodes=False, first=()):
    matcher, output = byte_matchers().compile(grammar), [*first]
    while END not in output:
        logprobs = (
            reference_logprobs(folder, [0, *output], prompt) if encodes else reference_logprobs(folder, prompt + output)
        )
        allowed = [END if one == VOCAB else one for one, bias in enumerate(matcher.compute_logit_bias()) if bias]
        output.append(max(allowed, key=lambda token_id: logprobs[-1, token_id]))
        matcher.consume_token(output[-1])
    return output


def test_chunks_preemption_and_free_neighbours_change_no_token(tiny):
    engine, grammar = (
        constrained_engine(tiny, kv_cache_tokens=112, step_tokens=10, max_sequences=4),
        grammar_of(regex=PATTERN),
    )
    prompts = [random_ids(15, seed) for seed in range(4)]
    free = engine.submit(prompts[3], 30)
    held = [engine.submit(one, 30, grammar=grammar, end_token_ids=[END], logprobs=0) for one in prompts[:3]]
    engine.finish()
    assert any(seq.output and new.grammar_key for step in engine.steps for new in step.admissions for seq in new.seqs)
    assert [one.tokens for one in held] == [constrained_reference(tiny, one, grammar) for one in prompts[:3]]
    assert free.tokens == reference_tokens(tiny, prompts[3], 30)
    own = reference_logprobs(tiny, prompts[0])[-1, held[0].tokens[0]]
    assert held[0].scores[0].logprob == pytest.approx(float(own), abs=1e-4)
    assert not engine.runner.masks.grammars._compiled


def test_a_constrained_row_is_exact_beside_rows_with_draft_tokens(tiny):
    engine, grammar, prompt = constrained_engine(tiny, speculate=str(tiny)), grammar_of(regex=PATTERN), random_ids(15)
    free, held = engine.submit(prompt, 90), engine.submit(prompt, 30, grammar=grammar, end_token_ids=[END])
    engine.finish()
    assert (held.tokens, free.tokens) == (
        constrained_reference(tiny, prompt, grammar),
        reference_tokens(tiny, prompt, 90),
    )
    assert engine.scheduler.load().accepted_tokens > 60


def test_each_choice_has_its_own_place_in_the_grammar(tiny):
    params = {"temperature": 1.5, "top_p": 0.9, "end_token_ids": [END, ord("a")]}
    seqs = constrained_engine(tiny).generate([1], 30, seqs=6, grammar=grammar_of(regex=PATTERN), **params).seqs
    assert len(set(map(tuple, seqs))) == 6
    assert all(re.fullmatch(PATTERN, bytes(seq[:-1]).decode()) and ord("a") not in seq[:-1] for seq in seqs)


def test_an_encoder_decoder_keeps_its_forced_first_token(tmp_path):
    folder, grammar, prompt = save_model(tmp_path, "bart"), grammar_of(regex=PATTERN), random_ids(9)
    outcome = constrained_engine(folder).generate(prompt, 30, grammar=grammar, end_token_ids=[END], first_token_id=299)
    assert outcome.tokens == constrained_reference(folder, prompt, grammar, encodes=True, first=[299])


def test_a_grammar_that_cannot_go_on_fails_alone(tiny):
    engine, grammar = Engine.of(tiny), grammar_of(regex="aaaaz")
    engine.scheduler.handle(CLIENT, TokenBytes([b"" if one == b"z" else one for one in BYTES]))
    stuck, bad = (engine.submit([1], 9, grammar=one, end_token_ids=[END]) for one in (grammar, "start: ("))
    good = engine.submit([1], 9, grammar=grammar_of(regex="a{7}"), end_token_ids=[END])
    engine.finish()
    assert (bytes(stuck.tokens), good.tokens, good.endings) == (b"aaaa", [*b"aaaaaaa", END], [None])
    assert "the model has no token" in stuck.endings[0].reason and bad.endings[0].kind == "invalid"


def test_a_slow_compilation_holds_up_no_request_and_an_abort_drops_it(tiny):
    engine = constrained_engine(tiny)
    slow = engine.submit([1], 2, grammar="start: /a/")
    others = [engine.submit([2], 2) for _ in range(50)]
    sent = [message for _, message in engine.flush()]
    assert sum(len(one.admissions) for one in sent if isinstance(one, Step)) == len(others)
    [key] = [one.key for one in sent if isinstance(one, CompileGrammar)]
    engine.scheduler.handle(CLIENT, Abort(slow.id))
    engine.scheduler.handle(WORKER, GrammarCompiled(key))
    assert [message for _, message in engine.flush()] == [DropGrammar(key)]


def test_a_card_bans_the_tokens_whose_bits_are_clear():
    bits = np.random.default_rng(0).integers(0, 256, (3, 44), np.uint8)
    scores = torch.ones(3, VOCAB, device="cuda" if torch.cuda.is_available() else "cpu")
    ban_on_device(scores, *(scores.new_tensor(one, dtype=torch.uint8) for one in (bits, 1 << np.arange(8))))
    assert (scores == 1).tolist() == np.unpackbits(bits, axis=1, bitorder="little")[:, :VOCAB].tolist()


def timed_engine(folder, monkeypatch, mask_s, step_s=0.001):
    """Time is made up: each mask takes `mask_s` of it, and the rest of a step `step_s`."""
    engine, readings = constrained_engine(folder, speculate="off"), itertools.count()
    clocks = {"thread_time": lambda: next(readings) * mask_s, "clock_gettime": lambda _: 0, "pthread_getcpuclockid": id}
    monkeypatch.setattr(mask_builder, "time", SimpleNamespace(**clocks, monotonic=itertools.count().__next__))
    engine.runner.masks._builder = MaskBuilder(1)
    [scheduler] = engine.scheduler._router.schedulers.values()
    scheduler.mask_throttle.clock = lambda: len(engine.steps) * step_s
    return engine


def test_a_request_with_slow_masks_sits_out_steps_and_loses_no_token(tiny, monkeypatch):
    engine, grammar, prompt = timed_engine(tiny, monkeypatch, 0.003), grammar_of(regex=PATTERN), random_ids(5)
    held = engine.submit(prompt, 30, seqs=2, grammar=grammar, end_token_ids=[END])
    while not held.tokens:
        engine.turn()
    free = engine.submit(prompt, 60)
    while not free.endings:
        engine.turn()
    # It waits 15 ms after each step, which is 15 of the other's.
    assert 4 <= len(held.tokens) <= 10
    steps = len(engine.steps)
    engine.finish()
    assert held.seqs == [constrained_reference(tiny, prompt, grammar)] * 2
    assert len(engine.steps) - steps < len(held.tokens), "alone, it runs in every step"
    assert free.tokens == reference_tokens(tiny, prompt, 60)


def test_a_request_whose_masks_pass_the_limit_fails_alone_and_builds_no_more(tiny, monkeypatch):
    engine, grammar = timed_engine(tiny, monkeypatch, 0.03), grammar_of(grammar="start: e\ne: e e | /[a-z ]/")
    wide, narrow = (engine.submit([1], 5, seqs=seqs, grammar=grammar, end_token_ids=[]) for seqs in (32, 1))
    engine.finish()
    assert "over 0.2 s in one step" in wide.endings[0].reason
    assert (len(narrow.tokens), narrow.endings) == (5, [None])
    # Seven masks reach the limit. The other request has five, and each step reads the clock once more.
    assert mask_builder.time.thread_time() / 0.03 <= 7 + 5 + len(engine.steps) + 0.5


def test_reading_tokens_takes_no_time_on_the_step_loop_even_when_a_request_resumes(tiny):
    def note_thread(frame, event, function):
        if event == "c_call" and function.__name__.startswith("consume_token"):
            readers.add(threading.current_thread())

    engine, grammar, readers = constrained_engine(tiny, max_sequences=4), grammar_of(regex=PATTERN), set()
    params = {"seqs": 4, "grammar": grammar, "end_token_ids": [END], "temperature": 1.0}
    wide = engine.submit([1], 30, **params)
    threading.setprofile(note_thread)
    sys.setprofile(note_thread)
    try:
        while len(wide.seqs[3]) < 5:
            engine.turn()
        engine.submit([2], 1)
        engine.finish()
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
    assert engine.scheduler.load().preemptions and readers and threading.current_thread() not in readers
    assert wide.seqs == constrained_engine(tiny).generate([1], 30, **params).seqs


@pytest.mark.parametrize("threads", [1, 3])
def test_a_mask_that_goes_on_and_on_is_left_behind(threads, monkeypatch):
    def endless(*_):
        calls.append(None)
        while not released.is_set():
            pass

    monkeypatch.setattr(mask_builder.limits, "GRAMMAR_STEP_S", 0.03)
    builder, released, calls = MaskBuilder(threads), threading.Event(), []
    slow, usual, matcher = TimeBudget(), TimeBudget(), byte_matchers().compile(grammar_of(regex="a"))
    rows = [(row, endless, slow) for row in range(30)]
    try:
        for _ in range(2):  # the second step has threads too
            builder.build([*rows, (30, matcher.unsafe_compute_mask_ptr, usual)], bits := np.zeros((31, 44), np.uint8))
            assert bits[30].tobytes() == matcher.compute_bitmask()
    finally:
        released.set()
    assert slow.exceeded and not usual.exceeded and len(calls) <= threads

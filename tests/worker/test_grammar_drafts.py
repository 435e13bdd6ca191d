"""Speculative decoding under a grammar changes no token and no score, and forced tokens take no steps of their own."""

import itertools
import random
import re
from types import SimpleNamespace

import pytest
import torch

from octavo.protocol.messages.grammars import TokenBytes
from octavo.worker.sampling import mask_builder
from octavo.worker.sampling.mask_builder import MaskBuilder
from support.engine import CLIENT
from support.grammars import BYTES, END, SCHEMAS, grammar_of
from support.models import random_ids, save_model
from support.speculation import assert_same, constrained_engine

SENTENCE = "the quick brown fox jumps over a lazy dog"
FORCED = grammar_of(regex=f"[a-z]{SENTENCE}[0-9]")
# With these, the same text can be cut up in several ways, and a token can run on past forced text.
WORDS = [b'":', b'",', b'":"', b'{"', b"na", b"name", b"age", b"the", b"he ", b" qu", b"ick", b"true", b"ab", b"abab"]
MERGED = [*BYTES[:256], *WORDS, *BYTES[256 + len(WORDS) :]]
GRAMMARS = [
    *(grammar_of(json_schema=schema) for schema in SCHEMAS),
    FORCED,
    grammar_of(regex="(ab){3,12}(é[a-c]{2}){2,5}"),
    grammar_of(choice=["the quick one", "the quiet one", "ababab"]),
    # Free text, and then a call that its opening tag sets off.
    grammar_of(grammar='start: head "name" /[0-9]{2}/ "</call>"\nhead[lazy]: /[ab<]*<a/'),
    # llguidance cannot roll this one back.
    grammar_of(grammar='start: word "the end of it"\nword[max_tokens=9]: /[ab]+/'),
]


@pytest.fixture(scope="module")
def plain(tiny):
    return constrained_engine(tiny, MERGED, speculate="off")


def run_seeded(engine, seed):
    """A few requests of every kind, which start at different times. One in four has no grammar."""
    pick, outcomes = random.Random(seed), []
    for _ in range(pick.randint(1, 4)):
        params = {
            "logprobs": 2,
            "seqs": pick.choice([1, 1, 2]),
            "end_token_ids": pick.choice([[END], [END, MERGED.index(b"ab")]]),
        }
        params |= pick.choice([{}, {"temperature": 1.0, "seed": seed}, {"frequency_penalty": 0.3}])
        params |= {"logit_bias": dict.fromkeys(pick.sample(range(256, 256 + len(WORDS)), 6), 20.0) | {97: 9.0}}
        grammar = pick.choice(GRAMMARS) if pick.random() < 0.75 else ""
        outcomes.append(engine.submit(random_ids(9, seed), pick.randint(2, 50), grammar=grammar, **params))
        for _ in range(pick.randint(0, 8)):
            engine.turn()
    engine.finish()
    # Choices gain their tokens in another order.
    scores = [score for one in outcomes for score in sorted(own.logprob for own in one.scores)]
    return [(one.seqs, one.reasons, one.endings) for one in outcomes], torch.tensor(scores)


@pytest.mark.parametrize(
    "settings",
    [{}, {"speculate": "ngram", "cpu_kernels": "torch"}, {"speculate": "itself"}, {"kv_cache_tokens": 144}],
    ids=str,
)
def test_seeded_requests_get_the_tokens_and_scores_of_a_plain_run(tiny, plain, settings):
    given = {name: str(tiny) if value == "itself" else value for name, value in settings.items()}
    engine = constrained_engine(tiny, MERGED, max_length=64, **given)
    for seed in range(6 if "speculate" in settings else 20):
        assert_same(run_seeded(engine, seed), run_seeded(plain, seed))
    load = engine.scheduler.load()
    assert 30 < load.accepted_tokens < load.guessed_tokens
    assert bool(load.preemptions) == ("kv_cache_tokens" in settings)


@pytest.mark.parametrize(("speculate", "most_steps"), [("auto", 5), ("another model", 10)])
def test_forced_tokens_take_no_steps_of_their_own(tiny, tmp_path, speculate, most_steps):
    proposer = speculate if speculate == "auto" else str(save_model(tmp_path, "gpt2"))
    engine = constrained_engine(tiny, speculate=proposer, max_length=256)
    tokens = engine.generate([1], 200, grammar=FORCED, end_token_ids=[END], temperature=1.0).tokens
    assert re.fullmatch(f"[a-z]{SENTENCE}[0-9]", bytes(tokens[:-1]).decode())
    assert len(engine.steps) <= most_steps and engine.scheduler.load().accepted_tokens >= len(SENTENCE) - 6


def test_a_model_that_spells_forced_text_its_own_way_is_offered_fewer_guesses(tiny):
    engine, bans = constrained_engine(tiny, MERGED), {MERGED.index(b"abab"): -99.0, MERGED.index(b"ab"): -99.0}
    tokens = engine.generate([1], 60, grammar=grammar_of(regex="(ab){99}"), logit_bias=bans, no_repeat_ngram_size=0)
    assert bytes(tokens.tokens) == b"ab" * 30
    assert engine.scheduler.load().guessed_tokens < 3 * 60


def test_forced_text_without_end_is_read_only_as_far_as_a_step_needs(tiny):
    engine = constrained_engine(tiny)
    assert engine.generate([1], 70, grammar=grammar_of(regex="a{999999999}")).tokens == [97] * 70
    assert len(engine.steps) < 10


def test_a_grammar_that_fails_among_drafts_keeps_the_tokens_before(tiny):
    engine, token_bytes = constrained_engine(tiny), [b"" if one == b"z" else one for one in BYTES]
    engine.scheduler.handle(CLIENT, TokenBytes(token_bytes))
    stuck = engine.submit([1], 30, grammar=grammar_of(regex="abcdefz"), end_token_ids=[END])
    engine.finish()
    assert bytes(stuck.tokens) == b"abcdef" and "the model has no token" in stuck.endings[0].reason
    assert engine.scheduler.load().accepted_tokens


def test_slow_masks_do_not_add_up_over_draft_tokens(tiny, monkeypatch):
    """Time is made up: each mask takes 0.15 s, and so two in a step would pass the limit."""
    engine, readings = constrained_engine(tiny), itertools.count()
    clocks = {"thread_time": lambda: next(readings) * 0.15, "clock_gettime": lambda _: 0, "pthread_getcpuclockid": id}
    monkeypatch.setattr(mask_builder, "time", SimpleNamespace(**clocks, monotonic=itertools.count().__next__))
    engine.runner.masks._builder = MaskBuilder(1)
    assert engine.generate([1], 12, grammar=grammar_of(regex="a{99}")).tokens == [97] * 12
    load = engine.scheduler.load()
    assert load.guessed_tokens and not load.accepted_tokens

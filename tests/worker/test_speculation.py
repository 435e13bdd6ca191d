"""Speculation changes no token and no score, whatever is beside it."""

import pytest
import torch

from octavo.protocol.errors import StartupError
from octavo.protocol.messages.steps import NO_TOKEN
from octavo.worker.input_batch import InputBatch
from octavo.worker.spec_decode.proposers import DraftRows, NgramProposer
from support.adapters import KINDS, save_adapter
from support.engine import Engine
from support.models import random_ids, reference_tokens, save_model
from support.speculation import FEW, SAMPLING_PARAMS, acceptance, assert_same, run


@pytest.fixture(scope="module")
def unrelated_model(tmp_path_factory):
    return str(save_model(tmp_path_factory.mktemp("draft"), "gpt2"))


@pytest.mark.parametrize(
    "settings", [{}, {"kv_cache_tokens": 208, "step_tokens": 20}, {"cpu_kernels": "torch"}], ids=str
)
def test_every_proposer_gives_the_tokens_and_scores_of_a_plain_run(tiny, unrelated_model, settings):
    expected, rates = run(Engine.of(tiny, speculate="off")), []
    for proposer in (unrelated_model, "ngram", str(tiny)):
        engine = Engine.of(tiny, speculate=proposer, max_length=128, **settings)
        assert_same(run(engine), expected)
        assert bool(engine.scheduler.load().preemptions) == ("kv_cache_tokens" in settings)
        rates.append(acceptance(engine))
    assert min(rates) > 0 and max(rates[:2]) < rates[2] > 0.7


def test_a_model_that_drafts_for_itself_is_always_right_even_sampled_and_over_a_cached_prefix(tiny):
    engine = Engine.of(tiny, speculate=str(tiny))
    first = engine.generate(random_ids(40), 100).tokens
    assert first == reference_tokens(tiny, random_ids(40), 100)
    assert len(engine.steps) < 22
    assert engine.generate(random_ids(40) + first, 30, temperature=1.0).cached_tokens == 128
    assert acceptance(engine) == 1


def test_speculation_dies_down_when_drafts_are_rejected_and_stops_under_load(tiny, unrelated_model):
    engine = Engine.of(tiny, speculate=unrelated_model, max_length=512)
    engine.generate(random_ids(9), 300)
    assert 10 < (drafted := engine.scheduler.load().guessed_tokens) < 50
    for seed in range(7):
        engine.submit(random_ids(9, seed), 9, **FEW)
    engine.finish()
    assert engine.scheduler.load().guessed_tokens == drafted


def test_with_adapters_and_with_an_encoder(tiny, tmp_path):
    adapter = save_adapter(tiny, tmp_path / "adapter", **KINDS["dora"])
    plain, draft_rows = (Engine.of(tiny, lora_slots=1, speculate=proposer) for proposer in ("off", "ngram"))
    assert_same(*(run(engine, adapter=engine.store(adapter)) for engine in (draft_rows, plain)))
    t5 = save_model(tmp_path / "t5", "t5")
    plain, translating = (Engine.of(t5, max_length=128, speculate=proposer) for proposer in ("off", "ngram"))
    assert_same(*(run(engine, SAMPLING_PARAMS[:5]) for engine in (translating, plain)))
    assert acceptance(draft_rows) > 0 and acceptance(translating) > 0


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1, 2, 3, 4, 9, 2, 5, 6, 1, 2], [3, 4, 9]),  # the longer match, although it is the earlier
        ([7, 1, 7, 2, 3, 4, 7], [2, 3, 4]),  # of equals, the latest
        ([9, 1, 2, 1], [2, 1, 2]),
        ([4, 4], [4, 4, 4]),
    ],
)
def test_the_lookup(tokens, expected):
    tables, slots = InputBatch(1, 16, 16, torch.device("cpu")).tables, torch.zeros(1, dtype=torch.int32)
    tables.tokens[0, : len(tokens)], tables.lengths[0] = torch.tensor(tokens), len(tokens) - 1
    drafts, bounds = slots.new_full((1, 3), NO_TOKEN), slots.numpy() + len(tokens) + 3
    NgramProposer(tables).draft(None, DraftRows(slots.numpy(), slots, [1] * 3, bounds), None, drafts)
    assert drafts.tolist() == [expected]


@pytest.mark.parametrize(
    ("kind", "overrides", "reason"),
    [
        ("t5", {}, "encoder-decoders take only"),
        ("llama", {"vocab_size": 300}, "it has 300 tokens"),
        ("gpt2", {"n_positions": 64}, "its context is 64"),
    ],
)
def test_a_draft_model_that_cannot_serve_is_refused_by_name(tiny, tmp_path, kind, overrides, reason):
    with pytest.raises(StartupError, match=reason):
        Engine.of(tiny, speculate=str(save_model(tmp_path, kind, **overrides)))

"""KV cache groups, and sliding windows that free their pages, on real models."""

import random

import pytest

from octavo.protocol.messages.capacity import CrossAttentionSpec, FullAttentionSpec, SlidingWindowSpec
from octavo.worker.kv_cache import make_groups
from support.engine import Engine
from support.models import random_ids, reference_beams, reference_tokens, save_model

FULL, CROSS, SLIDING = FullAttentionSpec(), CrossAttentionSpec(), SlidingWindowSpec(1024)


@pytest.mark.parametrize(
    ("specs", "groups"),
    [
        ([FULL] * 32, [FULL]),
        ([FULL, CROSS] * 24, [FULL, CROSS]),
        ([SLIDING, FULL] * 13, [SLIDING, FULL]),
        (([SLIDING] * 5 + [FULL]) * 8, [*[SLIDING] * 5, FULL]),
        (([SLIDING] * 5 + [FULL]) * 5 + [SLIDING] * 4, [*[SLIDING] * 6, FULL]),
    ],
    ids=["llama", "t5", "gemma 2", "gemma 3 12B", "gemma 3 4B"],
)
def test_layers_fall_into_groups_of_one_size(specs, groups):
    assert list(make_groups(specs, 131_072, 512)) == groups


def gemma3(folder, **sizes):
    return save_model(folder, "gemma3_text", **{"num_hidden_layers": 5, "sliding_window_pattern": 3} | sizes)


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    """Tests share it, and so the answers that `transformers` has given for it."""
    return gemma3(tmp_path_factory.mktemp("gemma3"))


def test_a_gemma_3_shape_at_32000_tokens_holds_under_a_third_of_the_kv(tmp_path):
    """It has the 4B model's 34 layers and its window, and is narrow so that it runs quickly."""
    narrow = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1}
    shape = {"num_hidden_layers": 34, "sliding_window": 1024, "sliding_window_pattern": 6, "head_dim": 4}
    engine = Engine.of(gemma3(tmp_path, **narrow, **shape, max_position_embeddings=32_768))
    outcome, most_pages = engine.submit(random_ids(31_990), 10), 0
    while engine.turn():
        most_pages = max(most_pages, engine.scheduler.load().kv_pages_in_use)
    every_layer_bytes = 32_000 * 34 * 2 * 4 * 4
    assert (len(outcome.tokens), outcome.endings) == (10, [None])
    assert 5 / 34 < most_pages * engine.runner.kv_cache.page_bytes / every_layer_bytes < 0.2


@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.parametrize("family", ["gemma3", "mistral"])
def test_a_sequence_outgrows_a_pool_that_could_not_hold_all_its_kv(family, kernels, windowed, tmp_path):
    folder = windowed if family == "gemma3" else save_model(tmp_path, family, sliding_window=20)
    engine = Engine.of(folder, kv_cache_tokens=176, step_tokens=24, cpu_kernels=kernels)
    assert engine.capacity.max_length > 400
    assert engine.generate(random_ids(300), 100).tokens == reference_tokens(folder, random_ids(300), 100)


def test_each_turn_of_a_chat_reuses_the_one_before(tmp_path):
    engine, prompt = Engine.of(folder := gemma3(tmp_path), step_tokens=24), random_ids(100)
    for turn in range(4):
        outcome = engine.generate(prompt, 30)
        assert outcome.tokens == reference_tokens(folder, prompt, 30)
        assert outcome.cached_tokens == ((len(prompt) - 10) // 16 * 16 if turn else 0)
        prompt = prompt + outcome.tokens + random_ids(9, turn)


@pytest.mark.parametrize("speculate", ["off", "ngram", "a full-attention model", "itself"])
@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_freed_pages_change_no_token_of_beams_choices_or_drafts_under_preemption(speculate, kernels, windowed, tiny):
    folder, pick = windowed, random.Random(0)
    drafts = {"a full-attention model": str(tiny), "itself": folder}
    settings = {"kv_cache_tokens": 288, "step_tokens": 24, "max_length": 160, "cpu_kernels": kernels}
    engine, shared = Engine.of(folder, speculate=drafts.get(speculate, speculate), **settings), random_ids(70)
    requests = []
    for number in range(9):
        prompt = shared[: pick.choice([3, 33, 70])] + random_ids(pick.randint(1, 20), number)
        options = [{}, {"seqs": 2}, {"seqs": 3, "beams": {}}][number % 3]
        requests.append((prompt, options, engine.submit(prompt, 50, **options)))
        for _ in range(pick.randint(0, 9)):
            engine.turn()
    engine.finish()
    assert engine.scheduler.load().preemptions
    for prompt, options, outcome in requests:
        if "beams" in options:
            assert (outcome.seqs, pytest.approx(outcome.beam_scores, abs=5e-4)) == reference_beams(
                folder, prompt, 50, 3
            )
        else:
            assert outcome.seqs == [reference_tokens(folder, prompt, 50)] * options.get("seqs", 1)

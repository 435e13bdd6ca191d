"""Batching, caching, preemption and failure change no request's tokens."""

import pytest
import torch

from support.engine import Engine
from support.models import GPT2, SMOL, random_ids, reference_logprobs, reference_tokenizer, reference_tokens
from support.parity import error_ratio

TEXTS = [
    "The tower is 324 metres tall, about the same height as an 81-storey building, and the tallest structure in",
    "def fibonacci(n):",
    "Once upon a time, in a village at the foot of a mountain, there lived an old clockmaker who",
    "1",
]
MIXED_SETTINGS = [
    {},
    {"temperature": 1.0, "seed": 1},
    {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "seed": 2},
    {"repetition_penalty": 1.5},
    {"frequency_penalty": 1.0, "presence_penalty": 1.0, "temperature": 0.5, "min_p": 0.05, "seed": 3},
    {"logit_bias": {5: 6.0}, "min_new_tokens": 30, "end_token_ids": [5]},
]


def submit_staggered(engine, requests):
    outcomes = []
    for prompt, new_tokens, options in requests:
        outcomes.append(engine.submit(prompt, new_tokens, **options))
        engine.turn()
    engine.finish()
    return outcomes


@pytest.mark.parametrize("name", [SMOL, GPT2])
def test_greedy_tokens_equal_transformers_alone_batched_cached_and_preempted(name):
    prompts = [reference_tokenizer(name).encode(text) for text in TEXTS]
    engine = Engine.of(name, step_tokens=20, kv_cache_tokens=112)
    crowd = [(random_ids(3 + place), 1 + place, {}) for place in range(4)]
    requests = [*crowd[:2], *((prompt, 18, {}) for prompt in prompts), *crowd[2:]]
    batched = [outcome.tokens for outcome in submit_staggered(engine, requests)[2:6]]
    assert engine.scheduler.load().preemptions
    for prompt, tokens in zip(prompts, batched, strict=True):  # one pass gives the greedy token after every prefix
        assert tokens == reference_logprobs(name, prompt + tokens[:-1])[-18:].argmax(dim=1).tolist()

    assert engine.generate(prompts[0], 12, scope=b"alone").tokens == batched[0][:12]
    resumed = engine.generate(prompts[0] + batched[0][:12], 6, scope=b"alone")
    assert resumed.cached_tokens >= 32 > len(prompts[0])
    assert resumed.tokens == batched[0][12:]


def test_a_crowd_that_comes_and_goes_changes_no_tokens(tiny):
    crowd = [(random_ids(3 + place), 1 + place % 7, {}) for place in range(28)]
    requests = [*crowd[:14], *((random_ids(length), 32, {}) for length in (30, 5, 22, 1)), *crowd[14:]]
    outcomes = submit_staggered(Engine.of(tiny, step_tokens=20), requests)
    assert [one.tokens for one in outcomes] == [reference_tokens(tiny, ids, count) for ids, count, _ in requests]


@pytest.mark.parametrize("name", [SMOL, GPT2])
def test_bfloat16_on_the_cpu_is_as_exact_as_transformers(name):
    prompts = [reference_tokenizer(name).encode(text) for text in TEXTS]
    assert error_ratio(Engine.of(name, dtype="bfloat16"), name, torch.bfloat16, prompts) <= 1.5


@pytest.mark.parametrize("settings", [{}, {"step_tokens": 7}, {"kv_cache_tokens": 240}], ids=str)
def test_mixed_settings_each_equal_their_solo_run(tiny, settings):
    requests = [(random_ids(5 + 9 * row), 70 - row, params) for row, params in enumerate(MIXED_SETTINGS)]
    requests.append((random_ids(40), 50, {"temperature": 1.0, "presence_penalty": 1.0, "seqs": 2}))
    solo, engine = Engine.of(tiny), Engine.of(tiny, **settings)
    outcomes = submit_staggered(engine, requests)
    assert [one.seqs for one in outcomes] == [
        solo.generate(ids, count, **params).seqs for ids, count, params in requests
    ]
    assert bool(engine.scheduler.load().preemptions) == ("kv_cache_tokens" in settings)
    assert outcomes[-1].seqs[0] != outcomes[-1].seqs[1]


def test_the_repetition_penalty_equals_transformers(tiny):
    prompt = random_ids(60)
    penalised = Engine.of(tiny).generate(prompt, 40, repetition_penalty=1.7).tokens
    assert penalised == reference_tokens(tiny, prompt, 40, repetition_penalty=1.7) != reference_tokens(tiny, prompt, 40)


def test_a_step_that_runs_out_of_memory_is_survived(tiny, monkeypatch):
    engine = Engine.of(tiny, step_tokens=24)
    run, failures = engine.runner.executor.run, []

    def short_of_memory(rows, *rest, **named):
        if len(rows.counts) > 2 and len(failures) < 3:
            failures.append(run(rows, *rest, **named))  # it fails after the slots and the cache were written
            raise torch.OutOfMemoryError("out of memory")
        return run(rows, *rest, **named)

    monkeypatch.setattr(engine.runner.executor, "run", short_of_memory)
    outcomes = submit_staggered(engine, [(random_ids(20, seed), 12, {}) for seed in range(4)])
    assert failures
    assert [one.tokens for one in outcomes] == [reference_tokens(tiny, random_ids(20, seed), 12) for seed in range(4)]


def test_a_bad_token_id_that_gets_past_the_checks_fails_only_its_own_request(tiny):
    before, bad, after = submit_staggered(Engine.of(tiny), [([1, 2], 9, {}), ([999_999], 9, {}), ([3, 4], 9, {})])
    assert "IndexError" in bad.endings[0].reason
    assert [before.tokens, after.tokens] == [reference_tokens(tiny, prompt, 9) for prompt in ([1, 2], [3, 4])]


@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.parametrize(
    "options", [{}, {"seqs": 2}, {"seqs": 2, "beams": {}}, {"score_prompt": True, "first_scored": 18}]
)
def test_nan_does_not_fail_a_request_that_shares_the_pages_before_it(tiny, kernels, options):
    """In one tile of attention, a masked value of NaN times a weight of zero spoils the earlier tokens too."""
    engine = Engine.of(tiny, cpu_kernels=kernels)
    expected = engine.generate([2] * 20, 9, scope=b"other", **options)
    engine.runner.executor.model.embed_tokens.table[330] = torch.nan
    poisoned, clean = engine.submit([2] * 20 + [330] + [2] * 19, 9), engine.submit([2] * 20, 9, **options)
    engine.finish()
    assert "not finite" in poisoned.endings[0].reason
    assert (clean.endings, clean.seqs) == ([None], expected.seqs)
    assert clean.prompt_scores == pytest.approx(expected.prompt_scores, abs=1e-4)


def test_nan_fails_only_its_own_request_and_spoils_no_page(tiny):
    engine = Engine.of(tiny, kv_cache_tokens=128)
    executor = engine.runner.executor
    for cache in engine.runner.kv_cache.tensors:
        cache.fill_(torch.nan)
    executor.model.embed_tokens.table[330] = torch.nan
    poisoned, clean = submit_staggered(engine, [([1] * 20 + [330] * 20, 9, {}), ([1] * 20, 9, {})])
    assert "not finite" in poisoned.endings[0].reason
    assert clean.tokens == engine.generate([1] * 20, 9).tokens == reference_tokens(tiny, [1] * 20, 9)

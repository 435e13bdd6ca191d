"""What only a card can show: accuracy in 16 bits, that no step waits, and NCCL."""

import pytest
import torch

from support.engine import Engine
from support.models import GPT2, SMOL, random_ids, reference_beams, reference_tokenizer, reference_tokens, save_model
from support.parity import error_ratio, ratio_of_errors
from support.servers import Server

PROMPTS = ["The capital of France is", "def fibonacci(n):", "It was a dark and stormy night. " * 40]
TWO_CARDS = ("--device", "cuda:0,1" if torch.cuda.device_count() > 1 else "cuda:0,0")
TWO_CARDS += ("--kv-cache-tokens", 16384, "--max-sequences", 8)
TWO_RANKS = (*TWO_CARDS, "--tensor-parallel", 2)
WITH_AND_WITHOUT_TRIALS = pytest.mark.parametrize("trials", [[], ["all"]], ids=["default", "trials"])
_LONG = {"spread": 0.03, "max_position_embeddings": 16384, "num_hidden_layers": 3}
SHAPES = {
    "usual": {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 8, "head_dim": 128} | _LONG,
    "odd": {"hidden_size": 840, "intermediate_size": 2214, "num_attention_heads": 14, "head_dim": 80} | _LONG,
}


@pytest.mark.gpu
@WITH_AND_WITHOUT_TRIALS
@pytest.mark.parametrize(("shape", "dtype"), [("usual", "bfloat16"), ("odd", "bfloat16"), ("usual", "float16")])
def test_the_bound_holds_at_every_size_of_step_and_over_a_long_context(trials, shape, dtype, tmp_path):
    folder = save_model(tmp_path, **SHAPES[shape])
    engine = Engine.of(folder, device="cuda", gpu_trial=trials, dtype=dtype, kv_cache_tokens=32768, step_tokens=4096)
    for lengths in ([30], [9001, 5], [40] * 5, [7] * 21, [5] * 45, [3] * 100, [2] * 170):
        prompts = [random_ids(length, seed) for seed, length in enumerate(lengths)]
        assert error_ratio(engine, folder, getattr(torch, dtype), prompts, "cuda", checked=3) <= 1.5


@pytest.mark.gpu
@WITH_AND_WITHOUT_TRIALS
def test_the_bound_holds_on_two_ranks(trials, tmp_path):
    folder, prompts = save_model(tmp_path, **SHAPES["usual"]), [random_ids(30), random_ids(3000)]
    with (
        Server(folder, *TWO_RANKS, *(f"--gpu-trial={one}" for one in trials), "--dtype", "bfloat16") as server,
        server.ready().sdk() as client,
    ):
        results = [client.generate(one, max_new_tokens=12, temperature=0, logprobs=20) for one in prompts]
    answers = [(one.token_ids, [step.top for step in one.logprobs]) for one in results]
    assert ratio_of_errors(folder, torch.bfloat16, prompts, answers, "cuda") <= 1.5


@pytest.mark.gpu
@WITH_AND_WITHOUT_TRIALS
@pytest.mark.parametrize("name", [SMOL, GPT2])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_error_is_within_one_and_a_half_times_that_of_transformers(trials, name, dtype):
    engine = Engine.of(name, device="cuda", gpu_trial=trials, dtype=dtype, kv_cache_tokens=8192)
    prompts = [reference_tokenizer(name).encode(text) for text in PROMPTS]
    assert error_ratio(engine, name, getattr(torch, dtype), prompts, "cuda") <= 1.5


@pytest.mark.gpu
@WITH_AND_WITHOUT_TRIALS
@pytest.mark.parametrize("settings", [{}, {"quantize": "fp8", "kv_cache_dtype": "fp8"}], ids=str)
def test_launching_a_step_never_waits_for_the_card(trials, tiny, settings, monkeypatch):
    engine = Engine.of(tiny, device="cuda", gpu_trial=trials, kv_cache_tokens=16384, **settings)
    launch = engine.runner.launch

    def strictly(step):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return launch(step)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(engine.runner, "launch", strictly)
    params = {"temperature": 1.0, "top_p": 0.9, "presence_penalty": 1.0, "logit_bias": {1: 1.0}, "logprobs": 3}
    for size in (5, 300, 40):
        engine.submit(random_ids(size), 9, score_prompt=size == 40, **params)
        engine.turn()
    engine.finish()
    assert [outcome.endings for outcome in engine.outcomes.values()] == [[None]] * 3


@pytest.mark.gpu
@WITH_AND_WITHOUT_TRIALS
def test_two_nccl_stages_give_the_reference_tokens_and_beams(trials, tiny):
    flags = (*TWO_CARDS, "--pipeline-parallel", 2, *(f"--gpu-trial={one}" for one in trials), "--dtype", "float32")
    prompts = [random_ids(50, seed) for seed in range(6)]
    with Server(tiny, *flags, "--speculate", "ngram") as server, server.ready().sdk() as client:
        results = client.generate(prompts, max_new_tokens=20, ignore_eos=True)
        assert [one.token_ids for one in results] == [reference_tokens(tiny, prompt, 20) for prompt in prompts]
        beams = client.generate(prompts[0], max_new_tokens=8, num_beams=3, num_return_sequences=3, ignore_eos=True)
        assert [one.token_ids for one in beams] == reference_beams(tiny, prompts[0], 8, 3)[0]
        server.assert_healthy()


@pytest.mark.gpu
@WITH_AND_WITHOUT_TRIALS
def test_two_nccl_ranks_give_the_reference_tokens(trials, tiny):
    flags = (*TWO_RANKS, *(f"--gpu-trial={one}" for one in trials), "--dtype", "float32")
    with Server(tiny, *flags) as server:
        assert server.ready().tokens(random_ids(50), 20) == reference_tokens(tiny, random_ids(50), 20)
        server.assert_healthy()

"""Checks of an engine against `transformers`."""

import pytest
import torch

from support import multimodal
from support.latent_models import LATENT_VARIANTS
from support.models import reference_beams, reference_logprobs, reference_model
from support.observing import observe

VARIANTS = {
    **LATENT_VARIANTS,
    "llama": ("llama", {}),
    "llama, tied, with biases and MHA": (
        "llama",
        {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True, "num_key_value_heads": 6},
    ),
    "qwen2": ("qwen2", {}),
    "qwen2 with a window": ("qwen2", {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}),
    "qwen2 moe": (
        "qwen2_moe",
        {"num_experts": 5, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 48, "mlp_only_layers": [0]},
    ),
    "qwen3": ("qwen3", {}),
    "gpt2": ("gpt2", {}),
    "gpt2 with scaling by layer": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "activation_function": "gelu"}),
    "starcoder": ("gpt_bigcode", {}),
    "starcoder with MHA": ("gpt_bigcode", {"multi_query": False}),
    "mistral": ("mistral", {"sliding_window": 20, "head_dim": 32}),
    "phi3": ("phi3", {"sliding_window": 20, "partial_rotary_factor": 0.75}),
    "gemma2": ("gemma2", {}),
    "gemma3": ("gemma3_text", {}),
    "gemma3 with an image encoder": ("gemma3", {}),
    "starcoder2": ("starcoder2", {"sliding_window": 20}),
    "neox": ("gpt_neox", {}),
    "neox in sequence": ("gpt_neox", {"use_parallel_residual": False, "rotary_pct": 0.5, "attention_bias": False}),
    "glm-4.5": ("glm4_moe", {"use_qk_norm": True, "n_shared_experts": 2}),
    "gpt-oss": ("gpt_oss", {}),
    "minimax m2": ("minimax_m2", {}),
    "minimax m2, with a KV head that ranks share": ("minimax_m2", {"num_key_value_heads": 1, "rms_norm_eps": 0.1}),
    "mixtral": ("mixtral", {}),
    "qwen3 moe": ("qwen3_moe", {"norm_topk_prob": True}),
    "qwen3 moe with a dense layer": ("qwen3_moe", {"mlp_only_layers": [0], "head_dim": 24}),
    "t5": ("t5", {"num_layers": 3, "num_decoder_layers": 2}),
    "t5 v1.1": ("t5", {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "mt5": ("mt5", {}),
    "bart": ("bart", {}),
    "bart, scaled and untied": ("bart", {"scale_embedding": True, "tie_word_embeddings": False}),
    **multimodal.VARIANTS,
}


def assert_matches_reference(engine, folder, **sizes):
    assert_observed_as_in_reference(observe(engine, **sizes), folder)


def assert_observed_as_in_reference(observed, folder):
    """The prompt's scores cover prefill at every position, and the top 20 cover each decode step."""
    encodes = reference_model(str(folder)).config.is_encoder_decoder
    assert observed["greedy"]
    for seen in observed["greedy"]:
        encoder_ids, prompt = (seen["prompt"], [0]) if encodes else (None, seen["prompt"])
        expected = reference_logprobs(str(folder), prompt + seen["tokens"][:-1], encoder_ids)
        scores = expected[range(len(prompt) - 1), prompt[1:]]
        torch.testing.assert_close(torch.tensor(seen["prompt_scores"]), scores, atol=5e-4, rtol=0)
        best = expected[len(prompt) - 1 :].topk(20)
        torch.testing.assert_close(torch.tensor(seen["top"]), best.values, atol=5e-4, rtol=0)
        assert seen["tokens"] == seen["best"] == best.indices[:, 0].tolist()
    prompt, beams, scores = observed["search"]
    assert (beams, pytest.approx(scores, abs=5e-4)) == reference_beams(folder, prompt, len(beams[0]), len(beams))


def error_ratio(engine, name, dtype, prompts, device="cpu", checked=None):
    """All the prompts run together, and the last few are `checked`."""
    outcomes = [engine.submit(prompt, 12, logprobs=20) for prompt in prompts]
    engine.finish()
    answers = [
        (outcome.tokens, [dict(zip(one.top_ids, one.top_logprobs, strict=True)) for one in outcome.scores])
        for outcome in outcomes
    ]
    last = slice(-(checked or len(prompts)), None)
    return ratio_of_errors(name, dtype, prompts[last], answers[last], device)


def ratio_of_errors(name, dtype, prompts, answers, device):
    """Our error in `dtype` against float32, over that of `transformers`, on the log-probabilities of the top 20."""
    wide = reference_model(name) if device == "cpu" else reference_model.__wrapped__(name).to(device)
    narrow, ours, theirs = reference_model.__wrapped__(name, dtype).to(device), [], []
    for prompt, (answer, tops) in zip(prompts, answers, strict=True):
        tokens, ids = prompt + answer[:-1], torch.tensor([list(top) for top in tops])
        exact, rounded = (reference_logprobs(one, tokens)[len(prompt) - 1 :].gather(1, ids) for one in (wide, narrow))
        ours.append(torch.tensor([list(top.values()) for top in tops]) - exact)
        theirs.append(rounded - exact)
    print(f"error over that of transformers: {(ratio := float(torch.cat(ours).norm() / torch.cat(theirs).norm())):.2f}")
    return ratio

"""Checks of an engine against `transformers`."""

import torch

from support.models import random_ids, reference_logprobs, reference_model

VARIANTS = {
    "llama": ("llama", {}),
    "llama, tied, with biases and MHA": (
        "llama",
        {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True, "num_key_value_heads": 6},
    ),
    "qwen2": ("qwen2", {}),
    "qwen2 with a window": ("qwen2", {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}),
    "qwen3": ("qwen3", {}),
    "gpt2": ("gpt2", {}),
    "gpt2 with scaling by layer": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "activation_function": "gelu"}),
    "starcoder": ("gpt_bigcode", {}),
    "starcoder with MHA": ("gpt_bigcode", {"multi_query": False}),
}


def assert_matches_reference(engine, folder, lengths=(70, 5, 33), new_tokens=6):
    """The prompt's scores cover prefill at every position, and the top 20 cover each decode step."""
    prompts = [random_ids(length) for length in lengths]
    outcomes = [engine.submit(prompt, new_tokens, score_prompt=True, logprobs=20) for prompt in prompts]
    engine.finish()
    for prompt, outcome in zip(prompts, outcomes, strict=True):
        expected = reference_logprobs(str(folder), prompt + outcome.tokens[:-1])
        scores = expected[range(len(prompt) - 1), prompt[1:]]
        torch.testing.assert_close(torch.tensor(outcome.prompt_scores), scores, atol=5e-4, rtol=0)
        best = expected[len(prompt) - 1 :].topk(20)
        ours = torch.tensor([one.top_logprobs for one in outcome.scores])
        torch.testing.assert_close(ours, best.values, atol=5e-4, rtol=0)
        assert outcome.tokens == [one.top_ids[0] for one in outcome.scores] == best.indices[:, 0].tolist()


def error_ratio(engine, name, dtype, prompts, device="cpu"):
    """Our error in `dtype` against float32, over that of `transformers`, on the log-probabilities of the top 20."""
    narrow, ours, theirs = reference_model.__wrapped__(name, dtype).to(device), [], []
    outcomes = [engine.submit(prompt, 12, logprobs=20) for prompt in prompts]
    engine.finish()
    for prompt, outcome in zip(prompts, outcomes, strict=True):
        tokens, ids = prompt + outcome.tokens[:-1], torch.tensor([one.top_ids for one in outcome.scores])
        exact, rounded = (reference_logprobs(one, tokens)[len(prompt) - 1 :].gather(1, ids) for one in (name, narrow))
        ours.append(torch.tensor([one.top_logprobs for one in outcome.scores]) - exact)
        theirs.append(rounded - exact)
    return float(torch.cat(ours).norm() / torch.cat(theirs).norm())

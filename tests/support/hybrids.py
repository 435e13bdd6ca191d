"""Tiny random checkpoints of families that mix recurrent layers with attention."""

import torch

from support.models import make_model, save_tokenizer
from support.observing import VOCAB

_DELTA_NET = {"linear_num_key_heads": 3, "linear_num_value_heads": 6, "linear_key_head_dim": 16}
_DELTA_NET |= {"linear_value_head_dim": 24, "head_dim": 32, "num_hidden_layers": 3}
_DELTA_NET |= {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_QWEN_EXPERTS = _DELTA_NET | _EXPERTS | {"shared_expert_intermediate_size": 48}
_TEXT = {"vocab_size": VOCAB, "hidden_size": 96, "num_attention_heads": 6, "num_key_value_heads": 2}
_TEXT |= {"rope_parameters": {"mrope_section": [2, 1, 1], "mrope_interleaved": True, "rope_theta": 500.0}}
_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "num_position_embeddings": 4}
_LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
HYBRIDS = {
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5": {"text_config": _TEXT | _DELTA_NET | {"intermediate_size": 112}, "vision_config": _VISION},
    "qwen3_5_moe": {"text_config": _TEXT | _QWEN_EXPERTS, "vision_config": _VISION},
    "qwen3_next": _QWEN_EXPERTS | {"mlp_only_layers": [1], "norm_topk_prob": False},
    "nemotron_h": {"hybrid_override_pattern": "ME*-M", "head_dim": 16, "n_groups": 3, "ssm_state_size": 16}
    | {"mamba_num_heads": 6, "mamba_head_dim": 16, "n_routed_experts": 6, "routed_scaling_factor": 2.5}
    | {"moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 48, "chunk_size": 16},
    "granitemoehybrid": {"num_hidden_layers": 3, "layer_types": ["mamba", "attention", "mamba"], "rms_norm_eps": 0.01}
    | {"mamba_n_heads": 6, "mamba_d_state": 16, "mamba_chunk_size": 16, "num_local_experts": 5}
    | {"embedding_multiplier": 3.0, "attention_multiplier": 0.1, "residual_multiplier": 0.4, "logits_scaling": 1.5}
    | {"shared_intermediate_size": 48, "intermediate_size": 32, "tie_word_embeddings": True},
    "lfm2": _LFM2 | {"block_multiple_of": 16, "conv_bias": True},
    "lfm2_moe": _LFM2 | _EXPERTS | {"num_dense_layers": 1, "routed_scaling_factor": 1.5},
}
# Each has a tensor's name as published checkpoints have it.
HYBRID_VARIANTS = {
    "qwen3.5": ("qwen3_5", "model.language_model.layers.0.linear_attn.in_proj_qkv.weight", {}),
    "qwen3.5 moe": ("qwen3_5_moe", "model.language_model.layers.0.mlp.shared_expert_gate.weight", {}),
    "qwen3-next": ("qwen3_next", "model.layers.0.mlp.experts.0.gate_proj.weight", {}),
    "qwen3-next, one key head": (
        "qwen3_next",
        "model.layers.0.linear_attn.in_proj_ba.weight",
        {"linear_num_key_heads": 1},
    ),
    "nemotron": ("nemotron_h", "backbone.layers.1.mixer.experts.0.up_proj.weight", {}),
    "nemotron, latent experts and biases": (
        *("nemotron_h", "backbone.layers.1.mixer.fc1_latent_proj.bias"),
        {"moe_latent_size": 48, "use_bias": True, "mlp_bias": True},
    ),
    "granite": ("granitemoehybrid", "model.layers.0.block_sparse_moe.input_linear.weight", {}),
    "granite, dense with RoPE": (
        *("granitemoehybrid", "model.layers.0.shared_mlp.input_linear.weight"),
        {"num_local_experts": 0, "num_experts_per_tok": 0, "position_embedding_type": "rope"},
    ),
    "lfm2": ("lfm2", "model.layers.0.conv.conv.weight", {}),
    "lfm2 moe": ("lfm2_moe", "model.layers.1.feed_forward.experts.0.w1.weight", {}),
}


def save_hybrid(folder, model_type="qwen3_5_text", **overrides):
    """Its states decay slowly, so that a fault in one shows for many tokens."""
    model = make_model(model_type, **HYBRIDS[model_type] | overrides)
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):
            tensor.mul_(6).sub_(3)
        elif name.endswith(("expert_bias", "correction_bias")):
            tensor.normal_(0, 0.3, generator=generator)
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return str(folder)

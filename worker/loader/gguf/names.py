"""The name that `transformers` has for each tensor of a GGUF file."""

import re

from octavo.protocol.storage.gguf.config import Config

# A key is a whole name, or one without its `.weight` or `.bias`. Those that start with `blk.` are within a layer.
# Each expert's tensor has its number in place of `*`.
Names = dict[str, str]

_IN_LAYER = re.compile(r"blk\.(\d{1,9})\.(.*)")


def _block(module: str, **names: str) -> Names:
    """Tensors of that module in a layer. Two underscores in a keyword stand for a dot."""
    return {f"blk.{name.replace('__', '.')}": f"{module}.{own}".lstrip(".") for name, own in names.items()}


def _attention(module: str) -> Names:
    names = {f"attn_{one}": f"{one}_proj" for one in "qkv"} | {f"attn_{one}_norm": f"{one}_norm" for one in "qk"}
    return _block(module, **names, attn_output="o_proj")


def _mlp(module: str, ending: str = "", names: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")) -> Names:
    roles = (f"ffn_{role}{ending}" for role in ("gate", "up", "down"))
    return _block(module, **dict(zip(roles, names, strict=True)))


def _scan(module: str) -> Names:
    names = {"ssm_a": "A_log", "ssm_d": "D", "ssm_dt__bias": "dt_bias", "ssm_conv1d": "conv1d", "ssm_norm": "norm"}
    return _block(module, **names, ssm_in="in_proj", ssm_out="out_proj")


_NUMBERED = ("w1", "w3", "w2")
_LLAMA = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    **_block("", attn_norm="input_layernorm", ffn_norm="post_attention_layernorm"),
    **_block("", post_attention_norm="post_attention_layernorm"),
    **_attention("self_attn") | _mlp("mlp") | _mlp("mlp.experts.*", "_exps") | _mlp("mlp.shared_expert", "_shexp"),
    **_block("mlp", ffn_gate_inp="gate", ffn_gate_inp_shexp="shared_expert_gate"),
}
_MIXTRAL = {
    **_LLAMA | _mlp("block_sparse_moe.experts.*", "_exps", _NUMBERED),
    **_block("block_sparse_moe", ffn_gate_inp="gate"),
}
_GEMMA = _LLAMA | _block("", ffn_norm="pre_feedforward_layernorm", post_ffw_norm="post_feedforward_layernorm")
_GEMMA4 = {
    **_GEMMA | _mlp("experts.*", "_exps"),
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    **_block("router", ffn_gate_inp="proj", ffn_gate_inp__scale="scale", ffn_down_exps__scale="per_expert_scale"),
    **_block("", **{f"post_ffw_norm_{number}": f"post_feedforward_layernorm_{number}" for number in "12"}),
    **_block("", pre_ffw_norm_2="pre_feedforward_layernorm_2", layer_output_scale__weight="layer_scalar"),
    **_block("", inp_gate="per_layer_input_gate", proj="per_layer_projection", post_norm="post_per_layer_input_norm"),
}
_DELTA_NET = {
    **_LLAMA | _scan("linear_attn"),
    **_block("linear_attn", attn_qkv="in_proj_qkv", attn_gate="in_proj_z", ssm_beta="in_proj_b", ssm_alpha="in_proj_a"),
    **_block("linear_attn", ssm_in="in_proj_qkvz", ssm_ba="in_proj_ba"),
}
_GRANITE = {
    **_LLAMA | _scan("mamba") | _mlp("block_sparse_moe.experts.*", "_exps"),
    **_block("block_sparse_moe", ffn_gate_inp="router.layer"),
    **_block("shared_mlp", ffn_up="input_linear", ffn_up_shexp="input_linear"),
    **_block("shared_mlp", ffn_down="output_linear", ffn_down_shexp="output_linear"),
}
_NEMOTRON_H = {
    "token_embd": "model.embeddings",
    "output_norm": "model.norm_f",
    "output": "lm_head",
    "blk.attn_norm": "norm",
    **_attention("mixer") | _scan("mixer") | _mlp("mixer"),
    **_mlp("mixer.experts.*", "_exps") | _mlp("mixer.shared_experts", "_shexp"),
    **_block("mixer", ffn_gate_inp="gate", exp_probs_b__bias="gate.e_score_correction_bias"),
    **_block("mixer", ffn_latent_down="fc1_latent_proj", ffn_latent_up="fc2_latent_proj"),
}
_LFM2 = {
    **_LLAMA | dict.fromkeys(("token_embd_norm", "output_norm"), "model.embedding_norm"),
    **_block("", attn_norm="operator_norm", ffn_norm="ffn_norm"),
    **_block("self_attn", attn_output="out_proj", attn_q_norm="q_layernorm", attn_k_norm="k_layernorm"),
    **_block("conv", shortconv__conv="conv", shortconv__in_proj="in_proj", shortconv__out_proj="out_proj"),
    **_mlp("feed_forward", "", _NUMBERED) | _mlp("feed_forward.experts.*", "_exps", _NUMBERED),
    **_block("feed_forward", ffn_gate_inp="gate", exp_probs_b__bias="expert_bias"),
}
# By `model_type`, for the families whose names are not Llama's.
_FAMILIES = {
    "mixtral": _MIXTRAL,
    "phi3": _LLAMA | _block("", attn_q="self_attn.qkv_proj", ffn_up="mlp.gate_up_proj"),
    "gpt_oss": _LLAMA | _block("", attn_sinks__weight="self_attn.sinks", ffn_gate_inp="mlp.router"),
    **dict.fromkeys(("gemma2", "gemma3_text"), _GEMMA),
    "gemma4_text": _GEMMA4,
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"), _DELTA_NET),
    "granitemoehybrid": _GRANITE,
    "nemotron_h": _NEMOTRON_H,
    **dict.fromkeys(("lfm2", "lfm2_moe"), _LFM2),
}


def split_layer(name: str) -> tuple[int | None, str]:
    """The number of the tensor's layer, if it is in one, and its name within that."""
    return (int(found[1]), found[2]) if (found := _IN_LAYER.fullmatch(name)) else (None, name)


def original_name(config: Config, layer: int | None, name: str) -> str | None:
    names, (stem, _, ending) = _FAMILIES.get(config["model_type"], _LLAMA), name.rpartition(".")
    ours, theirs = ("", "") if layer is None else ("blk.", f"model.layers.{layer}.")
    if whole := names.get(ours + name):
        return theirs + whole
    return f"{theirs}{names[ours + stem]}.{ending}" if ours + stem in names and ending in ("weight", "bias") else None

"""Writes the config.json that a GGUF file's metadata and tensors amount to.

What the converter leaves out of a file is filled in as llama.cpp does it.
"""

from collections import Counter
from collections.abc import Callable
from typing import Annotated, Any

from msgspec import Meta

from octavo.protocol.errors import StartupError
from octavo.protocol.storage.gguf.model import REQUIRED, GGUFModel

Config = dict[str, Any]
FLOAT_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}

_Size = Annotated[int, Meta(ge=1)]
_MOST_EXPERTS = 1 << 12
_YARN_KEYS = {"attention_factor": "attn_factor", "beta_fast": "beta_fast", "beta_slow": "beta_slow"}
# Each of these changes what llama.cpp computes, in a way that we lack.
_REFUSED_KEYS = ("prism.hadamard.version", "{}.attention.rope_pattern", "{}.rope.scaling.yarn_ext_factor")


class _Keys:
    """The keys under the architecture's name, and what the tensors' names show."""

    def __init__(self, model: GGUFModel) -> None:
        self.model, self._prefix = model, f"{model.architecture}."
        count = self.size("block_count") - self.get("nextn_predict_layers", int, 0)
        if not 0 < count <= len(model.tensors):
            raise StartupError(f"{model.name} claims {count} layers, and has {len(model.tensors)} tensors")
        self.layers = range(count)
        self.hidden_size, self.heads = self.size("embedding_length"), self.size("attention.head_count")
        self.head_dim = self.size("attention.key_length", max(self.hidden_size // self.heads, 1))

    def get(self, key: str, kind: Any, default: Any = REQUIRED) -> Any:
        return self.model.get(self._prefix + key, kind, default)

    def by_layer(self, key: str, default: Any = REQUIRED) -> list[int]:
        value = self.get(key, int | Annotated[list[int], Meta(min_length=len(self.layers))], default)
        return value[: len(self.layers)] if isinstance(value, list) else [value] * len(self.layers)

    def size(self, key: str, default: Any = REQUIRED) -> Any:
        """A size that all layers share. A list of them has 0 for each layer that has no use for it."""
        value = self.get(key, int | list[int], default)
        sizes = {*value} - {0} if isinstance(value, list) else {value}
        if len(sizes) > 1:
            raise self.refusal(f"its {key} differs from layer to layer")
        return self.get(key, _Size) if sizes <= {0} and default is REQUIRED else max(sizes, default=0) or default

    def having(self, tensor: str) -> list[int]:
        """The layers that have this tensor."""
        return [layer for layer in self.layers if f"blk.{layer}.{tensor}" in self.model.tensors]

    def layer_types(self, tensor: str, with_it: str, without: str = "full_attention") -> list[str]:
        having = set(self.having(tensor))
        return [with_it if layer in having else without for layer in self.layers]

    def window_types(self, period: int) -> list[str]:
        """The last layer of each `period` has no window, unless the file has a pattern of its own."""
        pattern = self.get("attention.sliding_window_pattern", int | list[bool], period)
        slides = pattern if isinstance(pattern, list) else [not pattern or (at + 1) % pattern for at in self.layers]
        return ["sliding_attention" if one else "full_attention" for one in slides]

    def rows(self, tensor: str) -> int:
        if tensor not in self.model.tensors:
            raise StartupError(f"{self.model.name} has no tensor {tensor}")
        return self.model.tensors[tensor].shape[0]

    def inputs(self, tensor: str) -> int:
        """Those of a matrix in the layers, or 1 if none has it. Older files have no keys for the sizes of experts."""
        return max((self.model.tensors[f"blk.{layer}.{tensor}"].shape[-1] for layer in self.having(tensor)), default=1)

    def refusal(self, cause: str) -> StartupError:
        return StartupError(f"the {self.model.architecture} model in {self.model.name} is not supported: {cause}")


def model_config(model: GGUFModel) -> Config:
    if (kind := model.get("general.type", str, "model")) != "model":
        raise StartupError(f"{model.name} is no model: its general.type is {kind!r:.40}")
    if model.architecture not in _ARCHITECTURES:
        cause = f"{model.name} has the architecture {model.architecture!r:.60}, which is not supported in GGUF"
        raise StartupError(f"{cause}. These are: {', '.join(sorted(_ARCHITECTURES))}")
    keys, (model_type, *readers) = _Keys(model), _ARCHITECTURES[model.architecture]
    for key in (one.format(model.architecture) for one in _REFUSED_KEYS):
        if model.get(key, Any, None) is not None:
            raise keys.refusal(f"it has the key {key}")
    config = {"model_type": model_type} | _decoder(keys) | _precision(model)
    for reader in readers:
        config |= reader(keys)
    return config


def _decoder(keys: _Keys) -> Config:
    return {
        "vocab_size": keys.rows("token_embd.weight"),
        "hidden_size": keys.hidden_size,
        "intermediate_size": min(filter(None, keys.by_layer("feed_forward_length", 0)), default=1),
        "num_hidden_layers": len(keys.layers),
        "num_attention_heads": keys.heads,
        "num_key_value_heads": max(keys.by_layer("attention.head_count_kv", keys.heads)),
        "head_dim": keys.head_dim,
        "max_position_embeddings": keys.size("context_length"),
        "rms_norm_eps": _epsilon(keys),
        "tie_word_embeddings": "output.weight" not in keys.model.tensors,
        "attention_bias": bool(keys.having("attn_output.bias")),
        "mlp_bias": bool(keys.having("ffn_down.bias") or keys.having("ffn_down_shexp.bias")),
        "is_causal": keys.get("attention.causal", bool, True),
        "rope_parameters": _rope(keys),
    }


def _epsilon(keys: _Keys) -> Any:
    older = keys.get("attention.layer_norm_epsilon", float, None)
    return keys.get("attention.layer_norm_rms_epsilon", float, older or REQUIRED)


def _precision(model: GGUFModel) -> Config:
    """The types that hold the most bytes stand for the model's."""
    sizes = Counter[str]()
    for info in model.tensors.values():
        sizes[info.type_name] += info.size_bytes
    types = [name for name, _ in sizes.most_common()]
    if quantised := [name for name in types if name not in FLOAT_TYPES]:
        return {"dtype": "bfloat16", "quantization_config": {"quant_method": "gguf", "types": quantised}}
    return {"dtype": FLOAT_TYPES[types[0]]}


def _rope(keys: _Keys) -> Config:
    rope = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base", float, None)}
    rope["partial_rotary_factor"] = keys.size("rope.dimension_count", keys.head_dim) / keys.head_dim
    rope["original_max_position_embeddings"] = keys.size("rope.scaling.original_context_length", None)
    factor = keys.get("rope.scaling.factor", float, 0) or keys.get("rope.scale_linear", float, 0)
    if (kind := keys.get("rope.scaling.type", str, "linear")) != "none" and factor:
        rope |= {"rope_type": kind, "factor": factor, "truncate": keys.get("rope.scaling.yarn_truncate", bool, None)}
        rope |= {name: keys.get(f"rope.scaling.yarn_{key}", float, None) for name, key in _YARN_KEYS.items()}
    if "rope_freqs.weight" in keys.model.tensors:
        rope["freq_factors"] = keys.model.factors("rope_freqs.weight")
    if "rope_factors_long.weight" in keys.model.tensors:
        rope |= {f"{name}_factor": keys.model.factors(f"rope_factors_{name}.weight") for name in ("short", "long")}
        rope |= {"rope_type": "longrope", "attention_factor": keys.get("rope.scaling.attn_factor", float, 1.0)}
    return {name: value for name, value in rope.items() if value is not None}


def _experts(keys: _Keys) -> Config:
    """Families have different names for the same sizes, and each ignores the others'."""
    if not (count := keys.size("expert_count", 0)):
        return {"num_local_experts": 0, "num_experts_per_tok": 0}
    if count > _MOST_EXPERTS:
        raise keys.refusal(f"it has {count:,} experts in a layer, and the limit is {_MOST_EXPERTS:,}")
    size, shared_size = keys.inputs("ffn_down_exps.weight"), keys.inputs("ffn_down_shexp.weight")
    return {
        **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), count),
        **dict.fromkeys(("num_experts_per_tok", "top_k_experts"), keys.size("expert_used_count")),
        **dict.fromkeys(("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"), shared_size),
        "moe_intermediate_size": size,
        "norm_topk_prob": keys.get("expert_weights_norm", bool, keys.model.architecture != "qwen2moe"),
        "routed_scaling_factor": keys.get("expert_weights_scale", float, 0) or 1.0,
        "n_group": keys.size("expert_group_count", 1),
        "topk_group": keys.size("expert_group_used_count", 1),
        "mlp_only_layers": keys.having("ffn_down.weight"),
    }


def _llama(keys: _Keys) -> Config:
    return {"model_type": "mixtral"} if keys.size("expert_count", 0) else {}


def _ministral(keys: _Keys) -> Config:
    rope = _rope(keys) | {"llama_4_scaling_beta": keys.get("attention.temperature_scale", float, 0.0)}
    if weight := keys.get("rope.scaling.yarn_log_multiplier", float, 0):
        rope |= {"mscale": 1.0, "mscale_all_dim": weight}
    return {"rope_parameters": rope}


def _window(keys: _Keys) -> Config:
    return {"sliding_window": keys.size("attention.sliding_window", None)}


def _phi3(keys: _Keys) -> Config:
    original = keys.size("rope.scaling.original_context_length", keys.size("context_length"))
    return {"original_max_position_embeddings": original}


def _gpt_oss(keys: _Keys) -> Config:
    sizes = {"intermediate_size": keys.inputs("ffn_down_exps.weight"), "layer_types": keys.window_types(2)}
    return sizes | {"rope_parameters": {"truncate": False} | _rope(keys)}


def _gemma2(keys: _Keys) -> Config:
    is_27b = len(keys.layers) == 46  # it alone does not scale queries by their size, and no key says so
    return {
        "query_pre_attn_scalar": keys.hidden_size // keys.heads if is_27b else keys.head_dim,
        "sliding_window": keys.size("attention.sliding_window", 4096),
        "layer_types": keys.window_types(2),
        "attn_logit_softcapping": keys.get("attn_logit_softcapping", float, 50.0),
        "final_logit_softcapping": keys.get("final_logit_softcapping", float, 30.0),
    }


def _gemma3(keys: _Keys) -> Config:
    is_27b, sliding = len(keys.layers) == 62, {"rope_theta": keys.get("rope.freq_base_swa", float, 1e4)}
    return {
        "query_pre_attn_scalar": keys.hidden_size // keys.heads if is_27b else keys.head_dim,
        "layer_types": keys.window_types(6),
        "final_logit_softcapping": keys.get("final_logit_softcapping", float, None),
        "rope_parameters": {"full_attention": _rope(keys), "sliding_attention": sliding},
    }


def _gemma4(keys: _Keys) -> Config:
    types, kv_heads = keys.window_types(6), keys.by_layer("attention.head_count_kv")
    sizes = {"sliding_attention": keys.size("attention.key_length_swa"), "full_attention": keys.head_dim}
    per_layer_size = keys.size("embedding_length_per_layer_input", 0)
    return {
        "per_layer_config": {
            str(layer): {"head_dim": sizes[kind], "num_key_value_heads": count}
            for layer, (kind, count) in enumerate(zip(types, kv_heads, strict=False))
        },
        "attention_k_eq_v": keys.having("attn_k.weight") != keys.having("attn_v.weight"),
        "num_kv_shared_layers": keys.size("attention.shared_kv_layers", 0),
        "use_double_wide_mlp": len(set(keys.by_layer("feed_forward_length"))) > 1,
        "hidden_size_per_layer_input": per_layer_size,
        "vocab_size_per_layer_input": keys.rows("per_layer_token_embd.weight") if per_layer_size else 0,
        "enable_moe_block": bool(keys.size("expert_count", 0)),
    }


def _delta_net(keys: _Keys) -> Config:
    heads = keys.size("ssm.time_step_rank")
    return {
        "layer_types": keys.layer_types("ssm_a", "linear_attention"),
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel"),
        "linear_key_head_dim": keys.size("ssm.state_size"),
        "linear_value_head_dim": keys.size("ssm.inner_size") // heads,
        "linear_num_key_heads": keys.size("ssm.group_count"),
        "linear_num_value_heads": heads,
    }


def _granite(keys: _Keys) -> Config:
    if keys.size("expert_count", 0) and not keys.having("ffn_down_shexp.weight"):
        raise keys.refusal("it has experts, and no shared one")
    config = {
        "layer_types": keys.layer_types("ssm_a", "linear_attention"),
        "position_embedding_type": "rope" if keys.get("rope.scaling.finetuned", bool, True) else "nope",
        "embedding_multiplier": keys.get("embedding_scale", float, 0) or 1.0,
        "attention_multiplier": keys.get("attention.scale", float, 0) or keys.head_dim**-0.5,
        "residual_multiplier": keys.get("residual_scale", float, 0) or 1.0,
        "logits_scaling": keys.get("logit_scale", float, 0) or 1.0,
        "shared_intermediate_size": max(map(keys.inputs, ("ffn_down.weight", "ffn_down_shexp.weight"))),
    }
    return config | (_mamba2(keys) if keys.having("ssm_a") else {})


def _mamba2(keys: _Keys) -> Config:
    """Under both Granite's names and Nemotron's."""
    heads, inner_size = keys.size("ssm.time_step_rank"), keys.size("ssm.inner_size")
    return {
        **dict.fromkeys(("mamba_n_heads", "mamba_num_heads"), heads),
        **dict.fromkeys(("mamba_d_state", "ssm_state_size"), keys.size("ssm.state_size")),
        **dict.fromkeys(("mamba_proj_bias", "use_bias"), bool(keys.having("ssm_in.bias"))),
        "mamba_n_groups": keys.size("ssm.group_count"),
        "mamba_d_conv": keys.size("ssm.conv_kernel"),
        "mamba_conv_bias": bool(keys.having("ssm_conv1d.bias")),
        "mamba_head_dim": inner_size // heads,
        "mamba_expand": inner_size // keys.hidden_size,
    }


def _nemotron_h(keys: _Keys) -> Config:
    marks = {"ssm_a": "linear_attention", "attn_output.weight": "full_attention", "ffn_gate_inp.weight": "moe"}
    kinds = {layer: kind for tensor, kind in marks.items() for layer in keys.having(tensor)}
    return {
        "layers_block_type": [kinds.get(layer, "mlp") for layer in keys.layers],
        "layer_norm_epsilon": _epsilon(keys),
        "moe_latent_size": keys.size("moe_latent_size", None),
        "rope_parameters": None,  # it has no RoPE, and the size that the converter gives for one may be wrong
    }


def _lfm2(keys: _Keys) -> Config:
    if keys.size("attention.sliding_window", 0):
        raise keys.refusal("it has a sliding window")
    return {
        "layer_types": keys.layer_types("shortconv.conv.weight", "conv"),
        "norm_eps": _epsilon(keys),
        "conv_L_cache": keys.size("shortconv.l_cache"),
        "conv_bias": bool(keys.having("shortconv.conv.bias")),
        "block_auto_adjust_ff_dim": False,
        "num_dense_layers": len(keys.having("ffn_down.weight")),
        "use_expert_bias": bool(keys.having("exp_probs_b.bias")),
    }


# By `general.architecture`: the `model_type`, and the readers of what it has beyond Llama.
_ARCHITECTURES: dict[str, tuple[str, *tuple[Callable[[_Keys], Config], ...]]] = {
    "llama": ("llama", _llama, _experts),
    "mistral3": ("ministral3", _ministral),
    **dict.fromkeys(("qwen2", "qwen2vl"), ("qwen2",)),
    "qwen2moe": ("qwen2_moe", _experts),
    **dict.fromkeys(("qwen3", "qwen3vl"), ("qwen3",)),
    **dict.fromkeys(("qwen3moe", "qwen3vlmoe"), ("qwen3_moe", _experts)),
    "qwen3next": ("qwen3_next", _delta_net, _experts),
    "qwen35": ("qwen3_5_text", _delta_net),
    "qwen35moe": ("qwen3_5_moe_text", _delta_net, _experts),
    "gemma2": ("gemma2", _gemma2),
    "gemma3": ("gemma3_text", _window, _gemma3),
    "gemma4": ("gemma4_text", _window, _gemma3, _gemma4, _experts),
    "phi3": ("phi3", _window, _phi3),
    "gpt-oss": ("gpt_oss", _window, _experts, _gpt_oss),
    **dict.fromkeys(("granite", "granitemoe", "granitehybrid"), ("granitemoehybrid", _granite, _experts)),
    "nemotron_h": ("nemotron_h", _mamba2, _nemotron_h),
    "nemotron_h_moe": ("nemotron_h", _mamba2, _nemotron_h, _experts),
    "lfm2": ("lfm2", _lfm2),
    "lfm2moe": ("lfm2_moe", _lfm2, _experts),
}

"""Undoes what llama.cpp's converter does to the tensors of a layer. They keep the file's names."""

from collections.abc import Callable

import torch
from torch import Tensor

from octavo.protocol.storage.gguf.config import Config
from octavo.worker.loader.gguf.tensors import GGUFTensor

# The tensors of one layer, or those outside all layers, by their names within it.
Tensors = dict[str, GGUFTensor]

_ENDINGS = (".weight", ".bias")
_QKV = ("attn_q", "attn_k", "attn_v")
# The converter may merge these from tensors that have names of their own.
MERGED = ("attn_qkv", "attn_qkv_gate", "ssm_beta_alpha", "ffn_gate_up_exps")


def restore(config: Config, tensors: Tensors) -> None:
    for step in (_split_merged, _restore_shapes, *_STEPS.get(config["model_type"], ())):
        step(config, tensors)


def _split(tensors: Tensors, merged: str, names: tuple[str, ...], *sizes: int) -> None:
    for ending in _ENDINGS:
        if whole := tensors.pop(merged + ending, None):
            tensors |= zip((name + ending for name in names), whole.split(*sizes), strict=True)


def _join(tensors: Tensors, joined: str, *names: str) -> None:
    for ending in _ENDINGS:
        if all(name + ending in tensors for name in names):
            first, *others = (tensors.pop(name + ending) for name in names)
            tensors[joined + ending] = first.join(*others)


def _change(tensors: Tensors, name: str, change: Callable[[Tensor], Tensor]) -> None:
    if name in tensors:
        tensors[name] = GGUFTensor.of(change(tensors[name].floats().float()))


def _reorder(tensors: Tensors, order: Tensor, *names: str) -> None:
    tensors |= {name: tensors[name].reordered(order) for name in names if name in tensors}


def _transposed(outer: int, inner: int, size: int = 1) -> Tensor:
    """The order that takes runs of `size` from [outer, inner] to [inner, outer]."""
    return torch.arange(outer * inner * size).view(outer, inner, size).transpose(0, 1).flatten()


def _split_merged(config: Config, tensors: Tensors) -> None:
    """A delta net's `attn_qkv` is one layer in the original too."""
    if (qkv := tensors.get("attn_qkv.weight")) and (output := tensors.get("attn_output.weight")):
        queries = output.shape[1] * (2 if "linear_num_key_heads" in config else 1)  # with their gates
        _split(tensors, "attn_qkv", _QKV, queries, *[(qkv.shape[0] - queries) // 2] * 2)
    if qkvz := tensors.get("attn_qkv_gate.weight"):
        values = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        _split(tensors, "attn_qkv_gate", ("attn_qkv", "attn_gate"), qkvz.shape[0] - values, values)
    if gates := tensors.get("ssm_beta_alpha.weight"):
        _split(tensors, "ssm_beta_alpha", ("ssm_beta", "ssm_alpha"), *[gates.shape[0] // 2] * 2)
    for ending in _ENDINGS:
        if experts := tensors.pop(f"ffn_gate_up_exps{ending}", None):
            halves = experts.split(*[experts.shape[1] // 2] * 2, dim=1)
            tensors[f"ffn_gate_exps{ending}"], tensors[f"ffn_up_exps{ending}"] = halves


def _restore_shapes(config: Config, tensors: Tensors) -> None:
    _change(tensors, "ssm_a", lambda rates: rates.flatten().neg().log())
    _change(tensors, "ffn_gate_inp_shexp.weight", lambda gate: gate.reshape(1, -1))
    for name in ("ssm_d", "ssm_norm.weight"):
        _change(tensors, name, torch.flatten)
    for name in ("ssm_conv1d.weight", "shortconv.conv.weight"):
        _change(tensors, name, lambda taps: taps[:, None])


def _unpermute_heads(config: Config, tensors: Tensors) -> None:
    """In the file, RoPE pairs neighbouring dimensions of a head. In the original it pairs the head's two halves."""
    for name in (one + ending for one in _QKV[:2] for ending in _ENDINGS):
        if name in tensors:
            pairs = torch.arange(tensors[name].shape[0]).view(-1, config["head_dim"] // 2, 2)
            _reorder(tensors, pairs.transpose(1, 2).flatten(), name)


def _center_norms(config: Config, tensors: Tensors) -> None:
    """The family adds 1 to these gains, and the converter has done so already."""
    for name in [name for name in tensors if name.endswith("_norm.weight") and name != "ssm_norm.weight"]:
        _change(tensors, name, lambda gain: gain - 1)


def _join_mlps(config: Config, tensors: Tensors) -> None:
    for ending in ("", "_shexp"):
        _join(tensors, f"ffn_up{ending}", f"ffn_gate{ending}", f"ffn_up{ending}")


def _join_qkv(config: Config, tensors: Tensors) -> None:
    _join(tensors, _QKV[0], *_QKV)


def _delta_net_sizes(config: Config) -> tuple[int, int, int, int]:
    """The key heads, the value heads for each, and the size of each kind of head."""
    key_heads, dims = config["linear_num_key_heads"], (config["linear_key_head_dim"], config["linear_value_head_dim"])
    return key_heads, config["linear_num_value_heads"] // key_heads, *dims


def _group_value_heads(config: Config, tensors: Tensors) -> None:
    """The file has the first value head of every key head, then every second one. The original has each's together."""
    key_heads, group, key_dim, value_dim = _delta_net_sizes(config)
    if group == 1 or "ssm_out.weight" not in tensors:
        return
    if tensors["ssm_out.weight"].shape[1:] != (key_heads * group * value_dim,):
        raise ValueError("ssm_out does not fit ssm.inner_size")
    heads, values, keys = (
        _transposed(group, key_heads),
        _transposed(group, key_heads, value_dim),
        2 * key_heads * key_dim,
    )
    _reorder(tensors, heads, "ssm_a", "ssm_dt.bias", "ssm_beta.weight", "ssm_alpha.weight")
    _reorder(tensors, values, "attn_gate.weight")
    _reorder(tensors, torch.cat([torch.arange(keys), keys + values]), "attn_qkv.weight", "ssm_conv1d.weight")
    tensors["ssm_out.weight"] = tensors["ssm_out.weight"].reordered(values, dim=1)


def _interleave_inputs(config: Config, tensors: Tensors) -> None:
    """Qwen3-Next's input layer holds all that belongs to one key head together. Early files kept it so."""
    key_heads, group, key_dim, value_dim = _delta_net_sizes(config)
    if "attn_gate.weight" in tensors:
        _join(tensors, "ssm_in", "attn_qkv", "attn_gate")
        widths = [key_heads * size for size in (key_dim, key_dim, group * value_dim, group * value_dim)]
        kinds = torch.arange(tensors["ssm_in.weight"].shape[0]).split(widths)
        _reorder(tensors, torch.cat([rows.view(key_heads, -1) for rows in kinds], dim=1).flatten(), "ssm_in.weight")


_STEPS: dict[str, tuple[Callable[[Config, Tensors], None], ...]] = {
    **dict.fromkeys(("llama", "mixtral", "ministral3", "nemotron_h"), (_unpermute_heads,)),
    "granitemoehybrid": (_unpermute_heads, _join_mlps),
    "phi3": (_join_qkv, _join_mlps),
    **dict.fromkeys(("gemma2", "gemma3_text"), (_center_norms,)),
    "qwen3_next": (_center_norms, _interleave_inputs),
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text"), (_center_norms, _group_value_heads)),
}

"""Counts the bytes that a model reads and the FLOPs that it computes, by loading it on the meta device."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import OctavoError
from octavo.protocol.messages.diagnosis import AttentionCosts, Costs, Measure, Rates
from octavo.protocol.storage.model_files import ModelFiles
from octavo.worker.device import choose_device, choose_dtype
from octavo.worker.doctor import rates
from octavo.worker.doctor.examination import device_name
from octavo.worker.kernels.choice import choose_kv_format, choose_library, multiplies_in_fp8
from octavo.worker.kernels.kv_format import KVFormat
from octavo.worker.layers import (
    Attention,
    CrossAttention,
    EncoderAttention,
    FusedMoE,
    Indexer,
    LatentAttention,
    Layer,
    Linear,
)
from octavo.worker.layers.attention import CachingLayer
from octavo.worker.layers.recurrent import RecurrentLayer
from octavo.worker.loader.checkpoint import Checkpoint
from octavo.worker.loader.layouts import Layout
from octavo.worker.loader.loader import Loader
from octavo.worker.loader.sharding import Shard
from octavo.worker.models.base import CausalLM, EncoderDecoder
from octavo.worker.models.config import ModelConfig
from octavo.worker.quantization.formats import read_quantization_config, wants_int8_dots
from octavo.worker.startup.model_config import read_with_overrides

_META = torch.device("meta")


class _MetaWeights(Checkpoint):
    def view(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return torch.empty(shape, device=_META)


def measure(question: Measure) -> Iterator[Rates | Costs]:
    settings = question.settings
    files = ModelFiles(settings.model, settings.revision)
    stored, config = read_with_overrides(files.read_json("config.json"), settings.hf_overrides)
    device = choose_device(settings, 0)
    dtype = choose_dtype(settings, stored, device, config.overflows_float16)
    int8_dots = wants_int8_dots(settings, read_quantization_config(stored))
    library = choose_library(device, settings.cpu_kernels, int8_dots)
    if device.type == "cuda":
        cards, in_fp8 = len(set(settings.cards)), settings.quantize == "fp8" and multiplies_in_fp8(device, dtype)
        yield Rates(device_name(device), *(cards * rate for rate in rates.card_rates(device, dtype, in_fp8)))
    else:
        rounding = (settings.quantize or "int8") if int8_dots else None
        yield Rates(device_name(device), *rates.cpu_rates(library, dtype, rounding))
    if not config.is_native:
        raise OctavoError("the costs of a model on the `transformers` back end are not known")
    computed = torch.float32 if library else dtype
    table_dtype = computed if device.type == "cuda" else _narrowest(settings, stored, dtype, computed)
    shares_table = device.type == "cuda" or library is not None
    kv_format = choose_kv_format(settings, library, dtype, "quantization_config" in stored)
    table_item_bytes: float = table_dtype.itemsize
    if files.gguf and not settings.random_weights:
        table = files.gguf.tensors["token_embd.weight"]
        table_item_bytes = min(table_item_bytes, table.size_bytes / math.prod(table.shape))  # it stays packed
    yield count_costs(config, question.weight_bytes, kv_format, table_item_bytes, shares_table)


def _narrowest(settings: Settings, stored: dict[str, Any], dtype: torch.dtype, computed: torch.dtype) -> torch.dtype:
    """The dtype of the embedding table on a CPU, which keeps it as narrow as it was stored."""
    named = getattr(torch, stored.get("dtype") or stored.get("torch_dtype") or "float32")
    return min(dtype if settings.random_weights else named, computed, key=lambda one: one.itemsize)


def count_costs(
    config: ModelConfig, weight_bytes: int, kv_format: KVFormat, table_item_bytes: float, shares: bool
) -> Costs:
    """Counts a model's costs. With `shares`, a tied head and its embeddings are one tensor in `weight_bytes`."""
    loader = Loader(_MetaWeights("meta weights", []), Shard(), Layout(_META, torch.float32), None)
    model = config.load(loader)
    assert isinstance(model, CausalLM)
    linears, head, mixtures = _weights(model), _weights(model.lm_head), model.find(FusedMoE)
    stacked = [part for one in mixtures for part in (one.experts.up, one.experts.down)]
    experts = sum(part.numel() for part in stacked if isinstance(part, Tensor))
    share = mixtures[0].router.routing.top_k / mixtures[0].router.count if mixtures else 0.0
    encoder_only = 0
    if isinstance(model, EncoderDecoder):  # its pass also projects each layer's keys and values for cross-attention
        encoder_only = sum(map(_weights, [*model.encoder_layers, *(one.kv_proj for one in model.find(CrossAttention))]))
    dense = linears - encoder_only
    [head_target] = (one for one in loader.lora_targets.values() if one.number == model.lm_head.lora_targets.first)
    is_tied = head_target.stored.name == model.embed_tokens.stored.name
    table = model.embed_tokens.stored
    unread_bytes = 0 if shares and is_tied else table.inputs * table.outputs * table_item_bytes
    each_bytes = (weight_bytes - unread_bytes) / (linears + experts)
    decode = dense + round(experts * share)
    encoder_pair_flops = sum(one.pair_flops for one in _attention(model.find(EncoderAttention), kv_format))
    sizes = (round(each_bytes * dense), round(each_bytes * experts), share, encoder_only or decode - head, decode)
    state_bytes = sum(math.prod(one.state_shape) for one in model.find(RecurrentLayer)) * torch.float32.itemsize
    return Costs(*sizes, _decoder_attention(model, kv_format), encoder_pair_flops, state_bytes)


def _weights(layer: Layer) -> int:
    """The number of weights in all the linear layers inside this layer."""
    by_head = [half for one in layer.find(LatentAttention) for half in (one.up.keys, one.up.values)]
    absorbed = sum(half.numel() for half in by_head if isinstance(half, Tensor))
    return sum(one.inputs * one.outputs for one in layer.find(Linear)) + absorbed


def _decoder_attention(model: CausalLM, kv_format: KVFormat) -> list[AttentionCosts]:
    """An indexer scores every group of keys, and its budget then limits attention as a window would."""
    costs, indexers = _attention(model.find(Attention), kv_format), model.find(Indexer)
    if not indexers:
        return costs
    values = sum(one.params.head_dim // one.budget.group for one in indexers)
    key_bytes = kv_format.for_layer(indexers[0].token_shape).dtype.itemsize
    sparse = [AttentionCosts(one.kv_bytes, one.pair_flops, indexers[0].budget.tokens) for one in costs]
    return [*sparse, AttentionCosts(values * key_bytes, 2 * indexers[0].params.heads * values)]


def _attention(layers: Sequence[CachingLayer], kv_format: KVFormat) -> list[AttentionCosts]:
    by_window: dict[int, AttentionCosts] = {}
    for layer in layers:
        params = layer.params
        costs = by_window.setdefault(params.window, AttentionCosts(0, 0, params.window))
        costs.kv_bytes += kv_format.token_bytes(layer.token_shape)
        costs.pair_flops += 4 * params.heads * params.head_dim
    return list(by_window.values())

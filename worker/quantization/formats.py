"""Reads `quantization_config`. A layer's own tensors say whether it is quantised, and in which format."""

import fnmatch
import functools
import logging
import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import msgspec

from octavo.protocol.config.nested import with_text_defaults
from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import StartupError, blame_field
from octavo.protocol.storage.model_files import ModelFiles
from octavo.worker.kernels.interface import FP4_GROUPS, PackedFormat
from octavo.worker.quantization.ggml import BLOCK_TYPES

log = logging.getLogger(__name__)

# Q4_0 and Q8_0 are packed as int4 and int8, but differ from other checkpoints' in having no table of zero points.
StoredFormat = PackedFormat | Literal["q4_0", "q8_0"]

_SUPPORTED = (
    "AWQ (GEMM), GPTQ (4 and 8 bits), compressed-tensors (4- and 8-bit integers, FP8, MXFP4, NVFP4), "
    "ModelOpt (FP8, MXFP4, NVFP4), fp8 and mxfp4"
)
# compressed-tensors multiplies these rotations into the weights before it saves them, so none is left to apply.
_FUSED_LOCATIONS = ("weight_input", "weight_output")
_COMPRESSED_FORMATS = {
    *("pack-quantized", "float-quantized", "int-quantized", "naive-quantized", "mixed-precision"),
    *("mxfp4-pack-quantized", "nvfp4-pack-quantized", "mxfp8-quantized"),
}
# By ModelOpt's `quant_algo`. Those of one format differ in their scales' shapes, or in how they round activations.
_MODELOPT_FORMATS: dict[str, PackedFormat] = {
    **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8"), "fp8"),
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8"), "nvfp4"),
    **dict.fromkeys(("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"), "mxfp4"),
}
_NESTING = re.compile(r"^((model|language_model|backbone)\.)+")
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
_EXPERT_LAYER = re.compile(r"(?P<block>[\w.]*experts)\.(?P<index>\d+)(?P<layer>\.\w+|)")


@dataclass(frozen=True)
class QuantizationConfig:
    method: Literal["awq", "gptq", "compressed-tensors", "fp8", "modelopt", "mxfp4", "gguf"]
    # The format to give random weights, unless `layer_formats` has one for the module or `ignored` matches its name.
    usual_format: StoredFormat | None
    # The sizes that blocks of outputs and groups of inputs may have. They are needed where the last one is short.
    block_sizes: tuple[int, ...] = ()
    # GPTQ's first version stores each zero point less one.
    lowers_zeros: bool = False
    layer_formats: dict[str, PackedFormat] = field(default_factory=dict)
    ignored: tuple[str, ...] = ()


class _Exclusions(msgspec.Struct):
    """Each quantiser has its own key for the modules that it left alone."""

    modules_to_not_convert: list[str] | None = None
    ignore: list[str] | None = None
    exclude_modules: list[str] | None = None


class _AwqOrGptqConfig(msgspec.Struct):
    bits: int | None = None
    w_bit: int = 4
    group_size: int | None = None
    q_group_size: int = 128
    version: str | None = None
    format: str | None = None
    checkpoint_format: str | None = None
    desc_act: bool | None = False
    static_groups: bool | None = False
    # GPTQModel's exceptions for some modules.
    dynamic: dict[str, Any] | None = None
    rotation: str | None = None
    # GPTQModel's low-rank correction, which it keeps in other files and applies as it loads.
    adapter: dict[str, Any] | None = None
    pack_dtype: str = "int32"
    is_marlin_format: bool = False


class _Weights(msgspec.Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: list[int] | None = None


class _Scheme(msgspec.Struct):
    weights: _Weights | None = None
    input_activations: dict[str, Any] | None = None
    format: str | None = None


class _TransformPlace(msgspec.Struct):
    location: str


class _Transform(msgspec.Struct):
    apply: list[_TransformPlace] = []
    requires_grad: bool = False


class _TransformConfig(msgspec.Struct):
    config_groups: dict[str, _Transform] = {}


class _CompressedTensorsConfig(msgspec.Struct):
    config_groups: dict[str, _Scheme]
    format: str
    kv_cache_scheme: dict[str, Any] | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: _TransformConfig | None = None


class _Fp8Config(msgspec.Struct):
    weight_block_size: list[int] | None = None
    fmt: str = "e4m3"
    expert_dtype: str = "fp8"
    # GPTQModel sets it, for scales that divide.
    weight_scale_semantics: str | None = None


class _ModelOptLayer(msgspec.Struct):
    quant_algo: str | None = None
    group_size: int | None = None


class _ModelOptConfig(_ModelOptLayer):
    quantized_layers: dict[str, _ModelOptLayer] | None = None


def with_modelopt_file(config: dict[str, Any], files: ModelFiles, overrides: dict[str, Any]) -> dict[str, Any]:
    """config.json, with the `quantization_config` that older releases of ModelOpt write only to a file of their own."""
    if "quantization_config" in overrides or with_text_defaults(config).get("quantization_config"):
        return config
    if not (stored := files.read_json("hf_quant_config.json", required=False)):
        return config
    if not isinstance(given := stored.get("quantization", stored), dict):
        raise StartupError("hf_quant_config.json: quantization must be an object")
    return config | {"quantization_config": given | {"quant_method": "modelopt"}}


def read_quantization_config(config: dict[str, Any]) -> QuantizationConfig | None:
    if not (given := config.get("quantization_config")):
        return None
    if not isinstance(given, dict):
        raise _refusal(str(given))
    experts = next(filter(None, map(with_text_defaults(config).get, _EXPERT_COUNTS)), 0)
    try:
        found, lists = _read(given, bool(experts)), msgspec.structs.astuple(msgspec.convert(given, _Exclusions))
    except msgspec.ValidationError as error:
        raise StartupError(f"config.json, quantization_config: {blame_field(error)}") from None
    found = replace(found, ignored=tuple(name for names in lists for name in names or ()))
    if isinstance(experts, int):
        _check_no_expert_is_left_out(found, experts)
    return found


def _check_no_expert_is_left_out(config: QuantizationConfig, count: int) -> None:
    """Refuses a config that names only some of a layer's experts, and so gives them another format than the rest."""
    named: dict[tuple[str, str], set[int]] = defaultdict(set)
    for found in filter(None, map(_EXPERT_LAYER.fullmatch, (*config.ignored, *config.layer_formats))):
        named[found["block"], found["layer"]].add(int(found["index"]))
    for (block, layer), indices in named.items():
        if (other := next((index for index in range(count) if index not in indices), None)) is not None:
            formats = {format_of(f"{block}.{index}{layer}", config) for index in (min(indices), other)}
            if len(formats) > 1:
                raise _refusal(f"{config.method} in only some of {block}")


def _read(given: dict[str, Any], has_experts: bool) -> QuantizationConfig:
    method: Any = given.get("quant_method") or ("modelopt" if "quant_algo" in given else None)
    if method in ("awq", "gptq"):
        return _awq_or_gptq(method, msgspec.convert(given, _AwqOrGptqConfig), has_experts)
    if method == "compressed-tensors":
        return _compressed(msgspec.convert(given, _CompressedTensorsConfig))
    if method == "fp8":
        return _fp8(msgspec.convert(given, _Fp8Config))
    if method == "modelopt":
        return _modelopt(msgspec.convert(given, _ModelOptConfig))
    if method == "mxfp4":
        return QuantizationConfig("mxfp4", "mxfp4")
    if method == "gguf" and "types" in given:  # as `protocol/storage/gguf/config.py` writes it
        types = (name.lower() for name in msgspec.convert(given["types"], list[str]) if name in BLOCK_TYPES)
        return QuantizationConfig("gguf", msgspec.convert(next(types, None), StoredFormat | None))
    raise _refusal(str(method or ("bitsandbytes" if "load_in_8bit" in given else "no quant_method")))


def _refusal(what: str) -> StartupError:
    return StartupError(f"the checkpoint is quantised with {what}, which is not supported. These are: {_SUPPORTED}")


def _awq_or_gptq(method: Literal["awq", "gptq"], given: _AwqOrGptqConfig, has_experts: bool) -> QuantizationConfig:
    bits, layouts = given.bits or given.w_bit, ("gemm",) if method == "awq" else ("gptq", "gptq_v2")
    named = (given.version if method == "awq" else None) or given.checkpoint_format or given.format or layouts[0]
    if (layout := "marlin" if given.is_marlin_format else named.lower()) not in layouts:
        raise _refusal(f"{method} in the {layout} layout")
    if bits not in ((4,) if method == "awq" else (4, 8)):
        raise _refusal(f"{bits}-bit {method}")
    if given.pack_dtype != "int32":
        raise _refusal(f"{method} with pack_dtype {given.pack_dtype}")
    if given.rotation:
        raise _refusal(f"{method} with a {given.rotation} rotation")
    if given.adapter:
        raise _refusal(f"{method} with an adapter in its quantization_config")
    sizes = (given.group_size or given.q_group_size,)
    if has_experts and given.desc_act and sizes[0] > 0 and not (given.static_groups or given.dynamic):
        raise _refusal(f"{method} with act-order in experts")
    return QuantizationConfig(method, "int4" if bits == 4 else "int8", sizes, lowers_zeros=layout == "gptq")


def _compressed(given: _CompressedTensorsConfig) -> QuantizationConfig:
    schemes = list(given.config_groups.values())
    for name in (given.format, *(scheme.format or given.format for scheme in schemes)):
        if name not in _COMPRESSED_FORMATS:
            raise _refusal(f"compressed-tensors in the {name} format")
    for transform in given.transform_config.config_groups.values() if given.transform_config else ():
        if transform.requires_grad or not all(one.location in _FUSED_LOCATIONS for one in transform.apply):
            raise _refusal("compressed-tensors with a transform_config that is not fused into its weights")
    if (given.sparsity_config or {}).get("format", "dense") != "dense":
        raise _refusal("compressed-tensors with a sparsity_config")
    weights = [scheme.weights for scheme in schemes if scheme.weights]
    formats = list(map(_compressed_format, weights))
    if given.kv_cache_scheme or any(scheme.input_activations for scheme in schemes):
        _say_weights_only()
    sizes = tuple(size for one in weights for size in one.block_structure or [one.group_size or 0])
    return QuantizationConfig("compressed-tensors", formats[0] if formats else None, sizes)


def _compressed_format(weights: _Weights) -> PackedFormat:
    match weights.type, weights.num_bits, weights.strategy == "tensor_group", weights.group_size, weights.symmetric:
        case "int", 4, False, _, _:
            return "int4"
        case "int", 8, False, _, _:
            return "int8"
        case "float", 8, False, _, _:
            return "fp8"
        case "float", 4, False, 32, True:
            return "mxfp4"
        case "float", 4, True, 16, True:
            return "nvfp4"
    kind = f"{weights.type}{weights.num_bits}" + " with zero points" * (not weights.symmetric)
    raise _refusal(
        f"compressed-tensors of type {kind}, strategy {weights.strategy} and group size {weights.group_size}"
    )


def _fp8(given: _Fp8Config) -> QuantizationConfig:
    if given.fmt not in ("e4m3", "float8_e4m3fn"):
        raise _refusal(f"fp8 of type {given.fmt}")
    if given.expert_dtype != "fp8":
        raise _refusal(f"fp8 with experts in {given.expert_dtype}")
    if given.weight_scale_semantics:
        raise _refusal(f"fp8 with {given.weight_scale_semantics} weight_scale_semantics")
    _say_weights_only()
    return QuantizationConfig("fp8", "fp8", tuple(given.weight_block_size or ()))


def _modelopt(given: _ModelOptConfig) -> QuantizationConfig:
    def format_named(layer: _ModelOptLayer) -> PackedFormat:
        if not (found := _MODELOPT_FORMATS.get(str(layer.quant_algo))):
            raise _refusal(f"ModelOpt's {layer.quant_algo}")
        if found in FP4_GROUPS and layer.group_size not in (None, *FP4_GROUPS.values()):
            raise _refusal(f"ModelOpt's {layer.quant_algo} in groups of {layer.group_size}")
        return found

    layers = given.quantized_layers or {}
    # No algorithm at all means that only the KV cache was calibrated.
    usual = None if given.quant_algo in (None, "MIXED_PRECISION") else format_named(given)
    formats = {module_key(name): format_named(layer) for name, layer in layers.items()}
    stacks: dict[tuple[str, bool], PackedFormat] = {}
    for name, own in formats.items():  # a layer's experts are stacked into one up matrix and one down matrix
        found = _EXPERT_LAYER.fullmatch(name)
        if found and stacks.setdefault((found["block"], found["layer"] in (".down_proj", ".w2")), own) != own:
            raise _refusal(f"ModelOpt in several formats within {found['block']}")
    _say_weights_only()
    sizes = {one.group_size for one in (given, *layers.values()) if one.quant_algo == "FP8_PB_WO"}
    return QuantizationConfig("modelopt", usual, tuple(size or 128 for size in sizes), layer_formats=formats)


def format_of(name: str, config: QuantizationConfig) -> StoredFormat | None:
    """The format in which the checkpoint would have that layer, or None for floats."""
    parts = module_key(name).split(".")
    modules = [".".join(parts[:end]) for end in range(len(parts), 0, -1)]
    wildcards, expressions = _compile(config.ignored)
    if any(map(wildcards.match, modules)) or any(one.match(name) for one in expressions):
        return None
    return next((config.layer_formats[one] for one in modules if one in config.layer_formats), config.usual_format)


@functools.cache
def _compile(ignored: tuple[str, ...]) -> tuple[re.Pattern[str], list[re.Pattern[str]]]:
    """Names may have wildcards, and compressed-tensors marks a regular expression with `re:`."""
    wildcards = (fnmatch.translate(module_key(one)) for one in ("", *ignored) if not one.startswith("re:"))
    try:
        return re.compile("|".join(wildcards)), [re.compile(one[3:]) for one in ignored if one.startswith("re:")]
    except re.error as error:
        raise StartupError(f"config.json, quantization_config: an ignored module is no pattern: {error}") from None


def module_key(name: str) -> str:
    """A module's name without the prefixes that depend on how the model was nested."""
    return _NESTING.sub("", name)


def _say_weights_only() -> None:
    log.info("only the weights stay quantised, so the checkpoint's scales for activations and KV are not needed")


def wants_int8_dots(settings: Settings, stored: QuantizationConfig | None) -> bool:
    """Whether the model's linear layers have integer weights, and may round their inputs."""
    return settings.dtype != "float32" and (
        stored.usual_format != "fp8" if stored else settings.quantize in ("int8", "int4")
    )

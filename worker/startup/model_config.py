"""Reads config.json, and finds the family that serves it. What cannot run is refused before any download."""

import copy
from typing import Any, NamedTuple, Self

import torch

from octavo.protocol.config.nested import SHARED_KEYS, flat_overrides, is_nested, with_text_defaults
from octavo.protocol.config.settings import ModelImpl, Settings
from octavo.protocol.errors import StartupError
from octavo.protocol.storage.model_files import ModelFiles
from octavo.worker.layers.rope import ROPE_KEYS, ROPE_TABLES
from octavo.worker.loader.checkpoint import Checkpoint, RandomWeights, weight_files
from octavo.worker.loader.gguf.checkpoint import GGUFCheckpoint, check_tensors
from octavo.worker.loader.layouts import Layout
from octavo.worker.loader.loader import Loader
from octavo.worker.loader.sharding import Shard
from octavo.worker.models.base import Model
from octavo.worker.models.config import FAMILIES, ModelConfig
from octavo.worker.quantization.formats import QuantizationConfig, read_quantization_config, with_modelopt_file
from octavo.worker.startup.wrappers import REFUSED_WRAPPERS, ignored_by_head, text_config

_NAMES_OF_THE_MODEL = ("model_type", "architectures")
READ_FOR_EVERY_FAMILY = {*_NAMES_OF_THE_MODEL, "quantization_config", "dtype", "torch_dtype", "eos_token_id"}
# Checkpoints that give a family's architecture a `model_type` of their own.
_OTHER_NAMES = {"kimi_k2": "deepseek_v3", "qwen4_exp_text": "qwen4_moe_text"}
_READ_FOR_ENCODERS = {"decoder_start_token_id", "forced_bos_token_id", "forced_eos_token_id"}


class ModelSource(NamedTuple):
    """A model whose configuration has been read, and whose weights have not."""

    files: ModelFiles
    # config.json, with the overrides.
    stored: dict[str, Any]
    config: ModelConfig
    quant_config: QuantizationConfig | None

    @classmethod
    def read(
        cls, model: str, revision: str | None = None, overrides: dict[str, Any] | None = None, impl: ModelImpl = "auto"
    ) -> Self:
        files = ModelFiles(model, revision)
        original = with_modelopt_file(files.read_json("config.json"), files, overrides or {})
        if files.gguf:
            check_tensors(files.gguf, original, impl)
        stored, config = read_with_overrides(original, overrides or {}, impl)
        return cls(files, stored, config, read_quantization_config(stored))

    def open_weights(self, settings: Settings, device: torch.device, dtype: torch.dtype) -> Checkpoint:
        """Opens the checkpoint, and downloads it first if it must."""
        if settings.random_weights:
            return RandomWeights(device, dtype)
        if self.files.gguf:
            return GGUFCheckpoint(self.files.gguf)
        return self.config.open_checkpoint(self.files.model, weight_files(self.files))

    def loader(self, settings: Settings, shard: Shard, layout: Layout, dtype: torch.dtype) -> Loader:
        weights = self.open_weights(settings, layout.device, dtype)
        return Loader(weights, shard, layout, self.quant_config, settings.quantize, self.config.depth_and_width)

    def load(self, loader: Loader) -> Model:
        model = self.config.load(loader)
        if is_nested(self.stored):
            loader.source.skip_towers()
        loader.source.finish(is_quantised=loader.quant_config is not None)
        return model


def read_with_overrides(
    stored: dict[str, Any], overrides: dict[str, Any], impl: ModelImpl = "auto"
) -> tuple[dict[str, Any], ModelConfig]:
    """Applies `--hf-overrides`, and refuses any that the family would ignore.

    In the config.json that it returns, the dtype and the quantization_config are at the top level.
    """
    if is_nested(stored) and str(stored.get("model_type")) not in FAMILIES:
        flat = flat_overrides(overrides)
        outer = {key: overrides[key] for key in _NAMES_OF_THE_MODEL if key in overrides}
        inner = {key: value for key, value in flat.items() if key not in outer} | overrides.get("text_config", {})
        outer |= {key: flat[key] for key in (*SHARED_KEYS, "tie_word_embeddings") if key in flat}
        stored, overrides = stored | outer | {"text_config": _overridden(stored["text_config"], inner)}, flat
        stored |= {key: value for key, value in with_text_defaults(stored).items() if key in SHARED_KEYS}
    else:
        stored = _overridden(stored, overrides)
    config = read_model_config(stored, impl)
    if overrides:
        read = config.keys_read | READ_FOR_EVERY_FAMILY | (_READ_FOR_ENCODERS if config.encoder_activations else set())
        if unread := sorted(overrides.keys() - read):
            raise StartupError(f"--hf-overrides: {unread[0]!r} would have no effect on a {stored['model_type']} model")
    return stored, config


def _overridden(stored: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """RoPE's settings can be written in several ways, and an override must win whichever the checkpoint uses."""
    stored = copy.deepcopy(stored)
    for name in ROPE_TABLES if ROPE_KEYS & overrides.keys() else ():
        if not isinstance(table := stored.get(name), dict):
            continue
        if isinstance(full := table.get("full_attention"), dict):  # loose keys are those of the layers with no window
            table["full_attention"] = {key: full[key] for key in full.keys() - overrides.keys()}
            continue
        stored |= {key: table.pop(key) for key in ("rope_theta", "partial_rotary_factor") if table.get(key)}
        if ROPE_TABLES & overrides.keys():
            del stored[name]
    return stored | overrides


def read_model_config(stored: dict[str, Any], impl: ModelImpl = "auto") -> ModelConfig:
    """Builds the config of the family that `model_type` or `text_config` names, or of the `transformers` back end."""
    model_type = stored.get("model_type")
    if cause := REFUSED_WRAPPERS.get(str(model_type)):
        raise _refusal(model_type, cause)
    text = text_config(stored)
    decoder_type = str((text or stored).get("model_type"))
    family = FAMILIES.get(_OTHER_NAMES.get(decoder_type, decoder_type)) if impl == "auto" else None
    suffixes = (family.architecture_suffix,) if family and not text else ("ForCausalLM", "ForConditionalGeneration")
    architectures = stored.get("architectures")
    for architecture in map(str, architectures if isinstance(architectures, list) else [architectures]):
        if "For" in architecture and not architecture.endswith(suffixes):
            raise _refusal(model_type, f"the checkpoint is a {architecture}, which does not generate text")
    if any(one.get("is_causal") is False for one in (stored, text or {})):
        raise _refusal(model_type, "is_causal is false, so it attends in both directions and does not generate text")
    if family:
        config = family.read(text or stored)
        if text and (key := ignored_by_head(str(model_type), text["model_type"], config)):
            raise _refusal(model_type, f"it has a head of its own, which may not apply its decoder's {key}")
        return config
    from octavo.worker.transformers_backend.config import TransformersConfig  # importing `transformers` takes seconds
    from octavo.worker.transformers_backend.graph import UnsupportedModelError

    try:
        return TransformersConfig.read(stored)
    except UnsupportedModelError as error:
        if impl == "transformers":
            raise StartupError(f"--model-impl transformers cannot serve this {model_type!r} model: {error}") from None
        raise _refusal(model_type, str(error)) from None


def _refusal(model_type: object, cause: str) -> StartupError:
    return StartupError(
        f"this {model_type!r} model is not supported: {cause}. These are: {', '.join(sorted(FAMILIES))}; and other "
        "decoders whose `transformers` class mixes tokens only through its attention interface"
    )


def read_draft_model(settings: Settings, main: ModelConfig, max_length: int, dtype: torch.dtype) -> ModelSource | None:
    """The model of `--speculate MODEL`, if there is one. The first rank loads it whole."""
    if not settings.draft_model:
        return None
    try:
        source = ModelSource.read(settings.speculate)
    except StartupError as error:
        raise StartupError(f"--speculate takes auto, off, ngram or a model: {error}") from None
    draft = source.config
    context = draft.context if draft.context_limit_reason else None
    for fault, reason in (
        (main.encoder_activations or draft.encoder_activations, "encoder-decoders take only --speculate ngram"),
        (draft.vocab_size < main.vocab_size, f"it has {draft.vocab_size} tokens, and the model {main.vocab_size}"),
        (context and context < max_length, f"its context is {context} tokens. Lower --max-length to that"),
        (draft.overflows_float16 and dtype == torch.float16, "it overflows float16. Use --dtype bfloat16"),
    ):
        if fault:
            raise StartupError(f"{settings.speculate} cannot be the draft model: {reason}")
    return source

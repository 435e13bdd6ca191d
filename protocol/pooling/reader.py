"""Decides whether a model generates or pools, and reads how it pools."""

from typing import Any

import msgspec

from octavo.protocol.config.settings import PoolingMode, Settings
from octavo.protocol.errors import StartupError
from octavo.protocol.messages.pooling import ScoreActivation
from octavo.protocol.pooling.config import PoolingConfig
from octavo.protocol.pooling.sentence_transformers import checked, read_folder
from octavo.protocol.storage.model_files import ModelFiles

ENCODER_TYPES = ("bert", "distilbert", "modernbert", "mpnet", "roberta", "xlm-roberta")
_ACTIVATIONS: dict[str, ScoreActivation] = {"Identity": "identity", "Sigmoid": "sigmoid", "Tanh": "tanh"}
# An encoder with one of these heads was only pre-trained with it.
_PRETRAINING_HEADS = ("ForMaskedLM", "ForPreTraining")
_GENERATION_SETTINGS = ("tool_call_parser", "reasoning_parser", "override_generation_config")


class _Stored(msgspec.Struct):
    """What is read of config.json."""

    architectures: list[str] | None = None
    id2label: dict[str, str] | None = None
    num_labels: int | None = None
    problem_type: str | None = None
    classifier_pooling: PoolingMode = "cls"
    sentence_transformers: dict[str, Any] = {}
    sbert_ce_default_activation_function: str | None = None
    # vLLM's way to score with a causal LM: the false token, and then the true one.
    classifier_from_token: tuple[str, str] | None = None
    is_original_qwen3_reranker: bool = False


POOLING_KEYS = frozenset(_Stored.__struct_fields__)


def read_pooling(settings: Settings, files: ModelFiles) -> PoolingConfig | None:
    """Returns None for a model that is to generate."""
    given, top = files.read_json("config.json") | settings.hf_overrides, files.top_folder()
    is_encoder = given.get("model_type") in ENCODER_TYPES and not given.get("is_decoder")
    classifies = "ForSequenceClassification" in str(given.get("architectures"))
    has_modules = settings.task != "generate" and bool(top.fetch("modules.json"))
    if settings.task == "generate" or (settings.task == "auto" and not (is_encoder or classifies or has_modules)):
        if is_encoder:
            raise StartupError(f"--task generate: a {given['model_type']} model is an encoder, and generates no text")
        if settings.pooling:
            raise StartupError("--pooling would have no effect on a model that generates. Add --task embed")
        return None
    stored = checked(given, _Stored, "config.json")
    config, activation = read_folder(top) if has_modules else (_without_modules(settings, stored, is_encoder), None)
    if config.head:
        config.labels = _labels(stored) if config.head == "classifier" else ("LABEL_0",)
        pools_mean = given.get("model_type") == "modernbert" and stored.classifier_pooling == "mean"
        config.modes = ("mean" if pools_mean else "cls" if is_encoder else "lasttoken",)
    if config.labels:
        _set_activation(config, stored, activation)
    length = files.read_json("tokenizer_config.json", required=False).get("model_max_length")
    config.max_length = config.max_length or (length if isinstance(length, int) and length > 0 else None)
    _apply_settings(config, settings)
    return config


def model_digest(settings: Settings, files: ModelFiles, pooling: PoolingConfig | None) -> str:
    """What the tokenizer and every replica must agree on, besides the weights."""
    return files.config_digest(settings.hf_overrides | ({"pooling": repr(pooling)} if pooling else {}))


def _without_modules(settings: Settings, stored: _Stored, is_encoder: bool) -> PoolingConfig:
    """For a plain checkpoint, the modules that `sentence-transformers` would give it."""
    task, name = settings.task, next(iter(stored.architectures or ()), "")
    if task != "embed" and (tokens := stored.classifier_from_token) and not is_encoder:
        return PoolingConfig("tokens", score_tokens=tokens[::-1], template="if_able")
    if task != "embed" and name.endswith("ForSequenceClassification"):
        return PoolingConfig("classifier", template="if_able")
    if task == "score" and not is_encoder:
        return PoolingConfig("tokens", score_tokens=("yes", "no"), template="pairs")
    if task in ("classify", "score"):
        raise StartupError(f"--task {task} needs a checkpoint with a head for sequence classification")
    if task != "embed" and is_encoder and "For" in name and not name.endswith(_PRETRAINING_HEADS):
        raise StartupError(f"the head of a {name} is not supported. --task embed serves the encoder without it")
    return PoolingConfig(modes=("mean" if is_encoder else "lasttoken",))


def _labels(stored: _Stored) -> tuple[str, ...]:
    names = stored.id2label or {}
    return tuple(names.get(str(index), f"LABEL_{index}") for index in range(stored.num_labels or len(names) or 2))


def _set_activation(config: PoolingConfig, stored: _Stored, named: str | None) -> None:
    exclusive = len(config.labels) > 1 and stored.problem_type != "multi_label_classification"
    config.activation = config.probabilities = "softmax" if exclusive else "sigmoid"
    named = named or stored.sentence_transformers.get("activation_fn") or stored.sbert_ce_default_activation_function
    if not named:
        return
    if not str(named).startswith("torch.") or (name := named.rpartition(".")[2]) not in _ACTIVATIONS:
        raise StartupError(f"the activation {named} is not supported for scores. These are: {', '.join(_ACTIVATIONS)}")
    config.activation = _ACTIVATIONS[name]
    if config.activation == "sigmoid":
        config.probabilities = "sigmoid"


def _apply_settings(config: PoolingConfig, settings: Settings) -> None:
    if settings.task in ("embed", "classify", "score") and (settings.task == "embed") == bool(config.labels):
        raise StartupError(f"--task is {settings.task}, but the model's modules.json is for another task")
    if settings.task == "score" and len(config.labels) > 1:
        raise StartupError(f"--task score needs a model with one label, and this one has {len(config.labels)}")
    if settings.pooling:
        if config.head or (config.modules and len(config.modes) > 1):
            raise StartupError("--pooling cannot change what the model's head was trained on")
        config.modes = (settings.pooling,)
    unused = [name for name in _GENERATION_SETTINGS if getattr(settings, name)]
    unused += ["speculate"] * (settings.speculate not in ("auto", "off"))
    unused += ["chat_template"] * bool(settings.chat_template and config.template == "none")
    if unused:
        raise StartupError(f"--{unused[0].replace('_', '-')} would have no effect, since this model does not generate")
    if settings.chat_template and config.template == "if_able":
        config.template = "pairs"

"""Reads a `sentence-transformers` folder, as any release of that library saved it. What is not supported is refused."""

from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from octavo.protocol.config.settings import PoolingMode
from octavo.protocol.conversion import convert
from octavo.protocol.errors import StartupError, blame_field
from octavo.protocol.pooling.config import Dense, LayerNorm, Normalize, PoolingConfig
from octavo.protocol.storage.model_files import ModelFiles

T = TypeVar("T")
_Size = Annotated[int, msgspec.Meta(ge=1)]

_MODULES = ("Transformer", "Pooling", "Dense", "LayerNorm", "Normalize", "Dropout", "LogitScore")
# Early releases named the file after the model's family.
_TRANSFORMER_FILES = [f"sentence_{name}_config.json" for name in ("bert", "roberta", "distilbert", "xlm-roberta")]
# Older releases have a flag for each mode, and concatenate them in this order.
_MODE_FLAGS: dict[str, PoolingMode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ARGUMENTS = ("model_args", "model_kwargs", "config_args", "config_kwargs", "tokenizer_args", "processor_kwargs")
# Arguments for `transformers` that change no answer, or that are applied.
_KNOWN_ARGUMENTS = {"trust_remote_code", "attn_implementation", "padding_side", "model_max_length"}


class _Entry(msgspec.Struct):
    type: str
    path: str = ""


class _Model(msgspec.Struct):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: _Size | None = None
    activation_fn: str | None = None


class _Modality(msgspec.Struct):
    method: Literal["forward"]
    method_output_name: Literal["last_hidden_state", "logits"]
    format: Literal["auto", "flat", "structured"] = "auto"


class _Processing(msgspec.Struct, forbid_unknown_fields=True):
    chat_template: dict[str, Any] = {}


class _Transformer(msgspec.Struct):
    transformer_task: Literal["feature-extraction", "sequence-classification", "text-generation"] = "feature-extraction"
    max_seq_length: _Size | None = None
    do_lower_case: bool = False
    modality_config: dict[str, _Modality] = {}
    processing_kwargs: _Processing | None = None
    query_expansion: None = None


class _Pooling(msgspec.Struct):
    pooling_mode: PoolingMode | Annotated[list[PoolingMode], msgspec.Meta(min_length=1)] | None = None
    include_prompt: bool = True


class _LogitScore(msgspec.Struct):
    true_token_id: int
    false_token_id: int | None = None


def checked(stored: object, kind: type[T], file: str) -> T:
    try:
        return convert(stored, kind)
    except msgspec.ValidationError as error:
        raise StartupError(f"{file}: {blame_field(error)}") from None


def read_folder(files: ModelFiles) -> tuple[PoolingConfig, str | None]:
    """Also returns the class of a cross-encoder's activation, if the folder names one."""
    entries = checked(files.read_json_value("modules.json"), list[_Entry], "modules.json")
    names = [_module_name(entry) for entry in entries]
    if names[:1] != ["Transformer"]:
        raise StartupError("modules.json: the first module must be a Transformer")
    file = "config_sentence_transformers.json"
    model, config = checked(files.read_json(file, required=False), _Model, file), PoolingConfig()
    _read_transformer(files, entries[0].path, config)
    following = [(name, entry.path) for name, entry in zip(names[1:], entries[1:], strict=True) if name != "Dropout"]
    if needed := {None: "Pooling", "classifier": None, "tokens": "LogitScore"}[config.head]:
        if not following or following[0][0] != needed:
            raise StartupError(f"modules.json: this Transformer must be followed by a {needed} module")
        (_read_logit_score if config.head else _read_pooling)(files, following.pop(0)[1], config)
    for name, path in following:
        _add_module(files, name, path, config)
    # Every embedding model has these two prompts, which are empty unless its folder says otherwise.
    usual = {} if config.labels or config.head else {"query": "", "document": ""}
    config.prompts = usual | {name: text or "" for name, text in model.prompts.items()}
    config.default_prompt_name, config.dimensions = model.default_prompt_name, model.truncate_dim
    if config.default_prompt_name not in (None, *config.prompts):
        raise StartupError(f"{file}: default_prompt_name is {config.default_prompt_name!r}, which is not in prompts")
    return config, model.activation_fn


def _module_name(entry: _Entry) -> str:
    name, path = entry.type.rpartition(".")[2], PurePosixPath(entry.path)
    if not entry.type.startswith("sentence_transformers.") or name not in _MODULES:
        raise StartupError(f"modules.json: the module {entry.type} is not supported. These are: {', '.join(_MODULES)}")
    if path.is_absolute() or ".." in path.parts:
        raise StartupError(f"modules.json: the path {entry.path!r} is outside the model's folder")
    return name


def in_module(path: str, file: str) -> str:
    return str(PurePosixPath(path, file))


def _read_transformer(files: ModelFiles, path: str, config: PoolingConfig) -> None:
    names = [in_module(path, file) for file in _TRANSFORMER_FILES]
    file = next(filter(files.fetch, names), names[0])
    stored = files.read_json(file, required=False)
    module, arguments = checked(stored, _Transformer, file), dict[str, Any]()
    for key in _ARGUMENTS:
        arguments |= checked(stored.get(key) or {}, dict[str, Any], f"{file}, {key}")
    if unknown := sorted(arguments.keys() - _KNOWN_ARGUMENTS):
        raise StartupError(f"{file}: the argument {unknown[0]!r} for `transformers` is not supported")
    config.max_length = checked(arguments.get("model_max_length") or 0, int, file) or module.max_seq_length
    config.lower_case = module.do_lower_case
    if module.transformer_task != "feature-extraction":
        config.head = "tokens" if module.transformer_task == "text-generation" else "classifier"
    if message := module.modality_config.get("message"):
        config.template, config.structured_messages = "all", message.format == "structured"
        config.template_variables = module.processing_kwargs.chat_template if module.processing_kwargs else {}


def _read_pooling(files: ModelFiles, path: str, config: PoolingConfig) -> None:
    module = checked(stored := files.read_json(file := in_module(path, "config.json")), _Pooling, file)
    modes = module.pooling_mode or [mode for flag, mode in _MODE_FLAGS.items() if stored.get(flag)] or "mean"
    config.modes, config.include_prompt = (modes,) if isinstance(modes, str) else tuple(modes), module.include_prompt


def _read_logit_score(files: ModelFiles, path: str, config: PoolingConfig) -> None:
    module = checked(files.read_json(file := in_module(path, "config.json")), _LogitScore, file)
    config.score_tokens = tuple(one for one in (module.true_token_id, module.false_token_id) if one is not None)


def _add_module(files: ModelFiles, name: str, path: str, config: PoolingConfig) -> None:
    if config.head or config.labels or name not in ("Dense", "LayerNorm", "Normalize"):
        raise StartupError(f"modules.json: a {name} module is not supported at the place of {path!r}")
    stored = files.read_json(file := in_module(path, "config.json"), required=name == "Dense")
    output = stored.get("module_output_name") or "sentence_embedding"
    outputs = ("sentence_embedding", "scores") if name == "Dense" else ("sentence_embedding",)
    if stored.get("module_input_name", "sentence_embedding") != "sentence_embedding" or output not in outputs:
        raise StartupError(f"{file}: a {name} module is supported only for the sentence_embedding")
    if config.normalizes:  # it was not the last module after all
        config.modules.append(Normalize())
    config.normalizes = name == "Normalize"
    if name == "LayerNorm":
        config.modules.append(LayerNorm(path))
    elif name == "Dense":
        config.modules.append(dense := checked(stored | {"path": path}, Dense, file))
        config.labels = tuple(f"LABEL_{index}" for index in range(dense.out_features) if output == "scores")

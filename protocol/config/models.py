"""The settings of each model in a deployment: the deployment's own, overridden by the model's table."""

from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from octavo.protocol import limits
from octavo.protocol.config.settings import FIELDS, TOPICS, Settings, parse_settings
from octavo.protocol.errors import StartupError

# All models share these, so no model's table may hold one.
DEPLOYMENT_SETTINGS = (
    *("host", "port", "name", "memory_fraction", "log_format", "stall_timeout_s", "models", "gateways"),
    *("otlp_traces_endpoint", "otlp_service_name"),
    *(name for name in FIELDS if TOPICS[name] in (TOPICS["tls_cert"], TOPICS["join"])),
)
# Outside a table, these describe the first model alone.
_FIRST_MODEL_SETTINGS = (
    *("served_model_name", "model_alias", "revision", "tokenizer", "chat_template", "hf_overrides", "speculate"),
    *("tool_call_parser", "reasoning_parser", "override_generation_config", "task", "pooling", "mm_processor_kwargs"),
    "pipeline_partition",
    *(name for name in FIELDS if TOPICS[name] == TOPICS["lora"]),
)
# These were chosen for the models that the deployment began with, so one that is loaded later does not take them.
_START_UP_SETTINGS = ("quantize", "max_length", "max_prompt_tokens", "kv_cache_tokens", "lazy")


def with_models(values: dict[str, Any], models: Sequence[str]) -> dict[str, Any]:
    """Adds the MODEL arguments to the settings. Those after the first get an empty table, unless they have one."""
    if not models:
        return values
    if repeated := next((model for model in models if models.count(model) > 1), None):
        raise StartupError(f"{repeated} is given twice. To serve it twice, name each in a table of a --config file")
    if not models[1:] or not isinstance(tables := values.get("models", {}), dict):
        return values | {"model": models[0]}
    return values | {"model": models[0], "models": {model: {} for model in models[1:]} | tables}


def each_model(settings: Settings) -> list[Settings]:
    """The settings of each model that the deployment starts with, the default model first."""
    if not settings.models:
        return [settings]
    names = list(dict.fromkeys([settings.public_model_name, *settings.models]))
    models = [_combine(settings, name, _inherited(settings, name), {}) for name in names]
    check_names(models)
    return models


def added_model(settings: Settings, name: str, given: dict[str, Any]) -> Settings:
    """The settings of a model that is loaded later. One that the deployment began with takes its table again."""
    inherited = _inherited(settings, name)
    if name != settings.public_model_name and name not in settings.models:
        inherited = {key: value for key, value in inherited.items() if key not in _START_UP_SETTINGS}
    return _combine(settings, name, inherited, given)


def one_model(values: dict[str, Any], name: str | None) -> dict[str, Any]:
    """A file's settings for one of its models, by default the first, for a command that runs just one."""
    if not values.get("models") or (name and name not in values["models"]):
        return {key: value for key, value in values.items() if key != "models"} | ({"model": name} if name else {})
    models = each_model(parse_settings(values))
    chosen = next(model for model in models if name in (None, model.public_model_name))
    usual = msgspec.to_builtins(Settings(model=""))
    return {key: value for key, value in msgspec.to_builtins(chosen).items() if value != usual[key]}


def check_names(models: Iterable[Settings]) -> None:
    owners: dict[str, str] = {}
    for count, model in enumerate(models, 1):
        if count > limits.MODELS:
            raise StartupError(f"bad setting: models: a deployment may have at most {limits.MODELS}")
        for name in sorted(model.model_names):
            if name in owners:
                both = f"{owners[name]!r} and {model.public_model_name!r}"
                raise StartupError(f"bad setting: models: {name!r} would name both {both}")
            owners[name] = model.public_model_name


def _inherited(settings: Settings, name: str) -> dict[str, Any]:
    values: dict[str, Any] = msgspec.to_builtins(settings)
    if name == settings.public_model_name:
        return values
    shared = {key: value for key, value in values.items() if key not in _FIRST_MODEL_SETTINGS}
    return shared | {"model": name} | ({"speculate": "off"} if settings.speculate == "off" else {})


def _combine(settings: Settings, name: str, inherited: dict[str, Any], given: dict[str, Any]) -> Settings:
    table = settings.models.get(name, {}) | given
    label = f"bad setting: models: {name[:200]!r}"
    if not name.strip() or not name.isprintable():
        raise StartupError(f"{label}: a model's name must be printable, and not blank")
    if shared := next((key for key in table if key in DEPLOYMENT_SETTINGS), None):
        raise StartupError(f"{label}: {shared} is shared by all models, so none can have its own")
    if "served_model_name" in table:
        raise StartupError(f"{label}: served_model_name has no place in a table, whose heading is the model's name")
    # Where only some models are lazy, the deployment's idle_unload_s is meant for those.
    has_lazy = settings.lazy or any(one.get("lazy") for one in settings.models.values())
    if has_lazy and not (inherited | table).get("lazy"):
        inherited = inherited | {"idle_unload_s": None}
    try:
        return parse_settings(inherited | table | {"served_model_name": name, "models": {}, "api_key": None})
    except StartupError as error:
        raise StartupError(f"{label}: {str(error).removeprefix('bad setting: ')}") from None

"""Gives a command one flag, and one `OCTAVO_*` variable, for each field of `Settings`, and `--config` for them all."""

import functools
import inspect
import json
import os
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from octavo.protocol.config.aliases import likely_setting
from octavo.protocol.config.file import Config
from octavo.protocol.config.models import one_model
from octavo.protocol.config.settings import DESCRIPTIONS, FIELDS, TOPICS
from octavo.protocol.errors import StartupError

_OTHER_VARIABLES = {"OCTAVO_RUN_DIR", "OCTAVO_CONFIG", "OCTAVO_TUNING_DIR"}
# MODEL is an argument, and the others are tables in a file.
_NOT_FLAGS = ("model", "tgi", "mii", "models")
_METAVARS: dict[type, str] = {int: "N", float: "NUMBER"}
_CONFIG = typer.Option(
    help="A TOML file of settings. Flags override it.",
    envvar="OCTAVO_CONFIG",
    metavar="FILE",
    rich_help_panel=TOPICS["model"],
)
Model = Annotated[str, typer.Argument(help=DESCRIPTIONS["model"], envvar="OCTAVO_MODEL")]


def flag_name(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _variable(field: str) -> str:
    return f"OCTAVO_{field.upper()}"


def _plain_type(annotation: Any) -> type:
    """The type that the flag is parsed as. `Settings` checks the rest."""
    while typing.get_origin(annotation) not in (None, dict, typing.Literal):
        annotation = typing.get_args(annotation)[0]
    return annotation if annotation in (int, float, bool) else str


def optional_parameter(name: str, parsed_as: Any, option: object) -> inspect.Parameter:
    annotation: Any = Annotated[parsed_as | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _setting_parameter(field: msgspec.structs.FieldInfo, default: object) -> inspect.Parameter:
    """The flag for a setting. Its real default is None, which tells that it was not given, and `default` is shown."""
    shown = str(default).lower() if isinstance(default, str | int | float) and default is not False else False
    parsed_as = _plain_type(field.type)
    option = typer.Option(
        help=DESCRIPTIONS[field.name],
        envvar=_variable(field.name),
        show_default=shown,
        rich_help_panel=TOPICS[field.name],
        metavar=_METAVARS.get(parsed_as),
    )
    repeated = field.name == "lora" or typing.get_origin(typing.get_args(field.type)[0]) is list
    return optional_parameter(field.name, list[str] if repeated else parsed_as, option)


def with_settings(
    *, without: tuple[str, ...] = (), needs_model: bool = True, has_config: bool = True, **defaults: object
) -> Callable[..., Callable[..., None]]:
    """Adds the settings' flags to a command, which receives those that are set as `**settings`."""
    fields = [field for field in FIELDS.values() if field.name not in (*_NOT_FLAGS, *without)]

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def wrapper(config: Path | None = None, **values: Any) -> None:
            _warn_of_unknown_variables()
            flags = {field.name: value for field in fields if (value := values.pop(field.name)) not in (None, [])}
            file = Config(config)
            stored = file.values | ({"model": values["model"]} if values["model"] else {})
            if "models" in without:
                stored = one_model(file.values, values["model"] or None)
            stored = {name: value for name, value in stored.items() if name not in without}
            model = stored.pop("model", None)
            if needs_model and not model and not stored.get("models"):
                raise StartupError("MODEL is required: a Hugging Face hub id, or a folder")
            with file.blamed(overridden=flags):
                command(**values | {"model": model}, **defaults | stored | _parsed(flags))

        own = [one for one in inspect.signature(command).parameters.values() if one.kind != one.VAR_KEYWORD]
        added = [_setting_parameter(field, defaults.get(field.name, field.default)) for field in fields]
        parameters = [*own, *[optional_parameter("config", Path, _CONFIG)] * has_config, *added]
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {one.name: one.annotation for one in parameters}
        return wrapper

    return decorate


def _parsed(flags: dict[str, Any]) -> dict[str, Any]:
    """Parses the flags whose values are JSON or NAME=PATH pairs."""
    for name in flags.keys() & {"hf_overrides", "override_generation_config", "mm_processor_kwargs"}:
        try:
            flags[name] = json.loads(flags[name])
        except ValueError as error:
            raise StartupError(f"{flag_name(name)} is not valid JSON: {error}") from None
    return flags | ({"lora": _named_paths(flags["lora"])} if "lora" in flags else {})


def _named_paths(pairs: list[str]) -> dict[str, str]:
    paths: dict[str, str] = {}
    for pair in pairs:
        name, _, path = pair.partition("=")
        if not (name and path) or name in paths:
            raise StartupError(f"--lora takes NAME=PATH, with a new name each time, and not {pair!r}")
        paths[name] = path
    return paths


def _warn_of_unknown_variables() -> None:
    known = {*(_variable(name) for name in FIELDS if name not in _NOT_FLAGS[1:]), *_OTHER_VARIABLES}
    for name in sorted(name for name in os.environ if name.startswith("OCTAVO_") and name not in known):
        likely = likely_setting(name.removeprefix("OCTAVO_"), DESCRIPTIONS)
        advice = f". Did you mean {_variable(likely)}?" if likely and _variable(likely) in known else ""
        typer.echo(f"warning: {name} is not a setting of Octavo's, and has no effect{advice}", err=True)

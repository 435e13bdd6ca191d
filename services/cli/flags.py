"""Gives a command one flag, and one `OCTAVO_*` variable, for each field of `Settings`."""

import functools
import inspect
import json
import os
import typing
from collections.abc import Callable
from typing import Annotated, Any

import msgspec
import typer

from octavo.protocol.errors import StartupError
from octavo.protocol.settings import DESCRIPTIONS, Settings

_OTHER_VARIABLES = {"OCTAVO_RUN_DIR"}
_PANEL = "Deployment"
_REPEATED = ("lora", "model_alias")
# MODEL is an argument, and the other two are set by `octavo tgi` and `octavo.mii`.
_NOT_FLAGS = ("model", "tgi", "mii")


def _variable(field: str) -> str:
    return f"OCTAVO_{field.upper()}"


def _plain_type(annotation: Any) -> type:
    """The type that the flag is parsed as. `Settings` checks the rest."""
    while typing.get_origin(annotation) not in (None, dict, typing.Literal):
        annotation = typing.get_args(annotation)[0]
    return annotation if annotation in (int, float, bool) else str


def _parameter(field: msgspec.structs.FieldInfo, default: object) -> inspect.Parameter:
    option = typer.Option(help=DESCRIPTIONS[field.name], envvar=_variable(field.name), rich_help_panel=_PANEL)
    parsed_as: Any = list[str] if field.name in _REPEATED else _plain_type(field.type)
    annotation: Any = Annotated[parsed_as | None, option]
    return inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def with_settings(*, without: tuple[str, ...] = (), **defaults: object) -> Callable[..., Callable[..., None]]:
    """The command receives them as `**settings`, less those that are unset."""
    fields = [field for field in msgspec.structs.fields(Settings) if field.name not in (*_NOT_FLAGS, *without)]
    own_defaults = {field.name: None if field.default is msgspec.NODEFAULT else field.default for field in fields}

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def wrapper(**values: Any) -> None:
            _warn_of_unknown_variables()
            if values["hf_overrides"] is not None:
                try:
                    values["hf_overrides"] = json.loads(values["hf_overrides"])
                except ValueError as error:
                    raise StartupError(f"--hf-overrides is not valid JSON: {error}") from None
            values["lora"] = _named_paths(values["lora"]) if values["lora"] else None
            command(**{name: value for name, value in values.items() if value is not None or name not in own_defaults})

        own = [one for one in inspect.signature(command).parameters.values() if one.kind != one.VAR_KEYWORD]
        added = [_parameter(field, (own_defaults | defaults)[field.name]) for field in fields]
        wrapper.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        wrapper.__annotations__ = {one.name: one.annotation for one in (*own, *added)}
        return wrapper

    return decorate


def _named_paths(pairs: list[str]) -> dict[str, str]:
    paths: dict[str, str] = {}
    for pair in pairs:
        name, _, path = pair.partition("=")
        if not (name and path) or name in paths:
            raise StartupError(f"--lora takes NAME=PATH, with a new name each time, and not {pair!r}")
        paths[name] = path
    return paths


def _warn_of_unknown_variables() -> None:
    known = {*map(_variable, Settings.__struct_fields__), *_OTHER_VARIABLES}
    for name in sorted(name for name in os.environ if name.startswith("OCTAVO_") and name not in known):
        typer.echo(f"warning: {name} is not a setting of Octavo's, and has no effect", err=True)

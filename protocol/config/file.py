"""`--config FILE.toml`: settings in a file. Errors name the key and never quote the file, which may hold secrets."""

import contextlib
import json
import os
import re
import tomllib
import unicodedata
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import msgspec

from octavo.protocol import limits
from octavo.protocol.config.aliases import likely_setting
from octavo.protocol.config.models import DEPLOYMENT_SETTINGS
from octavo.protocol.config.settings import DESCRIPTIONS, FIELDS, MiiSettings, TgiSettings
from octavo.protocol.errors import StartupError, blame_field

FORMAT = 1
_TABLE_KEYS = {"tgi": TgiSettings.__struct_fields__, "mii": MiiSettings.__struct_fields__}
_PATHS = (
    "lora_folder",
    "api_key_file",
    "tls_cert",
    "tls_key",
    "cluster_key",
    "weight_cache_folder",
    "kv_offload_folder",
)
# These may also be a hub id, or a template's text.
_MAYBE_PATHS = ("model", "tokenizer", "chat_template", "speculate")
_FREE_TEXT = ("chat_template", "hf_overrides", "override_generation_config")
# By how tomllib's message begins.
_SYNTAX_HINTS = {
    "Cannot overwrite": ". The setting is given twice",
    "Invalid value": ". Text goes in quotes, and true and false are in lower case",
}


class Config:
    """A configuration file. `values` holds its settings, each validated alone, and is empty if there is no file."""

    def __init__(self, file: str | os.PathLike[str] | None) -> None:
        self.values: dict[str, Any] = {}
        if file is None:
            return
        self._path = Path(os.path.expanduser(file))
        self._text = _read_text(self._path)
        table = self._parse()
        if "format" not in table:
            raise StartupError(f"{self._path}: the file must begin with `format = {FORMAT}`")
        if type(version := table.pop("format")) is not int:
            raise self._error(["format"], f"must be a whole number without quotes, as in `format = {FORMAT}`")
        if version != FORMAT:
            raise self._error(["format"], f"this release reads format {FORMAT} and no other")
        self.values = self._read_table(table)

    @contextlib.contextmanager
    def blamed(self, overridden: Collection[str]) -> Iterator[None]:
        """Adds the file's name to errors in its settings that show only when they are combined with others."""
        try:
            yield
        except StartupError as error:
            found = re.match(r"bad setting: (\w+):? (.*)", str(error), re.DOTALL)
            if found and found[1] in self.values and found[1] not in overridden:
                raise self._error([found[1]], found[2]) from None
            raise

    def _read_table(self, table: dict[str, Any], *parents: str) -> dict[str, Any]:
        """Reads the top level, or the table of the model that `parents` lead to."""
        values = {}
        for name, value in self._normalize_keys(table, FIELDS, *parents).items():
            if parents and name in DEPLOYMENT_SETTINGS:
                raise self._error([*parents, name], "is shared by all models. Move it above the first table")
            if name == "models":
                values[name] = self._read_models(value)
            else:
                self._refuse_misplaced(name, [*parents, name], value)
                values[name] = resolve_paths(name, self._validate(name, value, *parents), self._path.absolute().parent)
        return values

    def _read_models(self, tables: object) -> dict[str, dict[str, Any]]:
        form = 'must be a table for each model, as in [models.chat] or [models."org/name-1.5B"]'
        if not isinstance(tables, dict):
            raise self._error(["models"], form)
        for name, table in tables.items():
            # A name with a dot and no quotes reads as a table within a table.
            is_split = isinstance(table, dict) and any(
                isinstance(value, dict) and key.replace("-", "_") not in FIELDS for key, value in table.items()
            )
            if is_split or not isinstance(table, dict):
                raise self._error(["models", name], form)
            if name != name.strip():
                raise self._error(["models", name], "begins or ends with a space inside its quotes")
        models = {name: self._read_table(table, "models", name) for name, table in tables.items()}
        for name, table in models.items():  # a heading is the model too, unless the table gives another
            if (path := resolve_paths("model", name, self._path.absolute().parent)) != name:
                table.setdefault("model", path)
        return models

    def _parse(self) -> dict[str, Any]:
        try:
            return tomllib.loads(self._text)
        except tomllib.TOMLDecodeError as error:
            message = str(error)
        except (RecursionError, ValueError):
            raise StartupError(f"{self._path} holds a value that is nested too deeply, or too long a number") from None
        lines = self._text.split("\n")
        if place := re.search(r"line (\d+), column (\d+)\)$", message):
            line = lines[int(place[1]) - 1]
            hint = _syntax_hint(message, line[int(place[2]) - 1 :])
        else:
            line, hint = _unclosed_line(lines), ". A quote or a bracket is not closed"
        # Only the name of a setting is safe to show. Anything else on the line may be a secret.
        keys = [key for key in re.findall(r"^\s*([\w-]+)", line) if key.replace("-", "_") in FIELDS]
        raise self._error(keys, f"not valid TOML: {message[-300:]}{hint}")

    def _refuse_misplaced(self, setting: str, keys: list[str], table: object) -> None:
        """Catches a setting that was appended to the file, and so landed in its last `[table]`."""
        heading = r"[ '\"]*\.[ '\"]*".join(map(re.escape, keys)).replace("_", "[-_]")
        for key, value in table.items() if isinstance(table, dict) else ():
            if isinstance(value, dict):
                self._refuse_misplaced(setting, [*keys, key], value)
            elif key.replace("-", "_") in FIELDS.keys() - _TABLE_KEYS.get(setting, ()) and re.search(
                rf"(?m)^[ \t]*\[[ '\"]*{heading}[ '\"]*\]", self._text
            ):
                place = "that table" if keys[0] == "models" else "the first table"
                reason = f"comes after [{setting}], which makes it part of that table. Move it above {place}"
                other = "" if setting in _TABLE_KEYS else f", or write {setting} = {{ ... }} if it belongs there"
                raise self._error([key], reason + other)

    def _normalize_keys(self, table: dict[str, Any], known: Collection[str], *parents: str) -> dict[str, Any]:
        """Spells the keys with underscores, and refuses those that are unknown."""
        normalized = {}
        for key, value in table.items():
            if (name := key.replace("-", "_")) in normalized:
                raise self._error([*parents, name], "is given twice, with - and with _")
            if name not in known:
                likely = likely_setting(name, known)
                advice = ", and settings go in no table" if isinstance(value, dict) else ""
                advice = f". Did you mean {likely}?" if likely else advice
                raise self._error([*parents, key], f"is not a setting{advice}")
            normalized[name] = value
        return normalized

    def _validate(self, name: str, value: Any, *parents: str) -> Any:
        if name in _TABLE_KEYS and isinstance(value, dict):
            value = self._normalize_keys(value, _TABLE_KEYS[name], name)
        # msgspec's errors do not name a dict's key, so a table is validated one entry at a time.
        entries = [([name, key], {key: own}) for key, own in value.items()] if isinstance(value, dict) else []
        for keys, entry in entries or [([name], value)]:
            if name not in _FREE_TEXT and any(text != text.strip() for text in _strings(entry)):
                raise self._error([*parents, *keys], "begins or ends with a space inside its quotes")
            try:
                msgspec.convert(entry, FIELDS[name].type)
            except msgspec.ValidationError as error:
                raise self._error([*parents, *keys], f"{blame_field(error).reason} ({DESCRIPTIONS[name]})") from None
        return value

    def _error(self, keys: list[str], reason: str) -> StartupError:
        label = ".".join(key[:100] if key.isprintable() and key == key.strip() else ascii(key[:100]) for key in keys)
        return StartupError(": ".join(filter(None, [str(self._path), label, reason])))


def resolve_paths(name: str, value: Any, folder: Path) -> Any:
    """Starts a setting's relative paths at `folder`, so that they mean the same from any working directory."""
    if name == "lora" and isinstance(value, dict):
        return {key: resolve_paths("model", own, folder) for key, own in value.items()}
    if name not in (*_PATHS, *_MAYBE_PATHS) or not isinstance(value, str):
        return value
    near = folder / os.path.expanduser(value)
    # A GGUF model may be a folder and a quantisation, as in weights:Q4_K_M.
    exists = os.path.exists(near) or (name == "model" and (folder / (value.partition(":")[0] or value)).is_dir())
    return str(near) if name in _PATHS or value.startswith(("./", "../")) or exists else value


def without_paths(value: Any) -> Any:
    """The SDK's settings, with each `Path` as a string."""
    if isinstance(value, dict):
        return {key: without_paths(item) for key, item in value.items()}
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(limits.CONFIG_BYTES + 1)
    except OSError as error:
        raise StartupError(f"--config: cannot read {path}: {error.strerror}") from None
    if len(content) > limits.CONFIG_BYTES:
        raise StartupError(f"{path} is larger than the limit of {limits.CONFIG_BYTES} bytes")
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise StartupError(f"{path}, line {line}: the file must be saved as UTF-8") from None
    # The last newline makes tomllib give a position for an error in the last line.
    return re.sub(r"\r\r?\n|\r", "\n", text) + "\n"


def _unclosed_line(lines: list[str]) -> str:
    """The assignment whose value runs to the end of the file, which is the last one with valid TOML above it."""
    for number in reversed([number for number, line in enumerate(lines) if "=" in line]):
        with contextlib.suppress(tomllib.TOMLDecodeError):
            tomllib.loads("\n".join(lines[:number]))
            return lines[number]
    return ""


def _strings(value: object) -> list[str]:
    items = [*value, *value.values()] if isinstance(value, dict) else value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, str)]


def _syntax_hint(message: str, rest_of_line: str) -> str:
    """Explains a syntax error, above all one that came from a word processor or a web page and is hard to see."""
    char = rest_of_line[:1]
    if not char.isascii() and unicodedata.category(char) in ("Zs", "Cf", "Pi", "Pf", "Pd"):
        return f". The line holds a {unicodedata.name(char).lower()} (U+{ord(char):04X}), so type it again"
    if rest_of_line.startswith("```"):
        return ". Remove the Markdown fence"
    return next((hint for start, hint in _SYNTAX_HINTS.items() if message.startswith(start)), "")

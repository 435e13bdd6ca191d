"""`--config FILE.toml`: the settings in a file. A fault is reported with its line."""

import codecs
import difflib
import os
import re
import tomllib
from pathlib import Path
from typing import Any

import msgspec

from octavo.protocol.errors import StartupError, blame_field
from octavo.protocol.settings import DESCRIPTIONS, Settings

FORMAT = 1
_MOST_BYTES = 1 << 20
_TYPES = {field.name: field.type for field in msgspec.structs.fields(Settings)}
# Where one names something beside the file, that is what it means.
_PATHS = ("model", "tokenizer", "chat_template", "lora_folder", "api_key_file", "tls_cert", "tls_key", "cluster_key")


def read_config(file: str | os.PathLike[str]) -> dict[str, Any]:
    path = Path(file).expanduser()
    text = _read_text(path)
    try:
        table = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise StartupError(f"{path} is not valid TOML: {error}") from None

    def fault(key: str, reason: str) -> StartupError:
        return StartupError(f"{path}{_line_of(key, text)}: {key[:100]}: {reason}")

    if "format" not in table:
        raise StartupError(f"{path} must begin with the line `format = {FORMAT}`")
    if type(version := table.pop("format")) is not int or version != FORMAT:
        raise fault("format", f"is {version!r}, and this release reads format {FORMAT}")
    values: dict[str, Any] = {}
    for key, value in table.items():
        if (name := key.replace("-", "_")) not in _TYPES or name in values:
            raise fault(key, "is given twice" if name in values else _advice(name, value))
        try:
            msgspec.convert(value, _TYPES[name])
        except msgspec.ValidationError as error:
            raise fault(key, f"{blame_field(error)} ({DESCRIPTIONS[name]})") from None
        values[name] = _beside(path, value) if name in _PATHS else value
    if strays := sorted(values.get("lora", {}).keys() & _TYPES.keys()):
        raise fault(strays[0], "comes after [lora], so it would name an adapter. Move it above the first table")
    return values | (
        {"lora": {name: _beside(path, own) for name, own in values["lora"].items()}} if "lora" in values else {}
    )


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
        if len(content) > _MOST_BYTES:
            raise StartupError(f"{path} is larger than the limit of {_MOST_BYTES} bytes")
        text = content.decode("utf-16" if content[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
    except OSError as error:
        raise StartupError(f"--config: cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = content[: error.start].count(b"\n") + 1
        raise StartupError(f"{path}, line {line}: the file must be saved as UTF-8") from None
    return re.sub(r"\r+\n?", "\n", text)


def _line_of(key: str, text: str) -> str:
    found = re.search(rf"""^[ \t]*\[*[ \t]*["']?{re.escape(key)}["']?[ \t]*[=.\]]""", text, re.MULTILINE)
    return f", line {text.count(chr(10), 0, found.start()) + 1}" if found else ""


def _advice(name: str, value: object) -> str:
    if close := difflib.get_close_matches(name.lower(), _TYPES, 1, 0.7):
        return f"is not a setting. Did you mean {close[0]}?"
    return "is not a setting" + (", and settings go in no table" if isinstance(value, dict) else "")


def _beside(config: Path, given: str) -> str:
    near = config.absolute().parent / given
    return str(near) if os.path.exists(near) else given

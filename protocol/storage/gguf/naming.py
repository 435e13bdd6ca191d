"""What the names of GGUF files say: which are shards of one model, and which quantisation each holds."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from octavo.protocol.errors import StartupError

_SHARD = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<ending>\.gguf)", re.IGNORECASE)
# Image encoders, importance matrices and draft heads, which are published beside a model.
_COMPANION = re.compile(r"mmproj|imatrix\.gguf|\Aimatrix|\A(mtp|dflash|eagle3|dspark)-", re.IGNORECASE)
# What llama.cpp takes from a repository if none is named, in order.
USUAL_QUANTISATIONS = ("Q4_K_M", "Q8_0")
_MOST_LISTED = 60


def shards_of(name: str) -> list[str]:
    """The names of all the files in the set that this one belongs to."""
    if not (found := _SHARD.fullmatch(name)) or not 1 <= int(found["number"]) <= int(found["count"]):
        return [name]
    ending = f"-of-{found['count']}{found['ending']}"
    return [f"{found['stem']}-{number:05}{ending}" for number in range(1, int(found["count"]) + 1)]


def models_among(names: Iterable[str]) -> dict[str, str]:
    """A file of each GGUF model, by its path without the ending or the shard's number."""
    found = (name for name in names if name.lower().endswith(".gguf"))
    # A whole file sorts after the shards of the same model, and so is taken in their place.
    return {_stem(name): name for name in sorted(found) if not _COMPANION.search(PurePosixPath(name).name)}


def choose_file(source: str, names: Iterable[str], wanted: str | None, defaults: Iterable[str] = ()) -> str:
    """A file of the model that `wanted` names, by its quantisation or its path, in any case."""
    if wanted in (names := set(names)):
        return str(wanted)
    if not (models := models_among(names)):
        raise StartupError(f"{source} has no model in GGUF files")
    if not wanted and len(models) == 1:
        return next(iter(models.values()))
    for name in [wanted] if wanted else defaults:
        if len(matching := _matching(models, name)) == 1:
            return models[matching[0]]
        if matching:
            raise _choices(source, f"has several GGUF models in {name}", matching)
    raise _choices(source, f"has no GGUF model in {wanted:.100}" if wanted else "has several GGUF models", models)


def _stem(name: str) -> str:
    return found["stem"] if (found := _SHARD.fullmatch(name)) else re.sub(r"(?i)\.gguf\Z", "", name)


def _matching(stems: Iterable[str], wanted: str) -> list[str]:
    """The closest matches. F16 is not BF16, and Q4_K_XL is UD-Q4_K_XL only where there is no other."""
    name = re.escape(_stem(wanted))
    for pattern in (rf"(\A|/){name}\Z", rf"(\A|(?<!UD)[-._/]){name}(\Z|[-./])", rf"UD-{name}(\Z|[-./])"):
        if found := [stem for stem in stems if re.search(pattern, stem, re.IGNORECASE)]:
            return found
    return []


def _choices(source: str, fault: str, stems: Iterable[str]) -> StartupError:
    listed = ", ".join([*stems][:_MOST_LISTED])
    return StartupError(f"{source} {fault}. Give {source}:NAME, with one of these or its quantisation: {listed}")

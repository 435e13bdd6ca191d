"""Names a model's file in the cache, and makes the key that covers all else that shapes its bytes."""

import contextlib
import functools
import importlib.metadata
import json
import os
from pathlib import Path
from typing import Any

import torch
import xxhash

from octavo import protocol, worker
from octavo.protocol.config.settings import Settings
from octavo.worker.kernels.cpu.library import Library
from octavo.worker.loader.loader import Loader

# The libraries that read, convert or round weights.
_LIBRARIES = ("gguf", "numpy", "safetensors", "torch", "transformers")


def cache_folder(settings: Settings) -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "octavo", "weights")
    return Path(os.path.expanduser(settings.weight_cache_folder or usual))


def file_name(loader: Loader, config: dict[str, Any], library: Library, settings: Settings) -> str:
    """It covers what a user chooses, and not what an edit or an upgrade changes. So an outdated file is replaced."""
    paths = [str(path.resolve()) for path in loader.source.files]
    chosen = [settings.dtype, settings.model_impl, *map(scalars, (loader, loader.layout, library))]
    return f"{_digest([os.geteuid(), paths, config, loader.shard, loader.stage, chosen]).hex()}.weights"


def file_key(name: str, loader: Loader) -> bytes:
    """Any write to a checkpoint moves its ctime, even one that keeps its size and restores its mtime."""
    files = [(one.st_ino, one.st_size, one.st_mtime_ns, one.st_ctime_ns) for one in loader.source.files.values()]
    return _digest([name, files, software()])


@functools.cache
def software() -> bytes:
    """Covers all the code that a worker runs, and its compiled kernels, since any of it may bear on a layout."""
    folders = [Path(package.__path__[0]) for package in (protocol, worker)]
    code = [path for folder in folders for pattern in ("*.py", "*.so") for path in sorted(folder.rglob(pattern))]
    versions = {}
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return _digest([[xxhash.xxh3_128_digest(path.read_bytes()) for path in code], versions])


def scalars(owner: object) -> dict[str, object]:
    """Its plain attributes, such as the rounding, whether the head is loaded, and the processor's features."""
    plain = {name: one for name, one in vars(owner).items() if isinstance(one, int | str | torch.dtype)}
    return {name: one for name, one in plain.items() if not name.endswith("_bytes")}  # those are tallies


def _digest(value: object) -> bytes:
    return xxhash.xxh3_128_digest(json.dumps(value, sort_keys=True, default=repr).encode())

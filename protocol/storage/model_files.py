"""Finds a model's files in a folder or on the hub. Each actor fetches only the ones that it reads."""

import contextlib
import fnmatch
import hashlib
import json
import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from octavo.protocol.errors import StartupError
from octavo.protocol.storage.converted import refuse_converted
from octavo.protocol.storage.gguf.config import model_config
from octavo.protocol.storage.gguf.generation import generation_config
from octavo.protocol.storage.gguf.model import GGUFModel, is_gguf_file
from octavo.protocol.storage.gguf.naming import USUAL_QUANTISATIONS, choose_file, models_among

if TYPE_CHECKING:
    from octavo.protocol.storage.hub import Snapshot

WEIGHT_LAYOUTS = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)
# Where early releases of `sentence-transformers` saved the transformer.
_TRANSFORMER_FOLDER = "0_Transformer"
_NAMED_TEMPLATES = "additional_chat_templates/"
# The anchors of what may be in GGUF, each with the files that are taken in its place unless MODEL names a GGUF file.
_PREFERRED_TO_GGUF = {"config.json": WEIGHT_LAYOUTS, "tokenizer_config.json": ("tokenizer_config.json",)}
_GGUF_JSON = {"config.json": model_config, "generation_config.json": generation_config}
_OLLAMA_HOST = re.compile(r"\A(hf|huggingface)\.co/(?=[^/]+/)")
_HUB_FILE = re.compile(r"(?P<repository>(?P<owner>\w[^/]*)/[^/]+)/(?P<file>.+\.gguf)", re.IGNORECASE)

_commits: dict[str, str] = {}


def keep_to_commits(commits: dict[str, str]) -> None:
    """Pins hub models to these commits, keyed by `hub_reference`, wherever the hub's branches move."""
    _commits.update(commits)


def hub_reference(model: str, revision: str | None) -> str:
    return f"{model}@{revision}" if revision else model


def is_hub_id(model: str) -> bool:
    source = _split_choice(model)[0]
    return not (source.startswith(("/", ".", "~")) or source.lower().endswith(".gguf") or os.path.exists(source))


def _split_choice(model: str) -> tuple[str, str | None]:
    """The folder, file or repository, and the GGUF model in it that MODEL names, if any."""
    if os.path.lexists(os.path.expanduser(model)):
        return model, None
    source, _, wanted = _OLLAMA_HOST.sub("", model).partition(":")
    if not wanted and (found := _HUB_FILE.fullmatch(source)) and not os.path.exists(found["owner"]):
        return found["repository"], found["file"]
    return source, wanted or None


class ModelFiles:
    """A model's files. `anchor` is one that a hub model must have, and fetching it pins the commit.

    A model in GGUF has `gguf`. It has no other files, but `read_json` gives the two that its metadata amounts to.
    """

    def __init__(self, model: str, revision: str | None = None, anchor: str = "config.json") -> None:
        may_be_gguf, self._preferred = anchor in _PREFERRED_TO_GGUF, _PREFERRED_TO_GGUF.get(anchor, ())
        source, wanted = _split_choice(model) if may_be_gguf else (model, None)
        self.model, self.folder = model, Path(source).expanduser()
        self._snapshot: Snapshot | None = None
        self.commit: str | None = None
        self.gguf: GGUFModel | None = None
        if is_hub_id(model):
            revision = _commits.get(hub_reference(model, revision), revision)
            self._snapshot = snapshot = _open_snapshot(source, revision, None if wanted else anchor)
            self.folder, self.commit = snapshot.folder, snapshot.commit
            if may_be_gguf and (wanted or not any(map(self.has, self._preferred))):
                self._choose_gguf(source, snapshot.names, wanted, USUAL_QUANTISATIONS)
        elif revision and self.folder.exists():
            kind = "folder" if self.folder.is_dir() else "file"
            raise StartupError(f"--revision applies to hub models, and {model} is a {kind}")
        elif self.folder.is_dir():
            if anchor == "config.json":
                refuse_converted(self.folder)
            if may_be_gguf and self.has("modules.json") and self.has(f"{_TRANSFORMER_FOLDER}/config.json"):
                self.folder /= _TRANSFORMER_FOLDER
            if may_be_gguf:
                self._choose_gguf(source, _names_in(self.folder, wanted), wanted, ())
        elif may_be_gguf and not wanted and is_gguf_file(self.folder):
            self.folder, self.gguf = self.folder.parent, GGUFModel(self.folder.parent, self.folder.name, None)
        else:
            refuse_converted(self.folder)
            fault = "is not a folder or a GGUF file" if may_be_gguf else "is not a folder"
            raise StartupError(f"{model} {fault}. Give the folder that holds {anchor}, or a hub id")

    def _choose_gguf(self, source: str, names: Collection[str], wanted: str | None, defaults: Iterable[str]) -> None:
        if wanted or (models_among(names) and not any(name in names for name in self._preferred)):
            name = choose_file(source, names, None if wanted == "latest" else wanted, defaults)
            self.gguf = GGUFModel(self.folder, name, self._snapshot)

    def top_folder(self) -> "ModelFiles":
        """The files of the whole model, where its transformer has a folder of its own."""
        return ModelFiles(self.model, anchor="modules.json") if self.folder.name == _TRANSFORMER_FOLDER else self

    def has(self, name: str) -> bool:
        """Whether the file is here already."""
        return not self.gguf and (self.folder / name).is_file()

    def fetch(self, name: str) -> Path | None:
        """The file's path, after downloading it if need be, or None if the model has no such file."""
        if self._snapshot and not (self.gguf or self.has(name)):
            self._snapshot.download(name)
        return self.folder / name if self.has(name) else None

    def fetch_named_templates(self) -> None:
        """The chat templates other than the default one, which `transformers` saves in a folder."""
        if self._snapshot:
            for name in sorted(self._snapshot.listing or [f"{_NAMED_TEMPLATES}tool_use.jinja"]):
                if name.startswith(_NAMED_TEMPLATES) and name.endswith(".jinja"):
                    self.fetch(name)

    def read_json(self, name: str, required: bool = True) -> dict[str, Any]:
        if self.gguf and name in _GGUF_JSON:
            return _GGUF_JSON[name](self.gguf)
        if not isinstance(content := self.read_json_value(name, required), dict):
            raise StartupError(f"{self.folder / name} must hold a JSON object")
        return content

    def read_json_value(self, name: str, required: bool = True) -> object:
        if not (path := self.fetch(name)):
            if required:
                raise StartupError(f"{self.model} has no {name}")
            return {}
        try:
            return json.loads(path.read_bytes())
        except ValueError as error:
            raise StartupError(f"{path} is not valid JSON: {error}") from None

    def weight_bytes(self) -> int:
        """About how large the weights are as they are stored. It downloads none of them."""
        if self.gguf:
            return sum(tensor.size_bytes for tensor in self.gguf.tensors.values())
        sizes = {path.name: path.stat().st_size for path in self.folder.iterdir() if path.is_file()}
        sizes |= self._snapshot.sizes() if self._snapshot else {}
        # Repositories often hold the same weights in several forms.
        for pattern in ("model*.safetensors", "*.safetensors", "pytorch_model*.bin"):
            if names := [name for name in fnmatch.filter(sizes, pattern) if "/" not in name]:
                return sum(sizes[name] for name in names)
        return 0

    def config_digest(self, overrides: dict[str, Any]) -> str:
        config = json.dumps(self.read_json("config.json") | overrides, sort_keys=True)
        return hashlib.sha256(config.encode()).hexdigest()


def _open_snapshot(repository: str, revision: str | None, anchor: str | None) -> "Snapshot":
    """A repository of GGUF files needs no anchor."""
    from octavo.protocol.storage import hub  # a model in a folder is spared the import

    try:
        return hub.Snapshot(repository, revision, anchor or hub.ANY_ANCHOR)
    except hub.NoAnchorError:
        with contextlib.suppress(StartupError):
            found = _open_snapshot(repository, revision, None) if anchor in _PREFERRED_TO_GGUF else None
            if found and models_among(found.names):
                return found
        raise


def _names_in(folder: Path, wanted: str | None) -> list[str]:
    """Large quantisations are published with their shards in a subfolder."""
    paths = [*folder.glob("*"), *(folder.glob("*/*.gguf") if wanted or not (folder / "config.json").exists() else ())]
    return [str(path.relative_to(folder)) for path in paths]

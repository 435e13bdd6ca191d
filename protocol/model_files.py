"""Finds a model's files in a folder or on the hub. Each actor fetches only the ones that it reads."""

import contextlib
import hashlib
import io
import json
import logging
import sys
import time
from pathlib import Path
from typing import Any

from octavo.protocol.converted import refuse_converted
from octavo.protocol.errors import StartupError

log = logging.getLogger(__name__)

_PROGRESS_EVERY_S = 3.0


def _progress_class(name: str) -> Any:
    """The hub's own bar on a terminal. Elsewhere it would show nothing, so progress goes to the log."""
    if sys.stderr.isatty():
        return None
    from tqdm import tqdm

    class LoggedProgress(tqdm):  # type: ignore[misc]
        due_s = 0.0  # shared, since one download may open several bars

        def __init__(self, total: int | None = None, initial: int = 0, **_: Any) -> None:
            super().__init__(total=total, initial=initial, position=0, leave=False, file=io.StringIO())

        def display(self, msg: str | None = None, pos: int | None = None) -> None:
            if msg is None and (self.total or 0) >= 1e5 and time.monotonic() >= LoggedProgress.due_s:
                LoggedProgress.due_s = time.monotonic() + _PROGRESS_EVERY_S
                log.info("downloading %s: %.1f of %.1f MB", name, self.n / 1e6, self.total / 1e6)

    return LoggedProgress


class ModelFiles:
    """`anchor` is a file that a hub model must have. It pins the model to one commit for all later files."""

    def __init__(self, model: str, revision: str | None = None, anchor: str = "config.json") -> None:
        self.model = model
        self.folder = Path(model).expanduser()
        self._hub_has_more = False
        self.commit: str | None = None
        if self.folder.is_dir():
            if revision:
                raise StartupError(f"--revision applies to hub models, and {model} is a folder")
            if anchor == "config.json":
                refuse_converted(self.folder)
        elif model.lower().endswith(".gguf"):
            raise self._gguf_refusal()
        elif self.folder.exists() or model.startswith(("/", ".", "~")):
            refuse_converted(self.folder)
            raise StartupError(f"{model} is not a folder. Give the folder that holds {anchor}, or a hub id")
        else:
            self._hub_has_more = True
            self.folder = self._pin(anchor, revision).parent
            self.commit = self.folder.name

    def has(self, name: str) -> bool:
        """Whether the file is here already."""
        return (self.folder / name).is_file()

    def fetch(self, name: str) -> Path | None:
        """The file's path, after downloading it if need be, or None if the model has no such file."""
        if not self.has(name) and self._hub_has_more:
            self._download(name)
        return self.folder / name if self.has(name) else None

    def read_json(self, name: str, required: bool = True) -> dict[str, Any]:
        if not (path := self.fetch(name)):
            if required:
                self.refuse_gguf()
                raise StartupError(f"{self.model} has no {name}")
            return {}
        try:
            content = json.loads(path.read_bytes())
        except ValueError as error:
            raise StartupError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise StartupError(f"{path} must hold a JSON object")
        if content.keys() == {"model_type"}:  # as GGUF repositories often have it
            self.refuse_gguf()
        return content

    def config_digest(self, overrides: dict[str, Any]) -> str:
        return hashlib.sha256(
            json.dumps(self.read_json("config.json") | overrides, sort_keys=True).encode()
        ).hexdigest()

    def refuse_gguf(self) -> None:
        """Call it once the model has proved unusable, in case this is the cause."""
        names = [path.name for path in self.folder.glob("*")]
        if self._hub_has_more:
            from huggingface_hub import list_repo_files

            with contextlib.suppress(Exception):  # the listing only improves a message
                names += list_repo_files(self.model)
        if any(name.lower().endswith(".gguf") for name in names):
            raise self._gguf_refusal()

    def _gguf_refusal(self) -> StartupError:
        advice = "Give the original checkpoint, or one quantised with AWQ, GPTQ, compressed-tensors or fp8"
        return StartupError(f"{self.model} is in the GGUF format, which is not supported. {advice}")

    def _pin(self, anchor: str, revision: str | None) -> Path:
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(self.model, anchor, revision=revision))
        except errors.GatedRepoError:
            cause = "it is gated. Accept its terms on the hub, then set HF_TOKEN or run `hf auth login`"
        except errors.RevisionNotFoundError:
            cause = f"it has no revision {revision!r}"
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            cause = "it is neither a folder nor a hub model that you can read. A private model needs HF_TOKEN"
        except errors.LocalEntryNotFoundError as error:
            cause = f"it is not in the local cache, and the hub did not supply it ({error.__cause__ or 'offline'})"
        except (errors.EntryNotFoundError, OSError) as error:
            self.refuse_gguf()
            cause = f"the hub did not supply its {anchor}: {error}"
        raise StartupError(f"cannot load {self.model}: {' '.join(cause.split())}")

    def _download(self, name: str) -> None:
        import huggingface_hub as hub

        commit = self.folder.name
        if hub.is_offline_mode() or hub.try_to_load_from_cache(self.model, name, revision=commit) is not None:
            return  # not None, for a file that is not here, means that the hub is known to lack it
        # Ask once before downloading, which would retry an unreachable hub for a file that may not even exist.
        try:
            hub.get_hf_file_metadata(hub.hf_hub_url(self.model, name, revision=commit))
        except hub.errors.HfHubHTTPError as error:
            if error.response.status_code == 404:
                return
        except Exception as error:  # the HTTP library, and so the class, differs between releases
            log.warning("cannot reach the hub (%s), so only the cached files of %s are used", error, self.model)
            self._hub_has_more = False
            return
        try:
            hub.hf_hub_download(self.model, name, revision=commit, tqdm_class=_progress_class(name))
        except (OSError, hub.errors.EntryNotFoundError) as error:
            raise StartupError(f"cannot download {name} of {self.model}: {error}") from None

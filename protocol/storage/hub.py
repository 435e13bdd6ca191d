"""One commit of a model on the Hugging Face hub. `huggingface_hub` does the fetching, retrying and caching."""

import contextlib
import functools
import io
import logging
import re
import sys
import time
from collections.abc import Iterator
from http import HTTPStatus
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers, http_stream_backoff  # type: ignore[attr-defined]
from tqdm import tqdm

from octavo.protocol.errors import StartupError

log = logging.getLogger(__name__)

_PROGRESS_EVERY_S = 3.0
_COMMIT = re.compile("[0-9a-f]{40}")
_GATED = "it is gated. Accept its terms on the hub, then set HF_TOKEN or run `hf auth login`"
# The anchor for a kind of model that has no file of a fixed name. It is fetched with the listing, and may be absent.
ANY_ANCHOR = ".gitattributes"


class NoAnchorError(StartupError):
    """The repository exists, and lacks the file that every model of its kind has."""


class Snapshot:
    """A hub model at one commit. `revision` is resolved by downloading `anchor`, or else from the cache."""

    def __init__(self, model: str, revision: str | None, anchor: str) -> None:
        self._model, self._anchor = model, anchor
        self.folder = _download_anchor(model, revision, anchor).parent
        self.commit = self.folder.name

    def download(self, name: str) -> None:
        """Downloads a file, unless the commit has none by that name. Raises if it may exist and cannot be had."""
        if self._is_absent(name):
            return
        try:
            progress = None if sys.stderr.isatty() else _logged_progress(name)
            hub.hf_hub_download(self._model, name, revision=self.commit, tqdm_class=progress)
        except Exception as error:  # the HTTP library, and so the class, differs between releases
            if self.listing is not None or not _says_absent(error):
                place = f"{self._model} into {self.folder}"
                raise StartupError(f"cannot download {name} of {place}: {_reason(error)}") from None

    def stream(self, name: str, start: int) -> Iterator[bytes]:
        """A file's bytes from `start` on, for a caller that needs only a few. They are not cached."""
        url = hub.hf_hub_url(self._model, name, revision=self.commit)
        headers = build_hf_headers() | {"Range": f"bytes={start}-", "Accept-Encoding": "identity"}
        try:
            timeout_s = hub.constants.HF_HUB_DOWNLOAD_TIMEOUT
            with http_stream_backoff("GET", url, headers=headers, timeout=timeout_s, follow_redirects=True) as reply:
                hub.hf_raise_for_status(reply)
                unwanted = 0 if reply.status_code == HTTPStatus.PARTIAL_CONTENT else start  # a mirror may send it all
                for chunk in reply.iter_bytes():
                    if len(chunk) > unwanted:
                        yield chunk[unwanted:]
                    unwanted = max(unwanted - len(chunk), 0)
        except errors.GatedRepoError:
            raise StartupError(f"cannot load {self._model}: {_GATED}") from None
        except Exception as error:
            raise StartupError(f"cannot download {name} of {self._model}: {_reason(error)}") from None

    @functools.cached_property
    def names(self) -> set[str]:
        """Those in the listing, or without one, those in the cache."""
        return self.listing or {str(path.relative_to(self.folder)) for path in self.folder.rglob("*")}

    @functools.cached_property
    def listing(self) -> set[str] | None:
        """The names of the commit's files. None if they are not cached, and the hub or its mirror gives none."""
        if (cached := self._cached_listing()) is not None or self._is_cut_off:
            return cached
        with contextlib.suppress(Exception):  # each file is then asked for by name, and a failure there is reported
            # The anchor is here already, so this fetches and caches just the listing.
            only, progress = [self._anchor], _logged_progress("")
            hub.snapshot_download(self._model, revision=self.commit, allow_patterns=only, tqdm_class=progress)
        return self._cached_listing()

    def sizes(self) -> dict[str, int]:
        """The size of each of the commit's files, or nothing if there is no listing."""
        tree = hub.get_cached_repo_tree(self._model, revision=self.commit) if self.listing else []
        return {file.path: file.size for file in tree}

    def _cached_listing(self) -> set[str] | None:
        try:
            return {file.path for file in hub.get_cached_repo_tree(self._model, revision=self.commit)}
        except errors.CachedRepoTreeNotFoundError:
            return None

    def _is_absent(self, name: str) -> bool:
        if _is_marked_absent(self._model, name, self.commit):
            return True
        return self._is_cut_off if self.listing is None else name not in self.listing

    @functools.cached_property
    def _is_cut_off(self) -> bool:
        """Whether a cache that has no listing, as other programs leave it, must be taken for the whole model."""
        if hub.is_offline_mode():
            return True
        if all(path.name == self._anchor for path in self.folder.iterdir()):
            return False  # the first download has only begun
        # The library's own retries would hold up a host with no network for minutes. One failure is not an outage.
        if not (trouble := self._probe() and self._probe()):
            return False
        log.warning("the hub does not answer (%s), so the cached files of %s are used", trouble, self._model)
        return True

    def _probe(self) -> str | None:
        try:
            hub.get_hf_file_metadata(hub.hf_hub_url(self._model, self._anchor, revision=self.commit))
        except Exception as error:
            return _reason(error)
        return None


def _download_anchor(model: str, revision: str | None, anchor: str) -> Path:
    no_anchor = NoAnchorError(f"cannot load {model}: it has no {anchor}")
    if _COMMIT.fullmatch(revision or "") and _is_marked_absent(model, anchor, revision):
        raise no_anchor  # the library would ask the hub again
    try:
        if anchor == ANY_ANCHOR:
            only, progress = [anchor], _logged_progress("")
            return Path(
                hub.snapshot_download(model, revision=revision, allow_patterns=only, tqdm_class=progress), anchor
            )
        return Path(hub.hf_hub_download(model, anchor, revision=revision))
    except errors.GatedRepoError:
        cause = _GATED
    except errors.RevisionNotFoundError:
        cause = f"it has no revision {revision!r}"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        cause = "it is neither a folder nor a hub model that you can read. A private model needs HF_TOKEN"
    except errors.LocalEntryNotFoundError as error:
        if _is_marked_absent(model, anchor, revision):
            raise no_anchor from None
        cause = f"it is not in the local cache, and the hub did not supply it ({_reason(error)})"
    except errors.EntryNotFoundError:
        raise no_anchor from None
    except Exception as error:  # such as a proxy's refusal, for which the library does not turn to the cache
        if isinstance(cached := hub.try_to_load_from_cache(model, anchor, revision=revision), str):
            return Path(cached)
        cause = f"cannot download its {anchor} into {hub.constants.HF_HUB_CACHE}: {_reason(error)}"
    raise StartupError(f"cannot load {model}: {cause}")


def _is_marked_absent(model: str, name: str, revision: str | None) -> bool:
    """Whether the cache has its mark for a file that the hub lacked."""
    return not isinstance(hub.try_to_load_from_cache(model, name, revision=revision), str | None)


def _says_absent(error: Exception) -> bool:
    """A mirror may answer with a plain 404, which the library takes for a failure to connect."""
    cause = error.__cause__
    is_plain_404 = type(cause) is errors.HfHubHTTPError and cause.response.status_code == 404
    return isinstance(error, errors.RemoteEntryNotFoundError) or is_plain_404


def _reason(error: Exception) -> str:
    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error
    return " ".join(str(cause).split()) or type(cause).__name__


def _logged_progress(name: str) -> Any:
    """Away from a terminal the library's bar shows nothing, so progress goes to the log."""

    class LoggedProgress(tqdm):  # type: ignore[misc]
        # tqdm starts its monitor thread while it holds its lock, and deadlocks if that thread collects an old bar.
        monitor_interval = 0
        due_s = 0.0  # shared, since one download may open several bars

        def __init__(self, iterable: Any = None, total: int | None = None, initial: int = 0, **_: Any) -> None:
            super().__init__(iterable, total=total, initial=initial, position=0, leave=False, file=io.StringIO())

        def display(self, msg: str | None = None, pos: int | None = None) -> None:
            if msg is None and (self.total or 0) >= 1e5 and time.monotonic() >= LoggedProgress.due_s:
                LoggedProgress.due_s = time.monotonic() + _PROGRESS_EVERY_S
                log.info("downloading %s: %.1f of %.1f MB", name, self.n / 1e6, self.total / 1e6)

    return LoggedProgress

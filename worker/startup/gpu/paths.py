"""Which of the fast paths a worker takes, given its card, its settings, and what has already failed.

A worker never falls back by itself. It names the part that it is trying, and if it then fails, crashes or hangs, the
supervisor starts the replica again without that part.
"""

import contextlib
import hashlib
import importlib.metadata
import logging
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from octavo.protocol.config.gpu_paths import PATH_WORDS, Fallback, GpuPath, Part
from octavo.protocol.config.settings import Settings, Trial
from octavo.protocol.config.tuning import Target, load_tuning
from octavo.protocol.errors import StartupError
from octavo.worker import kernels
from octavo.worker.distributed import TensorParallel
from octavo.worker.kernels import cards
from octavo.worker.kernels.accuracy import CheckError
from octavo.worker.kernels.tuned import UNTUNED, TunedTiles
from octavo.worker.startup.gpu.preflight import check_triton

log = logging.getLogger(__name__)
# Fine-tunes of one model differ in these, and share its kernels.
_NOT_SHAPES = ("token", "position", "vocab", "rope", "max_length", "label", "task")
_NAMES = ("model_type", "quant_method", "format", "type")


@dataclass(frozen=True)
class GpuOptions:
    """What a caller may decide about start-up on a GPU, beyond the settings."""

    fallbacks: Sequence[Fallback] = ()
    # Called with each part as it is tried, and with None when the attempt ends and that part is not to blame.
    note_attempt: Callable[[Part | None], None] = lambda _: None
    # Trials and tiles in place of the stored ones.
    tuning: tuple[Sequence[Trial], TunedTiles] | None = None


class GpuPaths:
    """Whether this worker uses Triton, CUDA graphs and a tuning record, and which of them to blame for a failure."""

    def __init__(self, settings: Settings, device: torch.device, options: GpuOptions) -> None:
        self._settings, self._device, self._options = settings, device, options
        self._failed = {fallback.without for fallback in options.fallbacks}
        self._on_gpu, is_recent = cards.capability(device) > 0, cards.capability(device) >= cards.AMPERE
        if self._on_gpu and not is_recent:
            log.warning("%s is older than Ampere, so it runs %s", cards.name(device), PATH_WORDS["torch"])
        self.triton = is_recent and settings.gpu_kernels != "torch" and "triton" not in self._failed
        self.graphs = self.triton and not settings.enforce_eager and "graphs" not in self._failed
        self.tuned = False
        self.tuned_trials: Sequence[Trial] = ()
        self.tiles = UNTUNED
        self.target: Target | None = None
        self.obstacles: dict[Trial, str | None] = {}

    @property
    def path(self) -> GpuPath | None:
        if not self._on_gpu:
            return None
        return "graphs" if self.graphs else "eager" if self.triton else "torch"

    def preflight(self) -> Callable[[], None]:
        """Checks that Triton works here. Call what it returns after warm-up, to report on compilations."""
        if not self.triton:
            return lambda: None
        with self.trying("triton"):
            return check_triton(self._device).finish

    def load_tuning(self, config: dict[str, Any], dtype: torch.dtype, ranks: TensorParallel) -> None:
        if not self.triton:
            return
        self.target = tuning_target(self._settings, config, self._device, dtype)
        if self._options.tuning:
            self.tuned_trials, self.tiles = self._options.tuning
        elif "tuning" not in self._failed:
            tuning = load_tuning(self.target)
            # Trials change the sizes of collectives, and ranks on other hosts have their own records.
            mark = zlib.crc32(repr(tuning and tuning.trials).encode())
            if ranks.all_reduce_min(mark, self._device) != -ranks.all_reduce_min(-mark, self._device):
                log.warning("the ranks' hosts are tuned differently, so none uses its record. Give them all the same")
            elif tuning:
                self.tuned, self.tuned_trials, self.tiles = True, tuning.trials, TunedTiles(tuning.tiles)

    @contextlib.contextmanager
    def trying(self, part: Part) -> Iterator[None]:
        """A failure in this block is blamed on that part, or on the tuning if there is one."""
        if not self.triton:
            yield
            return
        self._options.note_attempt("tuning" if self.tuned else part)
        try:
            yield
        except (StartupError, torch.OutOfMemoryError) as error:
            # Slower kernels would not mend a bad setting or a lack of memory, though graphs do take some.
            if not isinstance(error, CheckError) and (part != "graphs" or isinstance(error, StartupError)):
                self._options.note_attempt(None)
            raise
        self._options.note_attempt(None)

    def describe_rounding(self, trials: Iterable[Trial]) -> object:
        """All that decides how torch's and Triton's kernels round here. Graphs only replay them."""
        if not self._on_gpu:
            return torch.backends.cpu.get_cpu_capability()
        return cards.name(self._device), torch.version.cuda, self.triton, sorted(trials), self.tiles

    def report(self) -> None:
        if self.path:
            log.info("running %s%s", PATH_WORDS[self.path], ", tuned for this card" * self.tuned)
        for fallback in self._options.fallbacks:
            log.warning("running more slowly, %s", fallback)


def tuning_target(settings: Settings, config: dict[str, Any], device: torch.device, dtype: torch.dtype) -> Target:
    """Describes the card, the model's shapes and the software's versions, which are what a tuning is good for."""
    shapes: dict[str, int | str] = {
        **dict(_sizes(config)),
        "dtype": str(dtype).removeprefix("torch."),
        "quantize": settings.quantize or "none",
        "kv_cache_dtype": settings.kv_cache_dtype,
        "tensor_parallel": settings.tensor_parallel,
    }
    sources = sorted(Path(kernels.__file__).with_name("triton").rglob("*.py"))
    versions = {
        "torch": str(torch.__version__),
        "triton": importlib.metadata.version("triton"),
        "kernels": hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12],
    }
    return Target(cards.name(device), shapes, versions)


def _sizes(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, int | str]]:
    for key, value in config.items():
        if any(word in str(key) for word in _NOT_SHAPES):
            continue
        if isinstance(value, dict):
            yield from _sizes(value, f"{prefix}{key}.")
        elif type(value) is int or (key in _NAMES and isinstance(value, str)):
            yield f"{prefix}{key}", value
        elif (prefix, key) == ("quantization_config.", "types"):  # those of a GGUF file's tensors
            yield f"{prefix}{key}", " ".join(map(str, value))

"""What can be learnt of a model and its devices before it loads. It may wait on the hub, so it runs on a thread."""

import functools
import subprocess
import sys
import threading
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import msgspec

from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import StartupError
from octavo.protocol.host import GIB
from octavo.protocol.messages.pooling import Task
from octavo.protocol.messages.speech import SpeechTask
from octavo.protocol.pooling.reader import read_pooling
from octavo.protocol.storage.model_files import ModelFiles, hub_reference
from octavo.protocol.storage.speech_models import speech_tasks
from octavo.services.supervisor.commits import resolve_commits
from octavo.services.supervisor.models.placement import Device

# What a rank needs besides its weights and KV: its libraries, and on a GPU its context, graphs and largest step.
_CPU_OVERHEAD_BYTES, _GPU_OVERHEAD_BYTES = GIB // 2, 2 * GIB
# The smallest KV cache that is worth having, as a share of the weights.
_KV_SHARE = 0.1
# The size of rounded weights, as a share of 16-bit ones.
_ROUNDED_SHARES = {"int8": 0.55, "fp8": 0.55, "int4": 0.3}
_CARDS_PROGRAM = (
    "import json; from torch import cuda; print(json.dumps([*map(cuda.mem_get_info, range(cuda.device_count()))]))"
)
_CARDS_TIMEOUT_S = 300
_cards_lock = threading.Lock()


@dataclass(frozen=True)
class Survey:
    commits: dict[str, str]
    ranks: Counter[Device]
    # An estimate for each rank, which the workers' own measurement replaces once the model has loaded.
    least_bytes: int
    # The free and the whole memory of each card, when the first model was surveyed.
    card_bytes: list[tuple[int, int]]
    tasks: tuple[Task, ...]
    speech_tasks: tuple[SpeechTask, ...] = ()


def survey_model(settings: Settings, known_commits: dict[str, str]) -> Survey:
    commits = resolve_commits(settings, known_commits)
    with _cards_lock:
        card_bytes = _read_cards() if may_use_cards(settings) else []
    if card_bytes and (card := max(settings.all_cards)) >= len(card_bytes):
        raise StartupError(f"a rank needs GPU {card}, and {len(card_bytes)} are visible")
    files = _open(settings.model, settings.revision, commits)
    pooling, weight_bytes = read_pooling(settings, files), files.weight_bytes() / settings.ranks
    if settings.draft_model:
        weight_bytes += _open(settings.speculate, None, commits).weight_bytes()
    weight_bytes *= _ROUNDED_SHARES.get(settings.quantize or "", 1) * (1 + _KV_SHARE)
    ranks = Counter[Device](settings.all_cards if card_bytes else [None] * len(settings.all_cards))
    overhead_bytes = _GPU_OVERHEAD_BYTES if card_bytes else _CPU_OVERHEAD_BYTES
    overhead_bytes += 0 if card_bytes else int(settings.kv_offload_gb * 1e9) // len(settings.cards)
    tasks = (pooling.tasks if pooling else (), speech_tasks(settings, files))
    return Survey(commits, ranks, int(weight_bytes) + overhead_bytes, card_bytes, *tasks)


def _open(model: str, revision: str | None, commits: dict[str, str]) -> ModelFiles:
    return ModelFiles(model, commits.get(hub_reference(model, revision), revision))


def may_use_cards(settings: Settings) -> bool:
    if settings.device == "cpu" or settings.fake_workers:
        return False
    return settings.device != "auto" or any(Path("/dev").glob("nvidia[0-9]*")) or Path("/dev/dxg").exists()


@functools.cache
def _read_cards() -> list[tuple[int, int]]:
    """Asks torch in another process, since the supervisor must hold no memory on a card."""
    try:
        command = [sys.executable, "-P", "-c", _CARDS_PROGRAM]
        done = subprocess.run(command, capture_output=True, text=True, timeout=_CARDS_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        raise StartupError(f"the GPUs did not report their memory within {_CARDS_TIMEOUT_S} s") from None
    if done.returncode:
        raise StartupError(f"cannot read the GPUs' memory: {done.stderr.strip()[-500:]}")
    return msgspec.json.decode(done.stdout.splitlines()[-1], type=list[tuple[int, int]])

"""Engines that keep pages beyond the device."""

from pathlib import Path

import torch

from octavo.worker.offload.files import SUBFOLDER
from support.engine import Engine


def page_files(folder):
    return sorted(Path(folder, SUBFOLDER).glob("*.kv"))


def finish_writes(engine):
    engine.finish()
    engine.runner.page_store.folder.finish_writes(60)


def restarted(engine):
    """A new scheduler for the same runner, whose device has lost every page."""
    finish_writes(engine)
    for cache in engine.runner.kv_cache.tensors:
        cache.view(torch.uint8).fill_(0xFF)
    fresh = Engine(engine.runner, engine.capacity)
    fresh.run_folder = engine.run_folder
    return fresh


def answer(outcome):
    """All that a request gave, to the last bit."""
    return outcome.endings, outcome.seqs, outcome.scores, outcome.beam_scores

"""Makes a CPU take the GPU's path: Triton's interpreter runs the kernels, and `support.graphs` the graphs."""

import os
import textwrap
from pathlib import Path

import torch

from octavo.worker.graphs import cuda
from octavo.worker.kernels import cards, choice
from octavo.worker.kv_cache import KVCache
from octavo.worker.loader import layouts
from octavo.worker.loader.matrices import DenseMatrix
from octavo.worker.startup import startup, warmup
from octavo.worker.startup.gpu import checks, dummy_requests
from support.graphs import capture
from support.triton_kernels import reference_varlen, triton_kernels

NAME = "Interpreter"


def stand_in(patch, capability=89, checked=True):
    """Patches this process to act as a card. It leaves out warm-up, which is slow and which the dry run covers."""
    triton_kernels()
    from octavo.worker.kernels.triton import flash

    allocate = KVCache.allocate

    def allocate_stale(kv_cache, *arguments):
        allocate(kv_cache, *arguments)
        for cache in kv_cache.tensors:  # a card's memory is left as found
            cache.view(torch.uint8).fill_(0xFF)

    patch.setattr(KVCache, "allocate", allocate_stale)
    patch.setattr(cards, "capability", lambda _: capability)
    patch.setattr(cards, "name", lambda _: NAME)
    patch.setattr(cards, "memory_bytes", lambda _: 24 << 30)
    patch.setattr(flash, "from_torch", reference_varlen)
    patch.setattr(startup, "choose_library", lambda *_: None)
    patch.setattr(layouts, "matrix_class", lambda *_: DenseMatrix)
    patch.setattr(cuda, "cuda_capture", lambda: capture)
    patch.setattr(warmup, "run_each_path", lambda *_: None)
    patch.setattr(choice, "CHECKED_ROWS", ((1, 40), (5, 9)))
    patch.setattr(dummy_requests, "_LONG_PROMPT_TOKENS", 18)
    if not checked:
        patch.setattr(checks, "check_kernels", lambda *_: None)
        patch.setattr(checks, "check_graphs", lambda *_: None)


def in_workers(folder, sabotage="", capability=89):
    """The environment in which every worker stands in for a card, and then runs `sabotage`."""
    code = f"""
        import sys
        if any(word.startswith("octavo.worker") for word in sys.orig_argv):
            from octavo.protocol.actor import importing
            with importing():
                import pytest
                from support.card import stand_in
                stand_in(patch := pytest.MonkeyPatch(), {capability})
    """
    (folder / "sitecustomize.py").write_text(textwrap.dedent(code) + textwrap.indent(textwrap.dedent(sabotage), "    "))
    return {"PYTHONPATH": os.pathsep.join([str(folder), str(Path(__file__).parents[1])]), "TRITON_INTERPRET": "1"}

"""Every set of kernels that this machine can run."""

import torch

from octavo.worker.kernels import reference
from octavo.worker.kernels.cpu.kernels import cpu_kernels
from octavo.worker.kernels.cpu.launcher import Launcher
from octavo.worker.kernels.cpu.library import open_library, runnable_builds
from support import arm
from support.triton_kernels import DEVICE, HALF_TYPES, triton_kernels

# With a card, the kernels' tests keep their tensors on it.
BUILDS = [] if DEVICE.type != "cpu" else arm.EMULATED if arm.IN_FULL else runnable_builds()
BACK_ENDS = ["reference", "triton", *BUILDS]
# Each back end with the types that it takes.
FAST_TYPED = [*(("triton", dtype) for dtype in HALF_TYPES), *((name, torch.float32) for name in BACK_ENDS[1:])]


def threaded_library(build):
    (library := open_library(build)).use_threads(3)
    return library


def kernels_named(name):
    if name in ("reference", "triton"):
        return reference.KERNELS if name == "reference" else triton_kernels()
    return cpu_kernels(Launcher(threaded_library(name)))

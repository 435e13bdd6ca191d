"""Every set of kernels that this machine can run."""

import torch

from octavo.worker.kernels import twins
from octavo.worker.kernels.native.calls import native_kernels
from octavo.worker.kernels.native.library import open_library, runnable_builds
from support.fused import DEVICE, HALF_TYPES, fused_kernels

# With a card, the kernels' tests keep their tensors on it.
BUILDS = runnable_builds() if DEVICE.type == "cpu" else []
BACK_ENDS = ["twin", "fused", *BUILDS]
# Each back end with the types that it takes.
FAST_TYPED = [*(("fused", dtype) for dtype in HALF_TYPES), *((name, torch.float32) for name in BACK_ENDS[1:])]


def threaded_library(build):
    (library := open_library(build)).call("use_threads", 3)
    return library


def kernels_named(name):
    if name in BUILDS:
        return native_kernels(threaded_library(name))
    return twins.KERNELS if name == "twin" else fused_kernels()

"""Chooses how the weights lie in memory, for the kernels that will read them."""

import logging

import torch

from octavo.protocol.config.settings import Settings
from octavo.worker.kernels import cards, choice
from octavo.worker.kernels.cpu.library import Library
from octavo.worker.kernels.trials import is_wanted
from octavo.worker.loader.layouts import Fp8Layout, Int4Layout, Layout, PanelLayout
from octavo.worker.startup.gpu.paths import GpuPaths
from octavo.worker.startup.model_config import ModelSource

log = logging.getLogger(__name__)


def choose_layout(
    settings: Settings,
    source: ModelSource,
    device: torch.device,
    dtype: torch.dtype,
    library: Library | None,
    paths: GpuPaths,
) -> Layout:
    if library:
        return PanelLayout(library, dtype, int8_inputs=settings.dtype != "float32")
    if settings.quantize == "fp8" and not source.quant_config:
        with paths.trying("triton"):
            if paths.path == "torch":
                log.info("fp8 is for the weights only: FP8 matmuls need the Triton kernels")
            elif choice.multiplies_in_fp8(device, dtype):
                return Fp8Layout(device, dtype)
    if is_wanted("matmuls", settings, paths.tuned_trials) and cards.capability(device) == cards.HOPPER:
        return Int4Layout(device, dtype)
    return Layout(device, dtype)

"""Chooses a rank's device and dtype, and copies small arrays to and from the device without waiting for it."""

import contextlib
import logging
import mmap
import os
import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import StartupError

log = logging.getLogger(__name__)

_NVIDIA_PCI_VENDOR, _PCI_DISPLAY_CLASS = "0x10de", "0x03"
# torch's warning about an old driver, and the oldest driver that each major version of CUDA runs on.
_OLD_DRIVER = re.compile(r"driver on your system is too old \(found version (\d+)\)")
_FIRST_DRIVERS = {"12": 525, "13": 580}


def choose_device(settings: Settings, rank: int, root: Path = Path("/")) -> torch.device:
    if settings.device == "cpu":
        return torch.device("cpu")
    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return _open_card(settings.cards[rank])
    if torch.version.cuda is None:
        cause = f"torch {torch.__version__} is a build without CUDA"
    else:
        cause = str(complaints[0].message) if complaints else "CUDA finds no usable card or driver"
    remedy = "Mend that, or pass --device cpu"
    if torch.version.cuda and (old := _OLD_DRIVER.search(cause)):
        major, found = torch.version.cuda.partition(".")[0], int(old[1])
        needed = f"driver {_FIRST_DRIVERS[major]} or newer" if major in _FIRST_DRIVERS else "a newer driver"
        cause = (
            f"the NVIDIA driver supports CUDA {found // 1000}.{found % 1000 // 10}, and torch {torch.__version__} is "
            f"built for CUDA {torch.version.cuda}, which needs {needed}"
        )
        remedy = f"Update the driver, or install a build of torch for CUDA {found // 1000}, or pass --device cpu"
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if settings.device != "auto" or (not hidden and any(root.glob("dev/nvidia[0-9]*"))):
        raise StartupError(f"cannot use the GPU: {cause}. {remedy}")
    if not hidden and _has_card_on_bus(root):
        log.warning("running on the CPU: this host has an NVIDIA card, but no driver exposes it here (%s)", cause)
    return torch.device("cpu")


def _has_card_on_bus(root: Path) -> bool:
    return any(
        vendor.read_text().strip() == _NVIDIA_PCI_VENDOR
        and vendor.with_name("class").read_text().startswith(_PCI_DISPLAY_CLASS)
        for vendor in root.glob("sys/bus/pci/devices/*/vendor")
    )


def _open_card(index: int) -> torch.device:
    if index >= (count := torch.cuda.device_count()):
        raise StartupError(
            f"a rank needs GPU {index}, and {count} are visible. Lower --tensor-parallel, --pipeline-parallel or "
            "--replicas, or set --device"
        )
    device = torch.device("cuda", index)
    try:
        torch.cuda.set_device(device)
        torch.ones(1, device=device).add_(1).item()
    except RuntimeError as error:
        raise StartupError(f"GPU {index} cannot run torch {torch.__version__}: {error}") from None
    return device


def choose_dtype(
    settings: Settings, config: dict[str, Any], device: torch.device, overflows_float16: bool = False
) -> torch.dtype:
    if settings.dtype == "float16" and overflows_float16:
        raise StartupError(f"{config['model_type']} models overflow float16. Use --dtype bfloat16 or float32")
    if settings.dtype != "auto":
        dtype: torch.dtype = getattr(torch, settings.dtype)
        return dtype
    if device.type == "cpu":
        return torch.float32
    if torch.cuda.get_device_capability(device) < (8, 0):  # it has no bfloat16
        return torch.float32 if overflows_float16 else torch.float16
    stored = config.get("dtype") or config.get("torch_dtype")
    return torch.float16 if stored == "float16" and not overflows_float16 else torch.bfloat16


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    """Copies to the device without waiting. torch does not reuse the pinned memory until the copy is done."""
    host = torch.from_numpy(np.array(values))
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host


def download(values: Tensor) -> Tensor:
    """Starts a copy to the host. It may be read once a `DeviceEvent` made after it has completed."""
    host = torch.empty(values.shape, dtype=values.dtype, pin_memory=values.is_cuda)
    return host.copy_(values, non_blocking=True)


class DeviceEvent:
    """A CUDA event, recorded when it is made. On a CPU it is always complete."""

    def __init__(self, device: torch.device) -> None:
        self._event = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def query(self) -> bool:
        return self._event is None or bool(self._event.query())

    def wait(self) -> None:
        """Makes later work on the current stream wait for it. The host does not."""
        if self._event is not None:
            self._event.wait()

    def synchronize(self) -> None:
        if self._event is not None:
            self._event.synchronize()


def download_now(values: Tensor) -> Tensor:
    """Copies to the host, and waits for all the work that is queued."""
    host = download(values)
    DeviceEvent(values.device).synchronize()
    return host


def huge_page_zeros(size_bytes: int) -> Tensor:
    """Allocates host memory for weights or KV. Huge pages reduce TLB misses, and take memory only once touched."""
    region = mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # only Linux has them, and not always
        region.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(region, dtype=torch.uint8)

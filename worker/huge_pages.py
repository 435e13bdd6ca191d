"""Host memory for what every CPU step streams through, which small pages would slow with misses of the TLB."""

import contextlib
import mmap

import torch
from torch import Tensor


def zeros(size_bytes: int) -> Tensor:
    """Bytes that take memory only once they are touched."""
    region = mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # only Linux has them, and not always
        region.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(region, dtype=torch.uint8)

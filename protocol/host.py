"""The cores and memory that this process may really use, which in a container are not the host's."""

import ctypes
import math
import mmap
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import psutil

GIB = 1 << 30
# From glibc's malloc.h and its manual.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _MOST_MMAP_THRESHOLD_BYTES = -1, -3, 32 << 20


def _cgroup_folders(controller: str, root: Path = Path("/")) -> Iterator[Path]:
    """This process's cgroup and its ancestors, in versions 1 and 2. Any of them can hold the binding limit."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / folder for folder in (own, *own.parents))


def _read_numbers(*paths: Path) -> list[int]:
    """The numbers in these files, or none if one is missing or says "max"."""
    try:
        return [int(word) for path in paths for word in path.read_text().split()]
    except (OSError, ValueError):
        return []


def usable_cores(root: Path = Path("/")) -> int:
    """The least of the physical cores, the affinity mask and the cgroup's quota."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    for folder in _cgroup_folders("cpu", root):
        quota = _read_numbers(folder / "cpu.max") or _read_numbers(
            folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us"
        )
        if len(quota) == 2 and quota[0] > 0:
            cores = min(cores, math.floor(quota[0] / quota[1]))
    return max(cores, 1)


def limit_threads(ranks: int, beside_other_models: bool = False) -> None:
    """Divides the cores among the ranks, unless the operator has set OMP_NUM_THREADS. Call it before torch loads."""
    os.environ.setdefault("OMP_NUM_THREADS", str(max(usable_cores() // ranks, 1)))
    if beside_other_models:  # torch's threads would spin while the weights load, on cores that the others need
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def free_bytes(root: Path = Path("/")) -> int:
    free = psutil.virtual_memory().available
    for folder in _cgroup_folders("memory", root):
        for limit_file, stat in (("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss")):
            if limit := _read_numbers(folder / limit_file):
                # Only anonymous memory counts as used: the kernel gives cached files back under pressure.
                stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                free = min(free, limit[0] - int(stats.get(stat, 0)))
    return free


def huge_mapped_bytes() -> int | None:
    """How much of its files this process has mapped with huge pages, or None if even its own memory gets none."""
    try:
        if "[never]" in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text():
            return None
        return 1024 * sum(map(int, re.findall(r"PmdMapped: +(\d+)", Path("/proc/self/smaps_rollup").read_text())))
    except OSError:
        return None


def drop_mapped_pages(paths: Iterable[Path]) -> None:
    """Takes what has been read of these mapped files out of the resident memory. It comes back if it is read again."""
    if sys.platform != "linux":
        return
    names, advise = {str(path.resolve()) for path in paths}, ctypes.CDLL(None).madvise
    for region in psutil.Process().memory_maps(grouped=False):
        if region.path in names and not region.anonymous + region.swap:  # what was written to it would be lost
            start, stop = (int(one, 16) for one in region.addr.split("-"))
            advise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_DONTNEED)


def private_bytes(pid: int) -> int:
    """The memory that would be free if the process ended, or 0 if it has."""
    try:
        memory = psutil.Process(pid).memory_info()
    except psutil.Error:
        return 0
    return int(memory.rss - getattr(memory, "shared", 0))


def keep_freed_memory(most_bytes: int) -> None:
    """Makes glibc keep large blocks for the next allocation, which then takes no page faults."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_TRIM_THRESHOLD, most_bytes)
        mallopt(_M_MMAP_THRESHOLD, _MOST_MMAP_THRESHOLD_BYTES)


def return_freed_memory() -> None:
    """Makes glibc give back the memory that loading freed, which it would otherwise keep."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)

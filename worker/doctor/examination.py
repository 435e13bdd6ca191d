"""Finds this machine's devices and their back ends, and checks every kernel of each against its reference."""

import importlib.metadata
import os
import platform
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil
import torch

from octavo.protocol.config.gpu_paths import PATH_WORDS
from octavo.protocol.config.settings import parse_settings
from octavo.protocol.errors import StartupError
from octavo.protocol.messages.diagnosis import GRAPHS, TRITON, Answer, Check, Device, Examine, Fault, Trying, Versions
from octavo.worker.device import choose_device, choose_dtype
from octavo.worker.doctor import kv_cache, latent, layers, optional, panels, recurrent, selection
from octavo.worker.kernels import cards, reference
from octavo.worker.kernels.accuracy import CheckError, Comparison, compare
from octavo.worker.kernels.cpu.kernels import cpu_kernels
from octavo.worker.kernels.cpu.launcher import Launcher
from octavo.worker.kernels.cpu.library import Library, open_library, runnable_builds
from octavo.worker.kernels.interface import Kernels
from octavo.worker.loader.layouts import PanelLayout
from octavo.worker.startup.gpu.preflight import check_triton

_CPU = torch.device("cpu")
_PACKAGES = ("octavo", "torch", "triton", "flash-attn", "transformers", "tokenizers", "pyzmq")


def examine(question: Examine) -> Iterator[Answer]:
    listed = question.device.partition(":")[2]
    ranks = listed.count(",") + 1 if listed else max(torch.cuda.device_count(), 1)
    given = {"device": question.device, "dtype": question.dtype, "tensor_parallel": ranks}
    settings = parse_settings({"model": "none", **given})
    yield Versions(_versions())
    for rank in range(ranks):
        try:
            device = choose_device(settings, rank)
        except StartupError as error:
            yield Fault(str(error))
            continue
        if cards.capability(device):
            yield from _examine_card(device, choose_dtype(settings, {}, device))
        elif question.dtype != "auto" and not _interprets():
            raise StartupError("--dtype would have no effect, since a CPU's kernels are checked in every format")
    if question.device in ("auto", "cpu"):
        yield from _examine_cpu()
        if _interprets():  # it computes with numpy, which has no bfloat16
            dtype = torch.float16 if question.dtype == "auto" else choose_dtype(settings, {}, _CPU)
            yield from _examine_triton(_CPU, dtype)


def kernel_comparisons(kernels: Kernels, layout: PanelLayout | None = None) -> Iterator[Comparison]:
    """A comparison for each case in which the back end has a kernel of its own."""
    with_weights = (*layers.expert_cases(layout), *latent.cases(layout))
    for fields, name, case in (*layers.CASES, *with_weights, *recurrent.CASES, *selection.CASES):
        if any(getattr(kernels, field) is not getattr(reference.KERNELS, field) for field in fields):
            yield layers.against_reference(name, case, kernels)


def cpu_comparisons(library: Library) -> list[Comparison]:
    """Every check of one build of the C++ kernels."""
    kernels, layout = cpu_kernels(Launcher(library)), PanelLayout(library, torch.float32, False)
    return [*kernel_comparisons(kernels, layout), *panels.comparisons(library), *kv_cache.comparisons(kernels)]


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    lines = info.read_text().splitlines() if (info := Path("/proc/cpuinfo")).exists() else []
    return next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())


def _interprets() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def _versions() -> dict[str, str | None]:
    versions: dict[str, str | None] = {"python": platform.python_version()}
    for package in _PACKAGES:
        versions[package] = next((one.version for one in importlib.metadata.distributions(name=package)), None)
    versions["cuda"] = torch.version.cuda
    if torch.cuda.is_available():
        versions["cudnn"] = str(torch.backends.cudnn.version())
        versions["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    if (driver := Path("/sys/module/nvidia/version")).exists():
        versions["nvidia driver"] = driver.read_text().strip()
    return versions


def _run(
    comparisons: Iterable[Comparison], device: torch.device, dtype: torch.dtype, back_end: str
) -> Iterator[Trying | Check]:
    for comparison in comparisons:
        yield Trying(str(device), back_end, comparison.name)
        yield Check(str(device), back_end, comparison.name, *compare(comparison, device, dtype))


def _examine_cpu() -> Iterator[Answer]:
    builds, threads = runnable_builds(), torch.get_num_threads()
    kernels = "torch, since Octavo was installed without a C++ compiler"
    if builds:
        best = open_library(builds[0])
        kernels = (
            best.name + " + VNNI" * (best.has_int8_dots and best.name == "avx512") + " + BF16" * best.has_bfloat16_dots
        )
    back_ends = {"kernels": kernels, "threads": str(threads)}
    yield Device("cpu", device_name(_CPU), psutil.virtual_memory().total, back_ends)
    torch.set_num_threads(1)  # torch's thread pool would compete with the library's
    for library in map(open_library, builds):
        library.use_threads(threads)
        yield from _run(cpu_comparisons(library), _CPU, torch.float32, library.name)


def _examine_card(device: torch.device, dtype: torch.dtype) -> Iterator[Answer]:
    name = f"{cards.name(device)} (sm_{cards.capability(device)})"
    described = partial(Device, str(device), name, cards.memory_bytes(device))
    if cards.capability(device) < cards.AMPERE:
        yield described({"kernels": f"{PATH_WORDS['torch']}, since the card is older than Ampere"})
        return
    yield described({"kernels": PATH_WORDS["graphs"], "matmuls": "cuBLAS"})  # now, since a check may end this process
    prefill = "Triton"
    for answer in _examine_triton(device, dtype):
        yield answer
        if isinstance(answer, Check) and answer.case == "prefill" and not answer.fault and prefill == "Triton":
            prefill = answer.back_end.partition(",")[0]
    yield described({"prefill attention": prefill})


def _examine_triton(device: torch.device, dtype: torch.dtype) -> Iterator[Answer]:
    typed = str(dtype).removeprefix("torch.")
    yield Trying(str(device), f"{TRITON}, {typed}", "a trivial kernel")
    try:
        check_triton(device)
    except CheckError as error:
        yield Check(str(device), f"{TRITON}, {typed}", "a trivial kernel", None, None, str(error))
        return
    from octavo.worker.kernels import triton
    from octavo.worker.kernels.triton import flash

    usual = triton.kernels()
    yield from _run(kernel_comparisons(usual), device, dtype, f"{TRITON}, {typed}")
    if cards.capability(device):
        yield from _run([layers.graph_comparison(usual)], device, dtype, f"{GRAPHS}, {typed}")
    for name, varlen in flash.implementations(layers.GROUPED, dtype).items() if device.type == "cuda" else ():
        kernels = replace(usual, plan_attention=partial(flash.FlashPrefill, varlen))
        prefill = layers.against_reference("prefill", partial(layers.attend, layers.GROUPED), kernels)
        yield from _run([prefill], device, dtype, f"{name}, {typed}")
    # These come last, since a CUDA fault would spoil every check after it.
    for option, comparisons in optional.comparisons(usual, device, dtype):
        yield from _run(comparisons, device, dtype, f"{option}, {typed}")

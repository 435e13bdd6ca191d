"""Measures a device's memory bandwidth and FLOPS. Each rate is the best of several methods, so that it is a ceiling."""

import contextlib
import time
import warnings
from collections.abc import Callable
from functools import partial

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from octavo.protocol import host
from octavo.worker.kernels.cpu.kernels import multiply_panels
from octavo.worker.kernels.cpu.launcher import Launcher
from octavo.worker.kernels.cpu.library import Library
from octavo.worker.kernels.cpu.panels import Packer
from octavo.worker.kernels.reference.fp8 import round_rows
from octavo.worker.quantization.codes import pack
from octavo.worker.quantization.rounding import ROUNDINGS

# An amount of work, in bytes or FLOPs, and the function that does it.
Workload = tuple[int, Callable[[], object]]

_TIMED_S, _FEWEST_RUNS = 0.1, 3
_CARD_CALLS = 10
# Several times any cache.
_CARD_READ_BYTES, _CPU_READ_BYTES, _CPU_READ_BYTES_PER_CORE = 4 << 30, 256 << 20, 32 << 20
_CARD_MATMUL_SIZE, _CPU_MATMUL_SHAPE = 8192, (512, 1024)
_HEADS, _TOKENS, _HEAD_DIM = 32, 4096, 128


def _rate(workload: Workload, device: torch.device) -> float:
    """Work per second. On a GPU each timed run makes several calls, to hide the cost of launching."""
    (amount, work), calls = workload, _CARD_CALLS if device.type == "cuda" else 1
    times_s: list[float] = []
    while len(times_s) <= _FEWEST_RUNS or sum(times_s[1:]) < _TIMED_S:
        began_s = time.perf_counter()
        for _ in range(calls):
            work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times_s.append(time.perf_counter() - began_s)
    return calls * amount / min(times_s[1:])


def card_rates(device: torch.device, dtype: torch.dtype, in_fp8: bool) -> tuple[float, float, float]:
    """Returns the bytes read, the matmul FLOPs and the causal attention FLOPs, each per second."""
    random = partial(torch.randn, device=device, dtype=dtype)  # zeros draw less power, and so run faster
    size_bytes, size = min(_CARD_READ_BYTES, torch.cuda.mem_get_info(device)[0] // 2), _CARD_MATMUL_SIZE
    data = random(size_bytes // dtype.itemsize // size // 2 * 2, size)
    source, target = data.chunk(2)
    reads = (data.sum, partial(functional.linear, random(1, size), data), partial(target.copy_, source))
    matmul: Workload = (2 * size**3, partial(functional.linear, random(size, size), random(size, size)))
    if in_fp8:
        (x, x_scales), (weight, scales) = round_rows(random(size, size)), round_rows(random(size, size))
        matmul = (matmul[0], partial(torch._scaled_mm, x, weight.T, x_scales, scales.T, out_dtype=torch.bfloat16))
    q, k, v = random(3, 2, _HEADS, _TOKENS, _HEAD_DIM)
    attend = partial(functional.scaled_dot_product_attention, q, k, v, is_causal=True)
    attention_rates = []
    for back_end in (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION):
        with sdpa_kernel(back_end), contextlib.suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
            attention_rates.append(_rate((4 * _HEADS * _TOKENS**2 * _HEAD_DIM, attend), device))
    matmul_rate = _rate(matmul, device)
    read_rate = max(_rate((data.nbytes, read), device) for read in reads)
    return read_rate, matmul_rate, max(attention_rates, default=matmul_rate)


def cpu_read_rate(library: Library | None, threads: int) -> float:
    """The bytes a second at which torch sums floats or the library multiplies by them, whichever is quicker."""
    cpu, width = torch.device("cpu"), _CPU_MATMUL_SHAPE[1]
    size_bytes = min(max(_CPU_READ_BYTES, threads * _CPU_READ_BYTES_PER_CORE), host.free_bytes() // 4)
    rows = torch.ones(size_bytes // 4 // width, width)
    workloads: list[Workload] = [(rows.nbytes, rows.sum)]
    if library:
        library.use_threads(threads)
        panels = Packer(library).floats(rows, len(rows), torch.float32)
        workloads.append((rows.nbytes, partial(multiply_panels, Launcher(library), rows[:1], panels)))
    return max(_rate(one, cpu) for one in workloads)


def cpu_rates(library: Library | None, dtype: torch.dtype, quantize: str | None) -> tuple[float, float, float]:
    """Returns the same rates as `card_rates`. Attention is assumed to run at the rate of a matmul in its dtype."""
    cpu, threads = torch.device("cpu"), torch.get_num_threads()
    (tokens, width), flops = _CPU_MATMUL_SHAPE, 2 * _CPU_MATMUL_SHAPE[0] * _CPU_MATMUL_SHAPE[1] ** 2 * threads
    x, weight = torch.randn(tokens, width), torch.randn(threads * width, width)
    typed = (x, weight) if library else (x.to(dtype), weight.to(dtype))
    plain_rate, read_rate = _rate((flops, partial(functional.linear, *typed)), cpu), cpu_read_rate(library, threads)
    if library is None:
        return read_rate, plain_rate, plain_rate
    torch.set_num_threads(1)
    packer = Packer(library)
    wide = packer.floats(weight, len(weight), torch.float32)
    narrow = packer.floats(weight, len(weight), dtype, narrow_inputs=True)
    if quantize in ("int8", "int4"):
        narrow = packer.codes(pack([ROUNDINGS[quantize](weight, cpu)])[0], narrow_inputs=True)
    wide_rate, narrow_rate = (
        _rate((flops, partial(multiply_panels, Launcher(library), x, one)), cpu) for one in (wide, narrow)
    )
    plain_rate = max(plain_rate, wide_rate)
    return read_rate, max(plain_rate, narrow_rate), plain_rate

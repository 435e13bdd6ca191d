"""A benchmark's results, as JSON and as table rows."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import msgspec

from octavo.protocol.errors import OctavoError

# These tables are printed a row at a time, so their columns' widths are fixed.
MEASUREMENT_WIDTHS, POINT_WIDTHS = (48, 10), (10, 8, 6, 9, 28, 24)
POINT_HEADER = ["requests/s", "requests", "failed", "tokens/s", "first token ms (p50/p90/p99)"]
POINT_HEADER += ["each later token ms", "whole request ms"]


class Percentiles(msgspec.Struct):
    p50: float
    p90: float
    p99: float


def percentiles_ms(times_s: list[float]) -> Percentiles | None:
    """The percentiles by nearest rank, or None without samples."""
    ordered = sorted(times_s)
    if not ordered:
        return None
    return Percentiles(*(round(1000 * ordered[(len(ordered) * share - 1) // 100], 2) for share in (50, 90, 99)))


class WorkloadResult(msgspec.Struct):
    workload: str
    requests: int
    tokens: int
    wall_s: float
    tokens_per_s: float
    first_token_ms: Percentiles | None
    inter_token_ms: Percentiles | None
    # Over all the deployment's processes.
    peak_resident_bytes: int
    # The most that any one rank has reserved on its GPU.
    peak_device_bytes: int | None = None
    limit_tokens_per_s: float | None = None
    share_of_limit: float | None = None
    # How many of the generated tokens were accepted draft tokens.
    accepted_tokens: int = 0


class DeviceRates(msgspec.Struct):
    name: str
    bytes_per_s: int
    matmul_flops_per_s: int
    attention_flops_per_s: int

    def __str__(self) -> str:
        return (
            f"{self.name}: reads {self.bytes_per_s / 1e9:,.1f} GB/s; multiplies at {self.matmul_flops_per_s / 1e9:,.0f}"
            f" and attends at {self.attention_flops_per_s / 1e9:,.0f} GFLOP/s"
        )


class Benchmark(msgspec.Struct):
    model: str
    via: str
    startup_s: float
    # Over all ranks.
    weight_bytes: int
    workloads: list[WorkloadResult]
    kv_cache_tokens: int = 0
    device: DeviceRates | None = None
    speculate: str = "off"


class Point(msgspec.Struct):
    # Requests a second, or None if all arrived at once.
    rate: float | None
    requests: int
    failed: int
    tokens: int
    wall_s: float
    tokens_per_s: float
    first_token_ms: Percentiles | None
    # Each request's mean, after its first token.
    per_token_ms: Percentiles | None
    request_ms: Percentiles | None


class Curve(msgspec.Struct):
    """Latency and throughput at each request rate."""

    server: str
    model: str
    workload: str
    points: list[Point] = []
    # Caveats for whoever reads the results.
    notes: list[str] = []
    format: Literal[1] = 1


class Measurement(msgspec.Struct):
    """One result of `--control-plane`."""

    what: str
    value: float
    unit: str


Measured = Benchmark | Curve | list[Measurement]


def as_json(measured: Measured) -> str:
    return msgspec.json.format(msgspec.json.encode(measured)).decode()


def read_curve(path: Path) -> Curve:
    """Reads an earlier `--output`. A shell's redirection may have saved it with a byte-order mark, or in UTF-16."""
    try:
        return msgspec.json.decode((data := path.read_bytes()).decode(json.detect_encoding(data)), type=Curve)
    except (ValueError, RecursionError) as error:
        raise OctavoError(f"{path} is not the JSON of a run with --rate or --url: {error}") from None


def speculation_note(speculate: str, workloads: Sequence[WorkloadResult] = ()) -> str:
    if speculate == "off":
        return "speculative decoding is off, since a model that ignores EOS may loop. --speculate auto turns it on"
    counts = "".join(f"; {one.workload} had {one.accepted_tokens:,} accepted draft tokens" for one in workloads)
    return f"--speculate is {speculate}, which inflates the results if the model loops{counts}"


def _percentiles_cell(times: Percentiles | None) -> str:
    return f"{times.p50:.1f} / {times.p90:.1f} / {times.p99:.1f}" if times else "-"


def measurement_row(measurement: Measurement) -> list[str]:
    return [measurement.what, f"{measurement.value:,}", measurement.unit]


def point_row(point: Point) -> list[str]:
    counts = [f"{point.rate:g}" if point.rate else "at once", str(point.requests), str(point.failed)]
    latencies = map(_percentiles_cell, (point.first_token_ms, point.per_token_ms, point.request_ms))
    return [*counts, f"{point.tokens_per_s:,.1f}", *latencies]


def as_rows(benchmark: Benchmark) -> list[list[str]]:
    header = ["workload", "tokens/s", "share of the limit", "first token ms (p50/p90/p99)", "inter-token ms"]
    rows = [[*header, "peak host GB", "peak GPU GB"]]
    for one in benchmark.workloads:
        share = f"{one.share_of_limit:.0%} of {one.limit_tokens_per_s:,}" if one.limit_tokens_per_s else "-"
        latencies = map(_percentiles_cell, (one.first_token_ms, one.inter_token_ms))
        sizes = (f"{size / 1e9:.2f}" if size else "-" for size in (one.peak_resident_bytes, one.peak_device_bytes))
        rows.append([one.workload, f"{one.tokens_per_s:,.1f}", share, *latencies, *sizes])
    return rows

"""A benchmark's figures, and their two printed forms."""

import msgspec


class Percentiles(msgspec.Struct):
    p50: float
    p90: float
    p99: float


def percentiles_ms(times_s: list[float]) -> Percentiles | None:
    """By nearest rank."""
    ordered = sorted(times_s)
    if not ordered:
        return None
    return Percentiles(*(round(1000 * ordered[(len(ordered) * share - 1) // 100], 2) for share in (50, 90, 99)))


class Figures(msgspec.Struct):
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


class Benchmark(msgspec.Struct):
    model: str
    via: str
    startup_s: float
    # Over all ranks.
    weight_bytes: int
    workloads: list[Figures]


class Figure(msgspec.Struct):
    """One of the control plane's."""

    what: str
    value: float
    unit: str


def as_json(benchmark: Benchmark | list[Figure]) -> str:
    return msgspec.json.format(msgspec.json.encode(benchmark)).decode()


def as_rows(benchmark: Benchmark | list[Figure]) -> list[list[str]]:
    if isinstance(benchmark, list):
        return [[figure.what, f"{figure.value:,}", figure.unit] for figure in benchmark]

    def spread(times: Percentiles | None) -> str:
        return f"{times.p50:.1f} / {times.p90:.1f} / {times.p99:.1f}" if times else "-"

    def gigabytes(size_bytes: int | None) -> str:
        return f"{size_bytes / 1e9:.2f}" if size_bytes else "-"

    header = ["workload", "tokens/s", "first token ms (p50/p90/p99)", "inter-token ms", "peak host GB", "peak GPU GB"]
    return [header] + [
        [
            figures.workload,
            f"{figures.tokens_per_s:,.1f}",
            spread(figures.first_token_ms),
            spread(figures.inter_token_ms),
            gigabytes(figures.peak_resident_bytes),
            gigabytes(figures.peak_device_bytes),
        ]
        for figures in benchmark.workloads
    ]

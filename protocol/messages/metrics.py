"""Running totals about requests. The tokenizer keeps them, since every client's requests pass through it."""

import bisect
from typing import Any

import msgspec

SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)
TOKENS = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000, 10_000, 20_000, 50_000, 100_000)
STEP_TOKENS = (1, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16_384)


class Histogram(msgspec.Struct, array_like=True):
    bounds: tuple[float, ...]
    # One count for each bound, and a last one for values above them all.
    counts: list[int]
    total: float = 0.0

    def add(self, value: float, times: int = 1) -> None:
        self.counts[bisect.bisect_left(self.bounds, value)] += times
        self.total += value * times


def empty_histogram(bounds: tuple[float, ...]) -> Histogram:
    return Histogram(bounds, [0] * (len(bounds) + 1))


def _empty(bounds: tuple[float, ...]) -> Any:
    return msgspec.field(default_factory=lambda: empty_histogram(bounds))


class RequestMetrics(msgspec.Struct):
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    # Ended requests by outcome: "stop", "length", "abort", or an error's kind.
    endings: dict[str, int] = {}
    first_token_s: Histogram = _empty(SECONDS)
    inter_token_s: Histogram = _empty(SECONDS)
    queued_s: Histogram = _empty(SECONDS)
    request_s: Histogram = _empty(SECONDS)
    request_prompt_tokens: Histogram = _empty(TOKENS)
    request_generated_tokens: Histogram = _empty(TOKENS)
    longest_generation: Histogram = _empty(TOKENS)
    prefill_s: Histogram = _empty(SECONDS)
    decode_s: Histogram = _empty(SECONDS)
    inference_s: Histogram = _empty(SECONDS)
    output_token_s: Histogram = _empty(SECONDS)
    # These two are no totals: they count the requests that are open now, by their adapter's name.
    waiting_adapters: dict[str, int] = {}
    running_adapters: dict[str, int] = {}

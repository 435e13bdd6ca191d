"""What the gateways count by themselves, since no tokenizer sees it."""

import itertools
from collections.abc import Iterator

import msgspec
from prometheus_client.core import HistogramMetricFamily, Metric, UnknownMetricFamily

from octavo.protocol.messages.metrics import SECONDS, TOKENS, Histogram, empty_histogram

_TGI_HISTOGRAMS = (
    ("duration", "Seconds from arrival to the end.", SECONDS),
    ("validation_duration", "Seconds spent checking and encoding.", SECONDS),
    ("queue_duration", "Seconds spent in the queue.", SECONDS),
    ("inference_duration", "Seconds spent running.", SECONDS),
    ("mean_time_per_token_duration", "Seconds spent running, for each token.", SECONDS),
    ("input_length", "Prompt tokens.", TOKENS),
    ("generated_tokens", "Generated tokens.", TOKENS),
)


class GatewayMetrics(msgspec.Struct):
    # By model and then by kind, the failures that came while the model had no tokenizer to count them.
    failures: dict[str, dict[str, int]] = {}
    tgi_requests: int = 0
    tgi_successes: int = 0
    tgi_failures: dict[str, int] = {}
    tgi_histograms: list[Histogram] = msgspec.field(
        default_factory=lambda: [empty_histogram(bounds) for *_, bounds in _TGI_HISTOGRAMS]
    )

    def tgi_families(self) -> Iterator[Metric]:
        """TGI's metrics. The counters are untyped, since the library would add `_total` to their names."""
        for (name, meaning, _), histogram in zip(_TGI_HISTOGRAMS, self.tgi_histograms, strict=True):
            bounds = [*(str(float(bound)) for bound in histogram.bounds), "+Inf"]
            buckets = list(zip(bounds, itertools.accumulate(histogram.counts), strict=True))
            yield HistogramMetricFamily(f"tgi_request_{name}", meaning, buckets, histogram.total)
        yield UnknownMetricFamily("tgi_request_count", "Requests to TGI's routes.", self.tgi_requests)
        yield UnknownMetricFamily("tgi_request_success", "Those that were answered.", self.tgi_successes)
        failures = UnknownMetricFamily("tgi_request_failure", "Those that failed, by error type.", labels=["err"])
        for kind, count in self.tgi_failures.items():
            failures.add_metric([kind], count)
        yield failures

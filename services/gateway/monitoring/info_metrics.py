"""vLLM's metrics whose labels are their content. Routers such as Kubernetes' inference gateway read both."""

import time
from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily, Metric

from octavo.protocol import limits
from octavo.protocol.config.settings import Settings
from octavo.protocol.messages.control import Status
from octavo.protocol.messages.requests import ModelInfo


def info_metrics(model: str, settings: Settings, info: ModelInfo, status: Status) -> Iterator[Metric]:
    cache = {
        "model_name": model,
        "block_size": info.page_tokens,
        # A block has its tokens' KV in every layer. The blocks of all replicas are one pool to a router.
        "num_gpu_blocks": info.cache_tokens // info.page_tokens * status.load.replicas,
        "cache_dtype": settings.kv_cache_dtype,
        "gpu_memory_utilization": settings.memory_fraction,
        "enable_prefix_caching": True,
    }
    yield _gauge("vllm:cache_config_info", "The KV cache's configuration.", cache, 1)
    if settings.adapter_slots and status.metrics:
        adapters = {
            "model_name": model,
            "max_lora": settings.adapter_slots,
            "running_lora_adapters": list_adapters(status.metrics.running_adapters),
            "waiting_lora_adapters": list_adapters(status.metrics.waiting_adapters),
        }
        yield _gauge("vllm:lora_requests_info", "The adapters in use. Its value is the time.", adapters, time.time())


def list_adapters(requests: dict[str, int]) -> str:
    """The adapters with the most requests, in order of name so that the same ones give the same series."""
    busiest = sorted(requests, key=lambda name: (-requests[name], name))[: limits.METRIC_ADAPTERS]
    return ",".join(name[: limits.NAME_CHARS].replace(",", "%2C") for name in sorted(busiest))


def _gauge(name: str, meaning: str, labels: dict[str, object], value: float) -> Metric:
    family = GaugeMetricFamily(name, meaning, labels=list(labels))
    family.add_metric(list(map(str, labels.values())), value)
    return family

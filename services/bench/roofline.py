"""The roofline limit: how fast a workload could run if only memory bandwidth and FLOPs counted."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from octavo.protocol.config.settings import parse_settings
from octavo.protocol.messages.diagnosis import Costs, Fault, Measure, Rates
from octavo.services.bench.report import Benchmark, DeviceRates
from octavo.services.bench.workloads import WORKLOADS, Request
from octavo.services.doctor.process import ask


def _pairs(lengths: NDArray[np.float64], window: int) -> float:
    """The number of query-key pairs in causal attention."""
    seen = np.minimum(lengths, window or lengths)
    return float((seen * (seen + 1) / 2 + (lengths - seen) * seen).sum())


def roofline_time_s(requests: list[Request], costs: Costs, rates: Rates, with_prefill: bool = True) -> float:
    """The least time that the requests could take. Prefill is compute-bound. Each decode step serves all unfinished
    requests: it reads the weights or multiplies by them, whichever is slower, and then reads the KV cache, and reads
    and writes any recurrent states."""
    prompts, outputs, beams = np.array([(len(one.prompt), one.new_tokens, one.beams) for one in requests], float).T
    has_encoder = costs.encoder_pair_flops > 0
    pair_flops = sum(layers.pair_flops * _pairs(prompts, layers.window) for layers in costs.attention)
    if has_encoder:
        pair_flops = costs.encoder_pair_flops * (prompts**2).sum()
    matmul_flops = 2 * costs.prompt_weights * prompts.sum()
    prefill_s = matmul_flops / rates.matmul_flops_per_s + pair_flops / rates.attention_flops_per_s

    # [steps, 1]. Prefill gives the first token, unless it was an encoder's.
    generated = np.arange(0 if has_encoder else 1, outputs.max())[:, None]
    live = generated < outputs
    rows = (live * beams).sum(axis=1)
    weight_bytes = costs.dense_bytes + costs.expert_bytes * (1 - (1 - costs.expert_share) ** rows)
    linear_s = np.maximum(weight_bytes / rates.bytes_per_s, 2 * costs.decode_weights * rows / rates.matmul_flops_per_s)
    kv_bytes = 2.0 * costs.state_bytes * rows.sum()
    for layers in costs.attention:  # beams share their prompt's KV
        own = np.minimum(generated, window := layers.window or np.inf)
        kv_bytes += layers.kv_bytes * (live * (np.minimum(prompts, window - own) + beams * own)).sum()
    return float(with_prefill * prefill_s + linear_s.sum() + kv_bytes / rates.bytes_per_s)


def add_roofline(benchmark: Benchmark, given: dict[str, Any]) -> None:
    """Measures the device and adds each workload's limit. The deployment must have stopped, to free the device."""
    settings = parse_settings(given | {"model": benchmark.model})
    rates, costs, obstacle = None, None, None
    if settings.fake_workers or settings.replicas != 1 or settings.ray or settings.cluster_listen:
        obstacle = "it is worked out only for one real replica on this host"
    for answer in () if obstacle else ask(Measure(settings, benchmark.weight_bytes)):
        match answer:
            case Rates():
                rates = answer
                figures = (answer.bytes_per_s, answer.matmul_flops_per_s, answer.attention_flops_per_s)
                benchmark.device = DeviceRates(answer.device, *map(round, figures))
            case Costs():
                costs = answer
            case Fault():
                obstacle = answer.reason
    if not (rates and costs):
        print(f"warning: no limit is given: {obstacle}", file=sys.stderr)
        return
    for one in benchmark.workloads:
        workload = WORKLOADS[one.workload]
        limit = one.tokens / roofline_time_s(workload.requests(0), costs, rates, not workload.only_decodes)
        one.limit_tokens_per_s, one.share_of_limit = round(limit, 1), round(one.tokens_per_s / limit, 3)

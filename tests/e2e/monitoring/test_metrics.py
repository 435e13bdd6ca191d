"""vLLM's metrics and their meanings, and that the dashboard and the alerts name only what a server reports."""

import json
import re
from collections import defaultdict
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from octavo.protocol import limits
from octavo.protocol.messages.metrics import RequestMetrics
from octavo.protocol.messages.requests import Generate, Options
from octavo.services.gateway.monitoring.info_metrics import list_adapters
from octavo.services.tokenizer.outputs.stats import RequestStats
from support.servers import wait_until
from support.several_models import SeveralModels

MONITORING = Path(__file__).parents[3] / "deploy" / "monitoring"
# Prometheus adds these itself.
SCRAPE_LABELS = {"instance", "job"}
PROMQL_WORDS = {"and", "by", "unless", "sum", "max", "rate", "increase", "round", "histogram_quantile"}
# All that vLLM's example dashboard, its Performance Statistics and its Query Statistics ask for.
VLLMS_DASHBOARDS = """e2e_request_latency_seconds generation_tokens inter_token_latency_seconds iteration_tokens_total
kv_cache_usage_perc num_requests_running num_requests_waiting prompt_tokens request_decode_time_seconds
request_generation_tokens request_max_num_generation_tokens request_prefill_time_seconds request_prompt_tokens
request_queue_time_seconds request_success request_time_per_output_token_seconds time_to_first_token_seconds"""


@pytest.fixture(scope="module")
def server(bare, tmp_path_factory):
    tables = {"a": {"model": bare, "replicas": 2, "kv_cache_tokens": 4096}, "b": {"model": bare}}
    with SeveralModels(tmp_path_factory.mktemp("metrics"), tables, fake_workers=True, fake_step_ms=1) as started:
        started.ready().wait_for(a="ready", b="ready")
        yield started


def families(server):
    return list(text_string_to_metric_families(server.send("/metrics").getresponse().read().decode()))


def samples(server, name):
    return [one for family in families(server) for one in family.samples if one.name == name]


def growth(server, **body):
    """How much a request to the model "b" adds to each of its sums and counts."""

    def totals():
        own = (one for family in families(server) for one in family.samples if one.labels == {"model_name": "b"})
        return {one.name.removeprefix("vllm:"): one.value for one in own}

    before, reply = totals(), server.complete([7, 8, 9], model="b", **body)
    return {name: value - before[name] for name, value in totals().items()}, reply["choices"]


def test_a_requests_times_add_up_as_vllms_do(server):
    added, _ = growth(server, max_tokens=21)
    prefill_s, decode_s, inference_s, queue_s = (
        added[f"request_{phase}_time_seconds_sum"] for phase in ("prefill", "decode", "inference", "queue")
    )
    assert 0 < inference_s == pytest.approx(prefill_s + decode_s)
    assert queue_s + inference_s <= added["e2e_request_latency_seconds_sum"] + 1e-9
    assert added["time_to_first_token_seconds_sum"] + decode_s == pytest.approx(
        added["e2e_request_latency_seconds_sum"]
    )
    assert added["request_time_per_output_token_seconds_sum"] == pytest.approx(decode_s / 20)
    assert (added["iteration_tokens_total_count"], added["iteration_tokens_total_sum"]) == (21, 3 + 20)
    added, _ = growth(server, max_tokens=1)
    assert (added["request_prefill_time_seconds_count"], added["request_time_per_output_token_seconds_count"]) == (1, 0)


def test_the_longest_generation_is_of_one_choice(server):
    added, choices = growth(server, max_tokens=200, n=4, temperature=1, seed=1, stop_token_ids=list(range(60)))
    lengths = [len(one["token_ids"]) for one in choices]
    assert len(set(lengths)) > 1
    assert added["request_max_num_generation_tokens_sum"] == max(lengths)
    assert added["request_generation_tokens_sum"] == sum(lengths)


def test_the_caches_configuration_covers_all_replicas(server):
    wait_until(lambda: server.status()["replicas"] == 3)
    first, second = samples(server, "vllm:cache_config_info")
    assert (first.value, second.labels["model_name"]) == (1, "b")
    assert first.labels.items() >= {"model_name": "a", "block_size": "16", "num_gpu_blocks": "512"}.items()
    assert samples(server, "vllm:lora_requests_info") == []


def test_adapters_are_listed_while_their_requests_are_open(tuned_server):
    def listed():
        [one] = samples(tuned_server, "vllm:lora_requests_info")
        return one.labels["max_lora"], one.labels["running_lora_adapters"], one.labels["waiting_lora_adapters"]

    assert tuned_server.call("/v1/completions", {"model": "absent", "prompt": [1]})[0] == 404
    body = {"model": "tuned", "max_tokens": 8000, "ignore_eos": True}
    running = tuned_server.send("/v1/completions", body | {"prompt": [[1]] * 8})
    wait_until(lambda: listed() == ("8", "tuned", ""))
    waiting = tuned_server.send("/v1/completions", body | {"prompt": [[2]] * 200})  # more than there are slots
    wait_until(lambda: listed() == ("8", "tuned", "tuned"))
    running.close()
    waiting.close()
    wait_until(lambda: listed() == ("8", "", ""))


def test_a_list_of_adapters_is_bounded_and_splits_at_its_commas():
    metrics, requests = RequestMetrics(), []
    for number in range(300):
        requests.append(stats := RequestStats(metrics, None, Generate(number, "", Options(), False), 1.0))
        stats.adapter = f"adapter-{number % 100}"
        stats.queue(2.0)
    assert list(metrics.waiting_adapters.values()) == [3] * limits.METRIC_ADAPTERS
    for stats in requests:
        stats.close("abort", 1, 3.0)
    assert metrics.waiting_adapters == {}
    names = list_adapters({f"adapter-{number}": 1 for number in range(5000)} | {"z,y": 2}).split(",")
    assert (len(names), names[-1]) == (limits.METRIC_ADAPTERS, "z%2Cy")


def test_vllms_dashboards_find_their_metrics(server):
    found = {one.name for one in families(server) if all("model_name" in sample.labels for sample in one.samples)}
    assert {f"vllm:{name}" for name in VLLMS_DASHBOARDS.split()} - found == set()


def queries():
    """Each query of the dashboard and the alerts, with the labels that its legend or summary shows."""
    dashboard = json.loads((MONITORING / "dashboard.json").read_text())
    for target in (one for panel in dashboard["panels"] for one in panel.get("targets", ())):
        yield target["expr"], re.findall(r"{{(\w+)}}", target.get("legendFormat", ""))
    for variable in (one for one in dashboard["templating"]["list"] if one["type"] == "query"):
        metric, label = re.fullmatch(r"label_values\((\S+), (\w+)\)", variable["query"]).groups()
        yield metric, [label]
    for rule in yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"][0]["rules"]:
        yield rule["expr"], re.findall(r"\$labels\.(\w+)", rule["annotations"]["summary"])


def unknown_names(query, shown, reported):
    """The metrics, labels and labels' values in a query that are not reported. Any word that is not PromQL counts."""
    grouped = [label for labels in re.findall(r"by \((.*?)\)", query) for label in labels.split(", ")]
    selectors = re.findall(r"([a-z][\w:]*)(?:{(.*?)})?", re.sub(r"by \(.*?\)|\[.*?\]", "", query))
    selectors = [(metric, matchers) for metric, matchers in selectors if metric not in PROMQL_WORDS]
    assert selectors
    for metric, matchers in selectors:
        if metric not in reported:
            yield metric
            continue
        matched = dict(re.findall(r'(\w+)=~?"(.*?)"', matchers))
        yield from {*matched, *grouped, *shown} - SCRAPE_LABELS - reported[metric].keys()
        for label in matched.keys() & reported[metric].keys():
            yield from {one for one in matched[label].split("|") if one[0] != "$"} - reported[metric][label]


def test_the_dashboard_and_the_alerts_name_only_what_is_reported(server, tuned_server):
    reported = {"up": {}}
    for sample in (one for each in (server, tuned_server) for family in families(each) for one in family.samples):
        for label, value in sample.labels.items():
            reported.setdefault(sample.name, defaultdict(set))[label].add(value)
    assert len(found := list(queries())) > 40
    assert [name for query, shown in found for name in unknown_names(query, shown, reported)] == []
    wrong = 'sum by (size) (rate(octavo_request_failures_total{kind=~"failed|lost"}[5m])) / vllm:absent'
    assert set(unknown_names(wrong, ["colour"], reported)) == {"size", "lost", "vllm:absent", "colour"}

"""`octavo bench`: its limits, its load at set rates on servers that differ from ours, and its plot."""

import asyncio
import itertools
import json
import statistics
import sys
from pathlib import Path
from xml.etree import ElementTree

import msgspec
import pytest
import torch
from aiohttp import web
from aiohttp.test_utils import TestServer
from typer.testing import CliRunner

from octavo.protocol.errors import OctavoError
from octavo.protocol.messages.diagnosis import Rates
from octavo.services.bench import arrivals, report, runs
from octavo.services.bench.endpoint import route_of
from octavo.services.bench.roofline import roofline_time_s
from octavo.services.bench.workloads import GPU_WORKLOADS, WORKLOADS, Request
from octavo.services.cli.app import app
from octavo.worker.doctor.costs import count_costs
from octavo.worker.kernels.kv_format import KVFormat
from octavo.worker.startup.model_config import read_model_config
from support.servers import Server, command

ROOT = Path(__file__).parents[2]
H100 = Rates("H100", 3.17e12, 724e12, 557e12)


def costs_of(shape, parameters, **overrides):
    """In bfloat16 on a card. The counts of parameters are those of `transformers`' classes."""
    config = json.loads((ROOT / "benchmarks" / "shapes" / shape / "config.json").read_text())
    return count_costs(read_model_config(config | overrides), 2 * parameters, KVFormat(torch.bfloat16), 2, shares=True)


@pytest.mark.parametrize(
    ("shape", "parameters", "limits"),
    [
        ("llama-3.1-8b", 8_030_261_248, [211, 4700, 10_930, 47_250]),
        ("qwen3-0.6b", 596_049_920, [2570, 26_730, 27_410, 490_150]),
    ],
)
def test_limits_on_an_h100_are_those_worked_out_separately(shape, parameters, limits):
    costs, batches = costs_of(shape, parameters), [(one, one.requests(0)) for one in GPU_WORKLOADS]
    found = [workload.counted_tokens(batch) / roofline_time_s(batch, costs, H100) for workload, batch in batches]
    assert found == pytest.approx(limits, rel=0.002)


def test_cpu_deep_leaves_out_the_first_token_and_the_time_to_it(monkeypatch):
    deep, clock_s = WORKLOADS["cpu-deep"], [0.0]
    monkeypatch.setattr(runs.time, "perf_counter", lambda: clock_s[0])

    async def send(request):
        await asyncio.sleep(0)
        for step_s in [9.0] + [0.5] * (request.new_tokens - 1):
            clock_s[0] += step_s
            yield 1

    result = asyncio.run(runs._time(deep, deep.requests(0), send, []))
    assert (result.tokens, result.wall_s, result.tokens_per_s) == (127, 63.5, 2)
    costs = costs_of("qwen3-0.6b", 596_049_920)
    whole, prefill = (roofline_time_s(WORKLOADS[name].requests(0), costs, H100) for name in ("cpu-deep", "cpu-prefill"))
    assert roofline_time_s(deep.requests(0), costs, H100, with_prefill=False) == pytest.approx(whole - prefill)


def test_limits_allow_for_experts_encoders_windows_beams_and_slow_multiplying():
    def read_bytes(costs, *requests):
        return roofline_time_s(list(requests), costs, Rates("", 1, 1e30, 1e30))

    one_step, sparse = Request([0] * 99, 2, 0, 1), costs_of("qwen3-30b-a3b", 30_532_122_624)
    assert read_bytes(sparse, one_step) == pytest.approx(2 * 3.04e9, rel=0.01)  # 3.35 billion, less the embeddings
    assert read_bytes(sparse, *[one_step] * 256) == pytest.approx(2 * 30.22e9 + 25_600 * 98_304, rel=0.01)
    t5 = costs_of("flan-t5-large", 783_150_080)
    layer, cross = 4 * 1024**2 + 3 * 1024 * 2816, 2 * 1024**2
    assert (t5.prompt_weights, t5.decode_weights) == (24 * (layer + cross), 24 * (layer + cross) + 32_128 * 1024)
    windowed = costs_of("llama-3.1-8b", 8_030_261_248, model_type="mistral", architectures=[], sliding_window=10)
    assert read_bytes(windowed, one_step) == pytest.approx(windowed.dense_bytes + 10 * 131_072, abs=100)
    beams = Request([0] * 5, 2, 0, 4)
    assert read_bytes(windowed, beams) == pytest.approx(windowed.dense_bytes + (5 + 4) * 131_072, abs=100)
    flops = 2 * (5 * windowed.prompt_weights + 4 * windowed.decode_weights)
    assert roofline_time_s([beams], windowed, Rates("", 1e30, 1, 1e30)) == pytest.approx(flops)


def test_a_hybrids_limit_counts_its_states_and_only_its_attention_layers_kv():
    costs, state_bytes = costs_of("qwen3.5-0.8b", 752_393_024), 18 * 4 * (16 * 128 * 128 + 3 * 6144)
    read_bytes = roofline_time_s([Request([0] * 99, 2, 0, 1)] * 8, costs, Rates("", 1, 1e30, 1e30))
    assert read_bytes == pytest.approx(2 * 752_393_024 + 8 * (2 * state_bytes + 100 * 6 * 2 * 2 * 256 * 2), abs=100)


def test_arrivals_have_exponential_gaps():
    times_s = arrivals.arrival_times_s(50, 200)
    gaps_s = [later - earlier for earlier, later in itertools.pairwise(times_s)]
    assert len(times_s) == 10_000
    assert [statistics.mean(gaps_s), statistics.stdev(gaps_s)] == pytest.approx([0.02, 0.02], rel=0.05)


def load(handler, path="", rates=(), workload="cpu-batch"):
    async def run():
        application = web.Application()
        application.router.add_post("/{path:.*}", handler)
        async with TestServer(application, host="127.0.0.1") as server:
            wanted = arrivals.Load([WORKLOADS[workload]], list(rates), 0.1)
            return await arrivals.load_url(str(server.make_url(path)), "key", "model", wanted, lambda _: None)

    return asyncio.run(run())


def events(*bodies, prefix="data: ", end="\n\n"):
    return web.Response(text="".join(f"{prefix}{json.dumps(body)}{end}" for body in bodies))


def text(words, reason=None):
    return {"choices": [{"text": words, "finish_reason": reason}]}


def test_the_servers_count_of_tokens_wins_and_requests_do_not_wait_for_answers():
    bodies, all_came = [], asyncio.Event()

    async def handler(request):
        assert (request.path, request.headers["Authorization"]) == ("/v1/completions", "Bearer key")
        bodies.append(await request.json())
        if len(bodies) == 11:
            all_came.set()
        if len(bodies) > 1:
            await all_came.wait()
        return events(text("many"), text("at once", "length"), {"choices": [], "usage": {"completion_tokens": 64}})

    [point] = load(handler, rates=[100]).points
    assert (point.requests, point.failed, point.tokens) == (10, 0, 640)
    assert len({tuple(body["prompt"]) for body in bodies}) == 11
    assert (bodies[1]["model"], bodies[1]["max_tokens"], bodies[1]["ignore_eos"]) == ("model", 64, True)


@pytest.mark.parametrize("chat", [False, True])
def test_a_strict_server_is_sent_only_what_it_takes_and_that_is_noted(chat):
    async def handler(request):
        body = await request.json()
        prompt = body["messages"][0]["content"] if chat else body["prompt"]
        if {"ignore_eos", "stream_options"} & body.keys() or not isinstance(prompt, str):
            return web.Response(status=422)
        deltas = [{"role": "assistant", "content": ""}, {"reasoning_content": "a"}, {"content": "b"}]
        opening = [{"choices": [{"delta": delta}]} for delta in deltas] if chat else [text("a"), text("b")]
        return events(*opening, text("", "stop"), prefix=": ping\r\ndata:", end="\r\n\r\n")

    curve = load(handler, "/api/chat/completions" if chat else "/v1/")
    assert (curve.points[0].rate, curve.points[0].tokens) == (None, 16 * 2)
    for words in ("as text", "refuses ignore_eos", "no usage", "16 answers were shorter"):
        assert any(words in note for note in curve.notes)


def test_failures_are_counted_by_cause_and_spoil_no_other_request():
    good = [text("a", "length"), {"usage": {"completion_tokens": 64}}]
    bad = [events(text("a")), events(text("a"), {"error": "lost"}), events([]), web.Response(text="x" * 300_000)]
    replies = [events(*good), *bad, web.Response(status=429, text="busy\x1b[2J"), *(events(*good) for _ in range(11))]

    async def handler(_):
        return replies.pop(0)

    curve = load(handler)
    assert (curve.points[0].failed, curve.points[0].tokens) == (5, 11 * 64)
    for words in ("cut short", "the stream failed: lost", r"status 429: busy\x1b[2J"):
        assert any(words in note for note in curve.notes)


def test_llama_servers_refusals_of_long_prompts_are_one_cause_and_its_streams_are_counted():
    """The replies have the form of its own, with 512 tokens for each request."""
    answered = []

    async def handler(request):
        body = await request.json()
        if (length := len(body["prompt"])) >= 512:
            words = f"request ({length} tokens) exceeds the available context size (512 tokens), try increasing it"
            error = {"code": 400, "message": words, "type": "exceed_context_size_error", "n_prompt_tokens": length}
            return web.json_response({"error": error | {"n_ctx": 512}}, status=400)
        answered.append(count := min(body["max_tokens"], 512 - length))
        usage = {"completion_tokens": count, "prompt_tokens": length, "prompt_tokens_details": {"cached_tokens": 0}}
        return events(*[text("a")] * count, text("", "length") | {"usage": usage, "timings": {"predicted_n": count}})

    curve = load(handler, rates=[240], workload="mixed")
    assert (curve.points[0].failed, curve.points[0].tokens) == (17, sum(answered[1:]))
    [failures] = [note for note in curve.notes if "failed" in note]
    assert "17 failed: status 400: " in failures
    assert "exceeds the available context size (512 tokens)" in failures


def test_statuses_stay_apart_and_failures_past_the_commonest_causes_are_still_noted():
    replies = [events(text("a", "length")), *(web.Response(status=500 + number % 8) for number in range(16))]

    async def handler(_):
        return replies.pop(0)

    caveat, *notes = load(handler).notes
    assert "if the server decodes speculatively" in caveat
    assert [note.partition(": ")[0] for note in notes[:-1]] == ["all at once, 2 failed"] * 5
    assert notes[-1] == "all at once, 6 failed for other causes"


def test_a_redirection_is_not_followed():
    async def handler(_):
        raise web.HTTPTemporaryRedirect("/elsewhere")

    with pytest.raises(OctavoError, match=r"/v1/completions failed: status 307"):
        load(handler)


def test_a_route_is_found_from_any_part_of_its_address():
    paths = ["", "/", "/v1", "/v1/completions/"]
    assert {route_of(f"http://127.0.0.1:1{path}") for path in paths} == {"http://127.0.0.1:1/v1/completions"}
    for url in ("", "127.0.0.1:1", "ftp://127.0.0.1", "http://127.0.0.1:x", "http://a:b@127.0.0.1", "http://["):
        with pytest.raises(OctavoError, match="--url must be"):
            route_of(url)


@pytest.mark.slow
def test_our_server_is_loaded_by_url_and_started_and_both_are_drawn(tmp_path):
    bare = tmp_path
    (bare / "config.json").write_text('{"vocab_size": 32000, "max_position_embeddings": 2048}')
    key, theirs, picture = (tmp_path / name for name in ("key", "theirs.json", "plot.svg"))
    key.write_text("\ufeffsecret\r\n")
    rates = ("--rate", 50, "--rate", 100, "--duration-s", 0.1, "--workload", "cpu-batch")
    with Server(bare, "--fake-workers", "--api-key", "secret", "--served-model-name", "<b>&") as server:
        run = command("bench", "<b>&", "--url", server.ready().url, "--api-key-file", key, *rates, "--json")
    assert [(point["rate"], point["tokens"]) for point in json.loads(run.stdout)["points"]] == [(50, 320), (100, 640)]
    theirs.write_text(run.stdout, encoding="utf-16")
    run = command("bench", bare, "--fake-workers", *rates, "--plot", picture, "--compare", theirs)
    assert [line.split()[:3] for line in run.stdout.splitlines()[1:]] == [["50", "5", "0"], ["100", "10", "0"]]
    words = set(ElementTree.parse(picture).getroot().itertext())
    assert {f"{server.url} (theirs.json): <b>&, cpu-batch", f"Octavo: {bare}, cpu-batch"} <= words


@pytest.mark.parametrize("times_ms", [None, (0, 0, 0), (1, 1, 1), (0.2, 5, 900_000)])
def test_any_point_lies_inside_the_plot(times_ms, tmp_path):
    from octavo.services.bench import plot

    times = times_ms and report.Percentiles(*times_ms)
    curve = report.Curve("\x00", "$^$", "", [report.Point(None, 1, 1, 0, 1, 0, times, times, times)])
    curve.points.append(msgspec.structs.replace(curve.points[0], rate=2, tokens_per_s=6000))
    marks = [
        (axes, x, y)
        for axes in plot.draw([curve]).axes
        for line in axes.lines
        for x, y in line.get_xydata()
        if line.get_marker() != "None"
    ]
    assert len(marks) == (8 if times else 0)
    assert all(axes.viewLim.contains(x, y) for axes, x, y in marks)
    plot.save_svg([curve], tmp_path / "plot.svg")
    assert "?: $^$, " in ElementTree.parse(tmp_path / "plot.svg").getroot().itertext()


def test_a_plot_without_the_extra_is_refused_before_any_work(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, "octavo.services.bench.plot", raising=False)
    result = CliRunner().invoke(app, ["bench", "none", "--rate", "1", "--plot", "p.svg"])
    assert "--plot needs matplotlib. Install the extra [plot]" in str(result.exception)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--api-key k", "--api-key needs --url"),
        ("--plot p.svg", "--plot needs --rate or --url"),
        ("--duration-s 0", "--duration-s needs --rate"),
        ("--rate nan", "must come to between 1 and 1,000,000 requests"),
        ("--rate -1 --duration-s -5", "must come to between"),
        ("--rate 1 --via sdk", "--via cannot go with --rate"),
        ("--rate 1 --workload beams", "one workload, without beams"),
        ("--rate 1 --control-plane", "--rate cannot go with --control-plane"),
        ("--url none --dtype float32", "--dtype cannot go with --url"),
        (f"--rate 1 --plot p.svg --compare {__file__}", "is not the JSON of a run"),
        ("--output no/such/file", "is not a folder"),
    ],
)
def test_an_option_that_cannot_be_met_is_refused_before_any_work(flags, cause):
    assert cause in str(CliRunner().invoke(app, ["bench", "none", *flags.split()]).exception)

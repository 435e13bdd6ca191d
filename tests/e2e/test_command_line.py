import json
from pathlib import Path

import pytest

from octavo.services.bench.report import percentiles_ms
from octavo.services.bench.workloads import WORKLOADS
from support.models import SMOL, make_model
from support.servers import command

ROOT = Path(__file__).parents[2]
CPU = {"OCTAVO_DEVICE": "cpu"}


def test_generate_applies_the_chat_template_and_prints_only_the_answer():
    run = command("generate", SMOL, "What is the capital of France?", env=CPU)
    assert (run.returncode, run.stdout) == (0, "The capital of France is Paris.\n")


def test_generate_raw_from_standard_input_with_a_stop():
    run = command("generate", SMOL, "-", "--raw", "--stop", " 6", "--log-level", "warning", input="1, 2, 3,", env=CPU)
    assert (run.stdout, run.stderr) == (" 4, 5,\n", "")


def test_settings_come_from_the_environment_and_faults_are_one_line(tiny):
    run = command("generate", tiny, "hello", env=CPU | {"OCTAVO_MAX_LENGTH": "4", "OCTAVO_MAX_LENGHT": "9"})
    assert run.returncode == 1
    assert "OCTAVO_MAX_LENGHT is not a setting" in run.stderr
    assert run.stderr.splitlines()[-1].startswith("error: prompt: has 5 tokens, and the limit for prompt and output")
    assert command("serve", tiny, "--hf-overrides", "{").stderr.startswith("error: --hf-overrides is not valid JSON")
    assert command("serve", tiny, "--dtype", "int3").stderr.startswith("error: bad setting: dtype")


@pytest.mark.parametrize("via", ["sdk", "http"])
def test_bench_reports_each_workload_as_a_table_and_as_json(via, tmp_path):
    make_model(max_position_embeddings=4096).config.save_pretrained(tmp_path)
    more = ("--adapters", 3, "--adapter-layers", "q_proj,v_proj", "--random-layout", "awq", "--via", via)
    more += ("--quick",) * (via == "http")
    run = command("bench", tmp_path, "--random-weights", *more, "--output", tmp_path / "out.json", env=CPU)
    names = [line.split()[0] for line in run.stdout.splitlines()[:3]]
    assert names == ["workload", "cpu-single", "cpu-batch"], run.stderr
    single, batch = json.loads((tmp_path / "out.json").read_text())["workloads"]
    assert "note: speculative decoding is off" in run.stderr and single["accepted_tokens"] == 0
    assert (single["tokens"], batch["tokens"], batch["requests"]) == (128, 1024, 16)
    assert batch["tokens_per_s"] == pytest.approx(1024 / batch["wall_s"], rel=0.01)
    assert 0 < batch["first_token_ms"]["p50"] <= batch["first_token_ms"]["p99"] <= 1000 * batch["wall_s"]
    assert batch["peak_resident_bytes"] > 100 << 20
    assert ("GB/s" in run.stdout) == (batch["limit_tokens_per_s"] is not None) == (via == "sdk")
    if via == "sdk":
        assert batch["share_of_limit"] == pytest.approx(batch["tokens_per_s"] / batch["limit_tokens_per_s"], abs=0.001)


def test_bench_says_how_many_draft_tokens_were_accepted(tmp_path):
    make_model().config.save_pretrained(tmp_path)  # with random weights, it soon loops
    flags = ("--workload", "cpu-single", "--speculate", "auto", "--quick", "--output", tmp_path / "out.json")
    run = command("bench", tmp_path, "--random-weights", *flags, env=CPU)
    [single] = json.loads((tmp_path / "out.json").read_text())["workloads"]
    assert 0 < single["accepted_tokens"] < 128
    assert f"cpu-single had {single['accepted_tokens']} accepted draft tokens" in run.stderr


def test_bench_measures_the_control_plane(bare):
    run = command("bench", bare, "--control-plane", "--scale", 0.01, "--max-length", 256 + 384, "--json")
    figures = {(figure["what"], figure["unit"]): figure["value"] for figure in json.loads(run.stdout)}
    assert figures["scheduler, 2 x 256 sequences", "tokens/s"] > 0 < figures["20 HTTP streams, none lost", "tokens/s"]
    assert figures["gateway, after 1000 more requests", "MB"] > 10
    assert {(f"gateway x {n}, 6 streams, saturated", "CPU us a token") for n in (2, "2 apart")} < figures.keys()
    units = ("tokens/s", "a token", "ms", "MB", "over mean")
    assert sum(line.endswith(units) for line in run.stderr.splitlines()) == len(figures)


def test_workloads_keep_their_lengths_and_change_their_ids():
    first, second = (WORKLOADS["mixed"].requests(seed) for seed in (1, 2))
    assert [len(request.prompt) for request in first] == [len(request.prompt) for request in second]
    assert first[0].prompt != second[0].prompt
    assert WORKLOADS["mixed"].counted_tokens(first) == 141488
    assert WORKLOADS["prefill"].counted_tokens(WORKLOADS["prefill"].requests(1)) == 128_000
    assert (percentiles_ms([n / 1000 for n in range(1, 201)]).p90, percentiles_ms([])) == (180, None)

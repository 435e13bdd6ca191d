"""Ranks and actors that die or freeze under open requests."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jsonschema
import openai
import psutil
import pytest

import octavo
from support.adapters import save_adapter
from support.grammars import END, schema_format
from support.models import random_ids, reference_tokenizer
from support.servers import Server, alive, streamed_tokens, wait_until

SLOW = ("--fake-workers", "--fake-step-ms", 5)
# Nearly as long as the other streams, so that it is open when they are.
CODES = {"type": "array", "items": {"type": "string", "pattern": "^[a-z]{20}$"}, "minItems": 4, "maxItems": 4}
CODES["x-guidance"] = {"whitespace_flexible": False}


@pytest.mark.parametrize("shape", ["--replicas", "--tensor-parallel", "--pipeline-parallel"])
def test_seeded_streams_beams_adapters_and_schemas_go_through_a_kill_and_a_freeze_unchanged(tiny, shape, tmp_path):
    adapter = save_adapter(tiny, tmp_path, target_modules=["q_proj", "v_proj"])
    wishes = [
        *(
            {"prompt": random_ids(20, seed), "temperature": 1.0, "seed": seed, "presence_penalty": 0.3}
            for seed in range(3)
        ),
        {"prompt": random_ids(40), "temperature": 1.0, "seed": 9, "model": "tuned"},
        {"prompt": random_ids(30), "num_beams": 3, "no_repeat_ngram_size": 3},
        {"prompt": "a", "seed": 1, "model": "tuned", "stop_token_ids": [END], "response_format": schema_format(CODES)},
    ]

    def open_streams():
        chunks = (
            server.openai.completions.create(
                model=tiny, prompt="", stream=True, max_tokens=100, extra_body=wish | {"return_token_ids": True}
            )
            for wish in wishes
        )
        return list(chunks)

    drafter = "ngram" if shape == "--replicas" else tiny
    with Server(tiny, shape, 2, "--lora", f"tuned={adapter}", "--stall-timeout-s", 3, "--speculate", drafter) as server:
        server.ready()
        expected = list(map(streamed_tokens, open_streams()))
        assert {len(tokens) for tokens in expected[:-1]} == {100}
        jsonschema.validate(json.loads(reference_tokenizer(tiny).decode(expected[-1])), CODES)
        for number in (signal.SIGKILL, signal.SIGSTOP):
            before = server.status()["preemptions"]
            while server.status()["preemptions"] == before:  # again, if the streams were too quick to be caught
                victim, streams = psutil.Process(server.pids("worker")[-1]), open_streams()
                first = next(streams[0])
                victim.send_signal(number)
                assert list(map(streamed_tokens, [[first, *streams[0]], *streams[1:]])) == expected
                server.wait_until_whole()
                assert (server.status()["kv_pages_in_use"], alive([victim])) == (0, [])
        assert server.status()["guessed_tokens"]
        named = "replica 1, rank 0" if shape == "--replicas" else "replica 0, rank 1"
        assert f"({named}) was killed by signal 9" in server.log
        assert f"({named}) made no contact within 3 s" in server.log


def test_health_fails_for_a_frozen_worker_and_not_for_an_idle_or_a_slow_one(bare):
    with Server(
        bare, "--fake-workers", "--fake-step-ms", 2500, "--stall-timeout-s", 1, "--keep-alive-s", 0.2
    ) as server:
        [pid] = server.ready().pids("worker")
        response = server.send("/v1/completions", {"prompt": [1], "max_tokens": 1, "stream": True}).getresponse()
        lines = [(line[:6], server.call("/health")[0]) for line in response if line.strip()]
        assert set(lines[:-2]) == {(b": keep", 200)}
        assert (lines[-2:], server.pids("worker")) == ([(b"data: ", 200)] * 2, [pid])
        (supervisor := psutil.Process(server.process.pid)).suspend()  # or it would mend things before we saw
        os.kill(pid, signal.SIGSTOP)
        wait_until(lambda: server.call("/health")[0] == 503)
        assert server.call("/live")[0] == 200
        supervisor.resume()
        server.wait_until_whole()


@pytest.mark.parametrize("fault", ["os._exit(3)", "time.sleep(1000)"])
def test_a_request_that_keeps_killing_or_hanging_workers_fails_alone(bare, fault, tmp_path):
    poison = f"""
        import os, sys, time
        if "octavo.worker" in sys.orig_argv:
            from octavo.worker.fake_runner import InstantRunner
            admit = InstantRunner._admit
            InstantRunner._admit = lambda self, new: {fault} if new.sampling.seed == 13 else admit(self, new)
    """
    (tmp_path / "poison.py").write_text(textwrap.dedent(poison))
    (tmp_path / "sitecustomize.py").write_text("import poison")
    with Server(bare, *SLOW, "--step-timeout-s", 1, "--max-restarts", 1, env={"PYTHONPATH": str(tmp_path)}) as server:
        expected = server.ready().tokens([1], 200)
        innocent = server.open_stream(max_tokens=200, temperature=0)
        code, reply = server.call("/v1/completions", {"prompt": [2], "seed": 13})
        assert (code, "workers kept dying" in reply["error"]["message"]) == (500, True)
        assert streamed_tokens(innocent) == expected
        assert server.log.count("exited with status 3" if "exit" in fault else "made no progress in time") == 3


def test_restarts_back_off_and_a_crash_loop_exits_with_the_cause(tmp_path):
    (config := tmp_path / "config.json").write_text('{"vocab_size": 100}')
    with Server(tmp_path, *SLOW, "--max-restarts", 3) as server:
        stream, processes = server.ready().open_stream(max_tokens=2000), server.children()
        config.write_text("{")
        os.kill(*server.pids("worker"), signal.SIGKILL)
        assert server.process.wait(60) == 1
        with pytest.raises(openai.APIError):
            list(stream)
        waits = [line.rpartition("; restarting ")[2] for line in server.log.splitlines() if "; restarting" in line]
        assert (waits, alive(processes)) == (["now", "in 0.5 s", "in 1 s"], [])
        assert "gave up after 3 restarts in a row" in (last := server.log.splitlines()[-1])
        assert "config.json is not valid JSON" in last


def test_requests_fail_with_the_gateway_or_scheduler_and_outlive_the_tokenizer_with_their_adapters(tiny, tmp_path):
    adapters = [save_adapter(tiny, tmp_path / str(seed), seed, target_modules=["q_proj"]) for seed in range(2)]
    with Server(tiny, "--lora", f"first={adapters[0]}", "--lora", f"dropped={adapters[0]}") as server:
        client = server.ready().sdk()
        client.load_adapter("second", adapters[1])
        client.unload_adapter("dropped")
        expected = [server.tokens([1, 2], 8, model=name) for name in (tiny, "first", "second")]
        for role in ("gateway", "scheduler"):
            stream, pieces = server.open_stream(max_tokens=16_000), client.stream([1], max_new_tokens=16_000)
            next(pieces)
            os.kill(*server.pids(role), signal.SIGKILL)
            if role == "gateway":
                with pytest.raises(Exception, match=r"(?i)connection|incomplete"):
                    list(stream)
                pieces.close()
            else:
                with pytest.raises(openai.APIError, match="is gone"):
                    list(stream)
                with pytest.raises(octavo.UnavailableError):
                    list(pieces)
            server.wait_until_whole()
            assert [server.tokens([1, 2], 8, model=name) for name in (tiny, "first", "second")] == expected
            assert f"{role} was killed by signal 9" in server.log
        assert client.adapters() == ["first", "second"]
        expected, [victim] = server.tokens([1, 2], 1000, model="first"), server.pids("tokenizer")
        stream = server.open_stream(prompt=[1, 2], model="first", max_tokens=1000, temperature=0)
        client.load_adapter("first", adapters[1], replace=True)
        os.kill(victim, signal.SIGKILL)
        assert streamed_tokens(stream) == expected
        server.wait_until_whole()
        server.assert_healthy()


@pytest.mark.quick
def test_two_ranks_come_back_after_a_frozen_scheduler_is_replaced(bare):
    with Server(bare, *SLOW, "--tensor-parallel", 2, "--stall-timeout-s", 1) as server:
        stream = server.ready().open_stream(max_tokens=100_000)
        os.kill(*server.pids("scheduler"), signal.SIGSTOP)
        with pytest.raises(openai.APIError, match="scheduler is gone"):
            list(stream)
        server.wait_until_whole()
        server.assert_healthy()


@pytest.mark.quick
def test_work_is_spread_by_load_and_follows_its_cached_prefix(bare):
    with octavo.serve(bare, fake_workers=True, fake_step_ms=2, replicas=3, max_sequences=2) as client:
        prompts = [[first] * 200 for first in range(6)]
        with ThreadPoolExecutor() as pool:
            running = pool.submit(client.generate, prompts, max_new_tokens=100_000)
            wait_until(lambda: client.status()["running"] == 6)
            client.close()
            assert running.exception()
        with octavo.connect(client.name) as again:
            assert [again.generate([*prompt, 7], max_new_tokens=1)[0].cached_tokens for prompt in prompts] == [192] * 6


def test_a_short_chaos_run(bare):
    script = Path(__file__).parents[2] / "benchmarks" / "chaos.py"
    flags = ("--fake-workers", "--requests=600", "--faults=8", "--tensor-parallel=2", "--tokenizers=2")
    run = subprocess.run([sys.executable, script, bare, *flags], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    report = json.loads(run.stdout)
    assert (report["requests"], report["restarts"] >= 8, report["resumed"] > 8) == (600, True, True)

"""Devices, threads and memory."""

import gc
import os
import warnings

import psutil
import pytest
import torch

from octavo.protocol import host
from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import StartupError
from octavo.protocol.messages.steps import Step, StepResult
from octavo.worker import device
from octavo.worker.startup import sizing
from octavo.worker.startup.gpu.paths import GpuOptions, GpuPaths
from octavo.worker.step_loop import StepLoop
from support.engine import Engine
from support.models import random_ids

CARD = torch.device("cuda", 0)


def write_files(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)
    return root


@pytest.mark.parametrize(
    ("files", "affinity", "cores"),
    [
        ({"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": "200000 100000\n"}, 64, 2),
        (
            {
                "proc/self/cgroup": "0::/a/b\n",
                "sys/fs/cgroup/a/b/cpu.max": "max 100000",
                "sys/fs/cgroup/a/cpu.max": "350 100",
            },
            64,
            3,
        ),
        (
            {
                "proc/self/cgroup": "4:cpu,cpuacct:/x\n",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "50",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100",
            },
            64,
            1,
        ),
        ({"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": "max 100000\n"}, 6, 6),
        ({}, 128, 64),
    ],
)
def test_cores_follow_the_quota_and_the_affinity_mask(files, affinity, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(host.psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(affinity), raising=False)
    assert host.usable_cores(write_files(tmp_path, files)) == cores


def test_cores_are_divided_among_the_ranks(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(host, "usable_cores", lambda: 7)
    host.limit_threads(ranks=3)
    assert os.environ == {"OMP_NUM_THREADS": "2"}
    host.limit_threads(ranks=1, beside_other_models=True)
    assert os.environ == {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "PASSIVE"}


def test_free_memory_follows_the_containers_limit(tmp_path):
    stat = "anon 300\nfile 600\n"
    files = {"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/memory.max": "1000", "sys/fs/cgroup/memory.stat": stat}
    assert host.free_bytes(write_files(tmp_path, files)) == 700


@pytest.fixture
def broken_driver(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: warnings.warn("the driver is too old", stacklevel=1))


def test_an_unusable_driver_is_named_and_never_swapped_for_the_cpu(broken_driver, tmp_path):
    with pytest.raises(StartupError, match="the driver is too old"):
        device.choose_device(Settings(model="m", device="cuda"), 0, tmp_path)
    assert device.choose_device(Settings(model="m"), 0, tmp_path).type == "cpu"
    write_files(tmp_path, {"dev/nvidia0": ""})
    with pytest.raises(StartupError, match=r"the driver is too old.*--device cpu"):
        device.choose_device(Settings(model="m"), 0, tmp_path)
    assert device.choose_device(Settings(model="m", device="cpu"), 0, tmp_path).type == "cpu"


def test_a_card_with_no_driver_is_mentioned(broken_driver, tmp_path, caplog):
    write_files(tmp_path, {"sys/bus/pci/devices/0/vendor": "0x10de\n", "sys/bus/pci/devices/0/class": "0x030200\n"})
    assert device.choose_device(Settings(model="m"), 0, tmp_path).type == "cpu"
    assert "has an NVIDIA card" in caplog.text


@pytest.mark.parametrize(
    ("stored", "capability", "expected"),
    [
        ("float32", (9, 0), "bfloat16"),
        (None, (8, 0), "bfloat16"),
        ("float16", (9, 0), "float16"),
        ("bfloat16", (7, 5), "float16"),
    ],
)
def test_the_default_dtype_on_a_card(stored, capability, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert device.choose_dtype(Settings(model="m"), {"torch_dtype": stored}, CARD) == getattr(torch, expected)


def test_a_driver_too_old_for_torch_is_named_with_the_one_it_needs(monkeypatch):
    def complain():
        warnings.warn(
            "CUDA initialization: The NVIDIA driver on your system is too old (found version 12040).", stacklevel=1
        )
        return False

    monkeypatch.setattr(torch.cuda, "is_available", complain)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    with pytest.raises(StartupError, match=r"supports CUDA 12\.4.*driver 580 or newer.*torch for CUDA 12"):
        device.choose_device(Settings(model="m", device="cuda"), 0)


def test_an_old_card_gets_torchs_kernels_and_is_told(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla T4")
    assert GpuPaths(Settings(model="m"), CARD, GpuOptions()).path == "torch"
    assert "Tesla T4 is older than Ampere" in caplog.text


def test_a_tiny_model_takes_only_the_cache_that_it_needs_and_the_largest_batch_runs(tiny, caplog):
    caplog.set_level("INFO")
    engine = Engine.of(tiny, max_length=100, max_sequences=8)
    assert engine.capacity.pages == 50
    assert "KV cache: 800 tokens" in caplog.text
    outcomes = [engine.submit(random_ids(97, seed), 3, temperature=1.0, top_p=0.9, logprobs=20) for seed in range(8)]
    engine.finish()
    assert [len(outcome.tokens) for outcome in outcomes] == [3] * 8


def test_a_gpus_cache_takes_all_the_memory_that_is_allowed():
    room_bytes, token_bytes = 110 << 30, 128 << 10  # Llama 3.1 8B on an H200
    wanted = sizing.default_cache_tokens(True, 256, 131_072, 1)
    pages = sizing.cache_pages(Settings(model="m"), wanted, room_bytes, token_bytes, 1)
    assert (pages + 1) * sizing.PAGE_TOKENS * token_bytes == room_bytes


def test_little_memory_lowers_the_default_length_but_never_one_that_was_asked_for(tiny, monkeypatch, caplog):
    monkeypatch.setattr(host, "free_bytes", lambda: host.GIB // 2 + (40 << 20))
    capacity = Engine.of(tiny, memory_fraction=1.0, max_sequences=8).capacity
    assert capacity.max_length == capacity.pages * 16 < 16384
    assert "--memory-fraction" in capacity.max_length_advice
    assert f"the KV cache holds {capacity.max_length} tokens" in caplog.text
    with pytest.raises(StartupError, match="the KV cache holds only"):
        Engine.of(tiny, memory_fraction=1.0, max_sequences=8, max_length=16384)
    with pytest.raises(StartupError, match="Raise --memory-fraction"):
        Engine.of(tiny, memory_fraction=0.5)


def test_the_loop_waits_on_a_step_only_when_another_is_queued_behind_it():
    class Slow:
        def __init__(self, step=None):
            self.step = step

        def launch(self, step):
            return Slow(step)

        def done(self):
            return False

        def reply(self):
            return StepResult(self.step.id, b"", b"", b"")

    loop = StepLoop(Slow(), alone=True)
    loop.launch(Step(0, b"", [], b"", b"", b"", 0))
    assert list(loop.replies(may_wait=True)) == []
    loop.launch(Step(1, b"", [], b"", b"", b"", 0))
    assert [reply.id for reply in loop.replies(may_wait=True)] == [0]
    assert loop.busy


def test_an_engine_that_is_dropped_closes_its_descriptors(tiny):
    def open_descriptors():
        Engine.of(tiny, speculate="ngram", lora_slots=1).generate([1, 2], 9)
        gc.collect()
        return psutil.Process().num_fds()

    assert open_descriptors() >= open_descriptors()

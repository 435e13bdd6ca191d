"""A worker keeps to its share of the memory and of the cores."""

from types import SimpleNamespace

import pytest

from octavo.protocol.config.settings import Settings
from octavo.worker import shared_cores
from octavo.worker.shared_cores import SharedCores
from octavo.worker.startup import share as share_module
from octavo.worker.startup.share import DeviceShare
from octavo.worker.startup.startup import start_runner


def test_a_share_bounds_the_default_cache_and_never_a_size_that_was_asked_for(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(share_module, "private_bytes", lambda _: 1 << 28)

    def start(share_bytes, **given):
        settings = Settings(model=tiny, device="cpu", step_tokens=64, **given)
        share = DeviceShare(settings, share_bytes)
        return start_runner(settings, 0, tmp_path, share=share).capacity, share.memory

    alone, memory = start(None)
    assert (alone.cache_tokens, alone.max_length) == (32768, 16384)

    shrunk, less = start(memory.least_bytes)
    assert less.held_bytes == memory.least_bytes < memory.held_bytes
    assert shrunk.max_length == 16384

    assert 2048 <= start(1)[0].max_length < 2100
    assert start(1, max_length=9000)[0].max_length == 9000
    fixed, memory = start(1, kv_cache_tokens=20_000)
    assert (fixed.cache_tokens, memory.least_bytes) == (20_000, memory.held_bytes)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now_s=100.0)
    monkeypatch.setattr(shared_cores, "time", SimpleNamespace(monotonic=lambda: clock.now_s))
    return clock


def model(path, slot, threads=8):
    """Returns a function that runs a step, does `work` during it, and gives the number of threads that it had."""
    counts = [threads]
    runner = SharedCores(SimpleNamespace(launch=lambda work: work()), path / "busy", slot, threads, 8, counts.append)

    def step(work=lambda: None):
        runner.launch(work)
        return counts[-1]

    return step


def test_busy_models_divide_the_cores_and_one_that_is_busy_alone_has_them_all(tmp_path, clock):
    first, second, third = (model(tmp_path, slot) for slot in range(3))
    assert [first(), second(), first(), third(), first()] == [8, 4, 4, 2, 2]
    clock.now_s += 0.1
    assert second() == 8


def test_a_long_step_counts_as_busy_but_not_for_ever(tmp_path, clock):
    first, second, seen = model(tmp_path, 0), model(tmp_path, 1), []

    def long_step():
        for _ in range(2):
            clock.now_s += 8
            seen.append(second())

    first(long_step)
    assert seen == [4, 8]


def test_a_model_never_takes_more_threads_than_the_operator_gave_it(tmp_path, clock):
    first, second = model(tmp_path, 0, threads=3), model(tmp_path, 1, threads=3)
    assert [first(), second(), first()] == [3, 3, 3]

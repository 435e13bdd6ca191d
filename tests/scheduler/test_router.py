"""The router's shortcuts and the running counts that spare it and the server a pass over every replica."""

import gc
import weakref

import pytest

from octavo.protocol.messages.capacity import Capacity, OffloadCapacity
from octavo.protocol.messages.steps import Join
from octavo.protocol.transport.sockets import Lost
from octavo.scheduler.kv_cache.manager import KVCacheManager
from octavo.scheduler.router import Router
from octavo.scheduler.server import SchedulerServer
from support.engine import Engine, Requests
from support.fake_runner import FakeRunner
from support.models import random_ids
from support.worlds import check_world, run_world


def cost(group, scheduler):
    replica, waiting = scheduler.replica, scheduler.waiting
    load = 64 * (replica.running_seqs + waiting.seqs) + waiting.tokens
    copy = 128 if group.adapter and not replica.adapters.has_slot(group.adapter) else 0
    return load + copy - replica.kv_cache.cached_tokens(group)


@pytest.mark.parametrize(("with_windows", "with_states"), [(False, False), (True, False), (False, True)])
def test_the_shortcuts_agree_with_a_full_count(monkeypatch, with_windows, with_states):
    cheapest, load, choices = Router._cheapest, SchedulerServer.load, []

    def checked_cheapest(router, group):
        costs = {one: cost(group, one) for one in router.schedulers.values() if one.replica.could_ever_hold(group)}
        chosen = cheapest(router, group)
        # A result may have changed a replica's load since it last scheduled.
        if not router._awake:
            assert costs.get(chosen) == min(costs.values(), default=None)
            choices.append(len(set(costs.values())) > 1)
        return chosen

    def checked_flush(server, flush=SchedulerServer.flush):
        running = sum(any(group.is_running for group in groups) for groups in server._requests.values())
        assert load(server).running == running
        return flush(server)

    monkeypatch.setattr(Router, "_cheapest", checked_cheapest)
    monkeypatch.setattr(SchedulerServer, "flush", checked_flush)
    for seed in range(40):
        check_world(run_world(seed, with_windows, with_states), seed)
    assert sum(choices) > 50


def test_a_prefix_that_every_replica_has_is_measured_on_one(monkeypatch):
    requests, system = Requests(), random_ids(40)
    for replica in range(16):
        requests.scheduler.handle(b"%d" % replica, Join(replica, 0, 1, Capacity(331, 200, "", 100, 4, 8, 64, 2)))
    for last in range(16):
        requests.submit([*system, last], 5)
    assert len({peer for peer, _ in requests.flush()}) == 16
    measured, cached_tokens = [], KVCacheManager.cached_tokens
    monkeypatch.setattr(KVCacheManager, "cached_tokens", lambda *given: measured.append(1) or cached_tokens(*given))
    requests.submit([*system, *range(20)], 5)
    assert len(measured) == 1


@pytest.mark.parametrize(("pages", "most_held"), [(400, 6), (20, 3)])
def test_pages_are_preallocated_only_while_there_are_plenty(pages, most_held):
    capacity = Capacity(331, 60, "", pages, 4, 8, 32, steps_in_flight=1)
    engine = Engine(FakeRunner(capacity), capacity)
    outcome = engine.submit(random_ids(8), 50)
    while len(outcome.tokens) < 3:
        engine.turn()
    assert engine.scheduler.load().kv_pages_in_use == most_held
    engine.finish()


@pytest.mark.parametrize("offload", [None, OffloadCapacity(50, True)])
def test_a_lost_replica_is_freed_without_the_garbage_collector(offload, request):
    request.addfinalizer(gc.enable)
    gc.disable()
    requests = Requests()
    requests.scheduler.handle(b"worker", Join(0, 0, 1, Capacity(331, 60, "", 100, 4, 8, 32, 2, offload=offload)))
    requests.submit(random_ids(3), 5)
    assert requests.flush()
    pool = weakref.ref(requests.scheduler._by_rank[b"worker"].replica.kv_cache.pool)
    requests.scheduler.handle(b"worker", Lost("killed"))
    assert pool() is None

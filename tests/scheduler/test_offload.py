"""Offloading in the worlds of `support.worlds`, whose fake workers check every position that they read."""

import random

import pytest

from octavo.protocol.messages.capacity import Capacity, OffloadCapacity
from octavo.protocol.messages.offload import OffloadMessage
from octavo.protocol.messages.steps import Join, Step, StepFailed
from octavo.scheduler.kv_cache.offload.offloader import Offloader
from octavo.scheduler.kv_cache.offload.tiers import FolderTier, HostTier
from support.engine import Requests
from support.fake_offload import FakeStore
from support.fake_runner import FakeRunner
from support.worlds import VOCAB, World, check_world, run


class OffloadingWorld(World):
    """Its replicas share a folder, which loses files. Writes, look-ups and loads finish late and in any order."""

    def __init__(self, seed):
        pick = random.Random(-seed)
        host_pages, has_folder = pick.choice([(0, True), (5, False), (200, False), (20, True)])
        self.offload = OffloadCapacity(host_pages, has_folder, pick.choice([1, 1, 3]))
        self.files, self.stores, self.all_stores = {}, {}, []
        super().__init__(seed, with_windows=seed % 4 > 1, with_states=seed % 3 == 0)

    def restart(self, replica):
        self.capacity.offload = self.offload
        super().restart(replica)
        runner = self.workers[peer := b"worker-%d" % replica][0]
        self.stores[peer] = store = FakeStore(self.capacity, runner._cells, self.files)
        self.all_stores.append(store)

    def work(self):
        pick = self.random
        peer, store = pick.choice(list(self.stores.items()))
        _, messages, replies = self.workers[peer]
        if store.reads and pick.random() < 0.5:
            replies.append(store.answer(pick.choice(store.reads)))
        for key in [key for key in store.writes if pick.random() < 0.5]:
            store.write(key)
        if self.files and pick.random() < 0.03:
            del self.files[pick.choice(list(self.files))]
        while messages and isinstance(messages[0], OffloadMessage):
            store.handle(messages.popleft())
        earlier = len(replies)
        self.work_on(peer)
        if len(replies) > earlier and isinstance(replies[-1], StepFailed):
            store.fail()

    def busy(self):
        return super().busy() or any(store.reads for store in self.stores.values())


@pytest.mark.parametrize("first_seed", [0, 100])
def test_offloaded_pages_are_the_right_ones_and_every_page_comes_back(first_seed):
    from_host = from_folder = hit_tokens = 0
    for seed in range(first_seed, first_seed + 100):
        world = run(OffloadingWorld(seed))
        check_world(world, seed)
        for scheduler in world.scheduler._router.schedulers.values():
            offloader = scheduler.replica.offloader
            assert not (offloader._host.pool.in_use or offloader._waiters or offloader._loading), seed
        load = world.scheduler.load()
        assert 0 <= load.offload_hit_tokens <= load.offload_queried_tokens, seed
        assert load.offload_hit_tokens <= sum(outcome.cached_tokens for outcome in world.outcomes.values()), seed
        hit_tokens += load.offload_hit_tokens
        from_host += sum(store.loaded_from_host for store in world.all_stores)
        from_folder += sum(store.loaded_from_folder for store in world.all_stores)
    assert min(from_host, from_folder, hit_tokens) > 100, "the worlds are too gentle to test anything"


@pytest.mark.parametrize("has_folder", [False, True])
def test_a_request_goes_to_the_replica_that_has_offloaded_its_prefix(has_folder):
    capacity = Capacity(VOCAB, 400, "", 26, 16, 2, 512, 2, offload=OffloadCapacity(200 * (not has_folder), has_folder))
    requests, workers = Requests(), {}

    def join(replica):
        runner = FakeRunner(capacity)
        workers[peer := b"%d" % replica] = runner, FakeStore(capacity, runner._cells, {})
        requests.scheduler.handle(peer, Join(replica, 0, 1, capacity))

    def serve(*prompts):
        outcomes = [requests.submit(prompt, 2) for prompt in prompts]
        while messages := requests.flush():
            for peer, message in messages:
                runner, store = workers[peer]
                if isinstance(message, Step):
                    requests.scheduler.handle(peer, runner.launch(message).reply())
                store.handle(message)
                for key in list(store.writes):
                    store.write(key)
                for question in store.reads[:]:
                    requests.scheduler.handle(peer, store.answer(question))
        return [outcome.cached_tokens for outcome in outcomes]

    join(0), join(1)
    assert serve([0] * 390, [1] * 390) + serve([2] * 390, [3] * 390) == [0] * 4
    assert serve([1] * 390) + serve([0] * 390) == [384] * 2
    assert requests.scheduler.load().offload_hit_tokens >= 2 * 352


@pytest.mark.parametrize(
    ("owner", "name"),
    [(FolderTier, "cancel"), (HostTier, "clear"), (Offloader, "_abandon")],
    ids=["a page is written after its eviction", "host memory outlives a failed step", "a load outlives one"],
)
def test_the_worlds_catch_a_wrong_copy(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *_: None)
    with pytest.raises(AssertionError):
        for seed in range(3000):
            if (world := OffloadingWorld(seed)).failure_rate or name == "cancel":
                run(world)

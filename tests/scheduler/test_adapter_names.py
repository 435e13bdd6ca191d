"""The scheduler's names for adapters, with loads, requests and answers in any order."""

import random

import pytest

from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import ServingError
from octavo.protocol.messages.adapters import AdapterFetched
from octavo.protocol.storage.adapter_store import AdapterStore
from octavo.scheduler.adapters.registry import AdapterRegistry


class World:
    def __init__(self, seed, folder):
        self.pick, self.store, self.fetches, self.held = random.Random(seed), AdapterStore(folder), [], []
        self.settings = Settings(model="m", lora_slots=1, lora_store_gb=400e-9)
        self.adapters, self.owed = AdapterRegistry(self.settings, self.store, self.fetches.append), 0

    def restart(self):
        names, self.owed = set(self.adapters.names), 0
        self.fetches.clear()
        self.held.clear()
        self.adapters = AdapterRegistry(self.settings, self.store, self.fetches.append)
        assert set(self.adapters.names) == names

    def upload(self):
        """The client may give up, and take its files back, before the tokenizer has seen them."""
        upload = self.store.stage_bytes(b"{}", bytes([self.pick.randrange(7)]) * 100)
        if self.pick.random() < 0.1:
            self.store.discard(upload)
        return upload

    def answered(self, _):
        self.owed -= 1

    def load(self):
        self.adapters.load(self.pick.choice("abc"), self.upload(), self.pick.random() < 0.5, self.answered)
        self.owed += 1

    def unload(self):
        self.adapters.unload(self.pick.choice("abcd"))

    def request(self):
        upload = self.upload() if self.pick.random() < 0.5 else None
        self.held.append(digest := self.adapters.take(self.pick.choice("bcd"), upload))
        assert upload is None or digest == upload.digest
        self.owed += 1
        self.adapters.when_ready(digest, self.answered)

    def end_request(self):
        if self.held:
            digest = self.held.pop(self.pick.randrange(len(self.held)))
            assert self.store.folder(digest).is_dir()
            self.adapters.release(digest)

    def answer(self):
        if self.fetches:
            digest = self.fetches.pop(self.pick.randrange(len(self.fetches)))
            self.adapters.settle(AdapterFetched(digest, 1, self.pick.choice([None, None, "corrupt"])))

    def files(self):
        self.adapters.deleter.submit(int).result()
        return list(self.store.root.glob("*"))


@pytest.mark.parametrize("seed", range(20))
def test_everything_is_answered_once_the_store_keeps_its_bound_and_every_file_goes(seed, tmp_path):
    world, refusals = World(seed, tmp_path), 0
    actions = [world.load, world.unload, world.request, world.end_request, world.answer]
    for action in world.pick.choices([*actions, world.restart], [3, 3, 4, 5, 5, 0.3], k=200):
        try:
            action()
        except ServingError:
            refusals += 1
        assert len(world.files()) <= 3
    while world.fetches or world.held:
        world.answer()
        world.end_request()
    for name in world.adapters.names:
        world.adapters.unload(name)
    assert (world.owed, world.files()) == (0, [])
    assert 0 < refusals < 120

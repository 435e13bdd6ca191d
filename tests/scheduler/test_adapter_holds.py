"""The holds that tokenizers have on adapters, and what becomes of them when a tokenizer is lost."""

import pytest

from octavo.protocol.config.settings import Settings
from octavo.protocol.messages.adapters import AdapterFetched, HoldAdapter, LoadAdapter, ReleaseAdapter, UnloadAdapter
from octavo.protocol.storage.adapter_names import NameJournal
from octavo.protocol.storage.adapter_store import AdapterStore
from octavo.scheduler.adapters.service import AdapterService

ONE, OTHER = b"one", b"other"


class Scheduler:
    def __init__(self, folder):
        self.store, self.answers, self.unchecked = AdapterStore(folder), [], []
        settings = Settings(model="m", lora_slots=1)
        self.service = AdapterService(
            settings, self.store, lambda *sent: self.answers.append(sent), self.unchecked.append
        )

    def ask(self, peer, message):
        self.service.handle(peer, message)
        self.check()
        receiver, answer = self.answers.pop()
        assert (receiver, answer.id, self.answers) == (peer, message.id, [])
        return answer

    def check(self):
        while self.unchecked:
            self.service.registry.settle(AdapterFetched(self.unchecked.pop(), 1))

    def load(self, weights):
        upload = self.store.stage_bytes(b"{}", weights)
        assert self.ask(OTHER, LoadAdapter(9, "mine", upload, True)).error is None
        return upload.digest


@pytest.fixture
def scheduler(tmp_path):
    return Scheduler(tmp_path)


def test_files_stay_while_any_tokenizers_request_needs_them(scheduler):
    digest = scheduler.load(b"old")
    assert [scheduler.ask(peer, HoldAdapter(0, "mine")).digest for peer in (ONE, OTHER)] == [digest] * 2
    scheduler.ask(ONE, UnloadAdapter(1, "mine"))
    for peer in (ONE, ONE, OTHER):
        assert scheduler.store.digests() == [digest]
        scheduler.service.handle(peer, ReleaseAdapter(0))
    assert scheduler.store.digests() == []


def test_a_lost_tokenizers_adapter_waits_for_its_requests_to_resume_and_then_goes(scheduler):
    old = scheduler.load(b"old")
    scheduler.ask(ONE, HoldAdapter(0, "mine"))
    new = scheduler.load(b"new")
    scheduler.service.lose(ONE, now_s=100)
    scheduler.service.tidy(now_s=120)
    assert scheduler.ask(OTHER, HoldAdapter(0, "mine", digest=old)).digest == old
    scheduler.service.tidy(now_s=140)
    assert set(scheduler.store.digests()) == {old, new}
    scheduler.service.handle(OTHER, ReleaseAdapter(0))
    assert scheduler.store.digests() == [new]
    assert scheduler.ask(OTHER, HoldAdapter(1, "mine", digest=old)).error.kind == "unavailable"


def test_a_load_outlives_its_tokenizer_whose_next_session_gets_no_answer(scheduler, tmp_path):
    scheduler.service.handle(ONE, LoadAdapter(0, "mine", upload := scheduler.store.stage_bytes(b"{}", b"a"), False))
    scheduler.service.lose(ONE, now_s=0)
    scheduler.service.handle(ONE, ReleaseAdapter(5))
    scheduler.check()
    assert scheduler.answers == []
    assert scheduler.ask(ONE, HoldAdapter(0, "mine")).digest == upload.digest
    assert NameJournal(tmp_path).names(["preloaded"]) == ["mine", "preloaded"]

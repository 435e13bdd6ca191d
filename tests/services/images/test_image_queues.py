"""The tokenizer's bounds on images: its cache, the memory of open requests, and the time for one image."""

import hashlib
import select
import subprocess
import sys
from types import SimpleNamespace

import pytest

from octavo.protocol import limits
from octavo.protocol.background import Background
from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import RequestError, StartupError
from octavo.protocol.messages.images import Array, PromptImage
from octavo.protocol.messages.requests import ChatImage
from octavo.protocol.storage.model_files import ModelFiles
from octavo.services.tokenizer.images import sender
from octavo.services.tokenizer.images.config import read_setup
from octavo.services.tokenizer.images.loader import ImageLoader, Job
from octavo.services.tokenizer.images.messages import Processed
from octavo.services.tokenizer.images.pool import ProcessorPool

INPUTS = {"pixel_values": Array("uint8", (100,), bytes(100))}


class Loading:
    """A loader whose every image comes to 100 bytes."""

    def __init__(self):
        self.processed, self.results, self._background = [], {}, Background()
        self.loader = ImageLoader(self, self._background)

    def process(self, image):
        self.processed.append(image.data)
        return Processed(hashlib.sha256(image.data).digest(), INPUTS, "", 1)

    def start(self, *files, salt=None):
        def finish(result):
            try:
                self.results[job] = result()
            except RequestError as error:
                self.results[job] = error

        self.loader.load(job := Job([ChatImage(one, "part") for one in files], salt, lambda _: None, finish))
        self.wait(lambda: job in self.results or job in self.loader._waiting)
        return job

    def load(self, *files, salt=None):
        self.loader.release(job := self.start(*files, salt=salt))
        return self.results[job]

    def wait(self, condition):
        while not condition():
            assert select.select([self._background.wake_fd], [], [], 60)[0]
            self._background.collect()


def test_the_cache_keeps_the_latest_images_and_keeps_salts_apart(monkeypatch):
    monkeypatch.setattr(limits, "CACHED_IMAGE_BYTES", 200)
    loading = Loading()
    for files in ([b"a", b"a", b"b"], [b"a"], [b"c"], [b"b", b"a"]):
        assert len(loading.load(*files)) == len(files)
    loading.load(b"a", salt="other")
    assert loading.processed == [b"a", b"b", b"c", b"b", b"a"]


def test_requests_wait_while_open_ones_hold_too_much(monkeypatch):
    monkeypatch.setattr(limits, "OPEN_IMAGE_BYTES", 200)
    loading = Loading()
    first, same, second, abandoned, last = (loading.start(one) for one in (b"a", b"a", b"b", b"c", b"d"))
    assert loading.results.keys() == {first, same, second}
    loading.loader.release(abandoned)
    loading.loader.release(first)
    assert (abandoned in loading.results, last in loading.loader._waiting) == (True, True)
    loading.loader.release(same)
    loading.wait(lambda: last in loading.results)
    assert loading.processed == [b"a", b"b", b"d"]


def test_one_chats_processed_images_are_limited(monkeypatch):
    monkeypatch.setattr(limits, "CHAT_IMAGE_BYTES", 200)
    loading = Loading()
    assert "part: takes the chat's images past their limit of 200" in str(loading.load(b"a", b"b", b"c", b"d"))
    assert loading.processed == [b"a", b"b", b"c"]


def test_pixels_are_sent_once_over_several_turns_and_before_their_requests(monkeypatch):
    monkeypatch.setattr(sender, "_TURN_BYTES", 100)
    images, sent = sender.ImageSender(), []

    def add(request_id, *digests):
        images.add(request_id, [PromptImage(one, 0, 1, INPUTS) for one in digests], lambda: sent.append(request_id))

    def turn():
        sent.clear()
        images.flush(lambda message: sent.append((message.digest, message.inputs)))
        return sent

    add(1, b"a", b"b", b"a")
    add(2, b"a")
    assert turn() == [(b"a", INPUTS), 2]
    assert turn() == [(b"b", INPUTS), 1]
    images.release(1)
    add(3, b"a", b"b")
    assert turn() == [(b"b", None), (b"b", INPUTS), 3]
    images.release(2)
    images.release(3)
    assert sorted(turn()) == [(b"a", None), (b"b", None)]
    assert not images.has_work


def test_a_process_that_hangs_is_ended(monkeypatch):
    monkeypatch.setattr(limits, "IMAGE_PROCESS_S", 0.1)
    pool, pipes = ProcessorPool(None), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    pool._idle.put(hung := subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], **pipes))
    with pytest.raises(RequestError, match=r"takes longer to decode than the limit of 0\.1 s"):
        pool.process(ChatImage(bytes(1 << 20), ""))
    assert hung.returncode == -9


@pytest.mark.parametrize(
    ("model_type", "reason"), [("llama", "would have no effect"), ("gemma3", "do_pan_and_scan is not an option")]
)
def test_processor_options_that_would_be_ignored_stop_the_start(tmp_path, model_type, reason):
    (tmp_path / "config.json").write_text(f'{{"model_type": "{model_type}"}}')
    (tmp_path / "preprocessor_config.json").write_text("{}")
    settings = Settings(model=str(tmp_path), mm_processor_kwargs={"do_pan_and_scan": True})
    with pytest.raises(StartupError, match=f"--mm-processor-kwargs.* {reason}"):
        read_setup(settings, ModelFiles(str(tmp_path)), SimpleNamespace(tokenizer=None))

"""A worker: it starts a model runner, joins the scheduler, and passes on its messages."""

import hashlib
import logging
import os
import shutil
import signal
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from octavo.protocol import host, limits
from octavo.protocol.actor import Actor, importing
from octavo.protocol.config.gpu_paths import Part
from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import OctavoError, RefusedError
from octavo.protocol.messages.adapters import DropAdapter, FetchAdapter
from octavo.protocol.messages.capacity import Capacity
from octavo.protocol.messages.grammars import CompileGrammar, DropGrammar, GrammarCompiled, TokenBytes
from octavo.protocol.messages.offload import OffloadMessage
from octavo.protocol.messages.steps import Join, Joined, Refusal, Step
from octavo.protocol.pooling.reader import model_digest, read_pooling
from octavo.protocol.storage.model_files import ModelFiles
from octavo.protocol.transport.codec import Message
from octavo.protocol.transport.sockets import Lost, Poller, Welcome
from octavo.worker import connection
from octavo.worker.fake_runner import InstantRunner, fake_capacity
from octavo.worker.pooling.fake import InstantPoolingRunner, fake_pooling_capacity
from octavo.worker.sampling.grammars import GrammarCompiler, GrammarMessage
from octavo.worker.shared_cores import SharedCores
from octavo.worker.step_loop import StepLoop, StepRunner

if TYPE_CHECKING:
    from octavo.worker.lora.cache import HostLoraCache
    from octavo.worker.offload.store import PageStore

log = logging.getLogger("octavo.worker")


# A large model's prefill on a CPU can rightly take minutes.
_STEP_TIMEOUTS_S = {"cuda": 120.0, "cpu": 1800.0}
# A phase of a GPU's start-up may compile dozens of kernels, so it has as long as this many steps.
_STEPS_PER_PHASE = 5
# Hashing whole checkpoints would take minutes. Two fine-tunes differ almost everywhere, so samples tell them apart.
_SAMPLES, _SAMPLE_BYTES = 256, 256


class Worker:
    def __init__(self, actor: Actor) -> None:
        self._actor, self._ranks, settings = actor, actor.settings.ranks, actor.settings
        # The first rank of the last stage samples, and so answers for the replica.
        self._answers = actor.rank == settings.ranks - settings.tensor_parallel
        self._weight_bytes = 0
        self._peak_device_bytes: Callable[[], int | None] = lambda: None
        # A fake worker has neither of these, and only the rank that answers has grammars.
        self._adapters: HostLoraCache | None = None
        self._grammars: GrammarCompiler | None = None
        self._pages: PageStore | None = None
        files = ModelFiles(settings.model, settings.revision)
        self._pooling = read_pooling(settings, files)
        runner, self._capacity = self._start_fake(files) if settings.fake_workers else self._start_model()
        self._capacity.use_stages(settings.pipeline_parallel)
        self._capacity.config_digest = model_digest(settings, files, self._pooling)
        self._capacity.weights_digest = _weights_digest(settings, files)
        self._loop = StepLoop(runner, alone=self._ranks == 1)
        accepted = Step | FetchAdapter | DropAdapter | Joined | Refusal | GrammarMessage | OffloadMessage
        self._socket = connection.scheduler_socket(actor, accepted)
        self._step_timeout_s = settings.step_timeout_s or _STEP_TIMEOUTS_S[self._capacity.device_type]

    def _start_fake(self, files: ModelFiles) -> tuple[StepRunner, Capacity]:
        log.info("the workers are fake, so answers are made up")
        settings = self._actor.settings
        if self._pooling:
            capacity = fake_pooling_capacity(settings, files, self._pooling)
            return InstantPoolingRunner(capacity, settings.fake_step_ms / 1000), capacity
        capacity = fake_capacity(settings, files)
        return InstantRunner(capacity.vocab_size, settings.fake_step_ms / 1000), capacity

    def _start_model(self) -> tuple[StepRunner, Capacity]:
        actor, began_s = self._actor, time.monotonic()
        settings = replace(actor.settings, lazy=False, idle_unload_s=None)  # those are the supervisor's business
        settings = replace(settings, only="replica", replica=actor.replica, name=actor.name)
        given = actor.folder.read_share()
        host.limit_threads(settings.ranks * settings.replicas, given.memory_bytes is not None)
        with importing():
            from octavo.worker.distributed import Rendezvous
            from octavo.worker.pipeline.startup import choose_phases
            from octavo.worker.startup.gpu.paths import GpuOptions
            from octavo.worker.startup.share import DeviceShare
            from octavo.worker.startup.sizing import peak_device_bytes
            from octavo.worker.startup.startup import start_runner

        log.info("importing torch took %.2f s", time.monotonic() - began_s)
        store = actor.shared_folder.path
        if settings.join:  # the deployment's store is on another host
            shutil.rmtree(store := actor.folder.path / actor.name, ignore_errors=True)
        rendezvous = (
            Rendezvous(actor.rendezvous, actor.listen_fd) if actor.rendezvous else actor.folder.ranks_file(actor.group)
        )
        options = GpuOptions(actor.info.fallbacks, self._note_attempt)
        share = DeviceShare(settings, given.memory_bytes)
        phases = choose_phases(settings, self._pooling)
        started = start_runner(settings, actor.rank, store, rendezvous, options, phases, share=share)
        runner, capacity, self._weight_bytes, paths = started
        actor.info.gpu_path, actor.info.tuned = paths.path, paths.tuned
        self._adapters, self._grammars = runner.executor.adapters.cache, runner.masks.grammars if runner.masks else None
        self._adapters.download = partial(connection.download_adapter, settings) if settings.join else None
        self._peak_device_bytes = partial(peak_device_bytes, runner.device)
        actor.memory, self._pages = share.memory, runner.page_store
        if settings.kv_offload_folder:
            signal.signal(signal.SIGTERM, self._stop_after_writes)
        if share.use_threads is None or actor.settings.fixes_model:
            return runner, capacity
        threads = (share.threads, host.usable_cores() // (settings.ranks * settings.replicas))
        return SharedCores(runner, actor.deployment_folder.busy_file, given.slot, *threads, share.use_threads), capacity

    def _stop_after_writes(self, number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        if self._pages and self._pages.folder:
            self._pages.folder.finish_writes(limits.KV_WRITES_AT_STOP_S)
        signal.raise_signal(number)

    def _note_attempt(self, part: Part | None) -> None:
        """Tells the supervisor which part of the GPU's path is being tried, and sets the watchdog in case it hangs."""
        actor = self._actor
        step_timeout_s = actor.settings.step_timeout_s or _STEP_TIMEOUTS_S["cuda"]
        actor.expect_progress(_STEPS_PER_PHASE * step_timeout_s if part else 0)
        # A `--gpu-trial` is wanted for its own sake, so its failure ends start-up.
        if not actor.settings.gpu_trial:
            actor.folder.attempt_file(actor.name).write_text(part or "", encoding="utf-8")

    def run(self) -> None:
        actor, socket = self._actor, self._socket
        backgrounds = [one for one in (self._adapters, self._grammars, self._pages) if one]
        poller = Poller(socket, actor.control, *(one.wake_fd for one in backgrounds))
        while True:
            for message in socket.receive():
                if isinstance(message, Step):
                    actor.note_work()
                    if not self._loop.busy:
                        actor.expect_progress(self._step_timeout_s)
                    self._loop.launch(message)
                    self._answer(may_wait=False)
                    if grammars := self._grammars:  # steps may keep coming, and a request waits for this
                        grammars.collect()
                    if pages := self._pages:
                        pages.collect()
                else:
                    self._handle(message)
            self._answer(may_wait=True)
            for background in backgrounds:
                background.collect()
            actor.poll_supervisor()
            connection.check_keys(socket, actor.settings)
            if not self._loop.busy:
                actor.expect_progress()
                if not poller.wait() and actor.info.state == "ready":
                    self._report()

    def _answer(self, may_wait: bool) -> None:
        for reply in self._loop.replies(may_wait):
            self._actor.expect_progress(self._step_timeout_s)
            if self._answers:
                self._socket.send(reply)

    def _handle(self, message: Message) -> None:
        actor, adapters, grammars = self._actor, self._adapters, self._grammars
        match message:
            case FetchAdapter() if adapters:
                adapters.fetch(message.digest, self._socket.send)
            case DropAdapter() if adapters:
                adapters.drop(message.digest)
            case TokenBytes() | CompileGrammar() | DropGrammar() if grammars:
                grammars.handle(message, self._socket.send)
            case CompileGrammar() if self._answers:
                self._socket.send(GrammarCompiled(message.key, "the workers are fake"))
            case _ if self._pages and isinstance(message, OffloadMessage):
                self._pages.handle(message, self._socket.send)
            case Welcome():
                if self._pages:
                    self._pages.forget()
                if grammars:
                    grammars.forget()
                if adapters:
                    adapters.forget()
                info = replace(actor.info, state="ready", weight_bytes=self._weight_bytes)
                place, guest = (actor.replica, actor.rank, self._ranks), bool(actor.settings.join)
                self._socket.send(Join(*place, self._capacity, actor.group, info, guest))
            case Joined():
                self._report()
            case Refusal():
                raise RefusedError(f"the scheduler refused this replica: {message.reason}")
            case Lost() if self._ranks > 1:
                raise OctavoError("it lost the scheduler, so the ranks may no longer agree on the next step")
            case Lost():
                log.warning("lost the scheduler, and will join again: %s", message.reason)
                while self._loop.busy:  # replies to a lost session must not reach the next one
                    self._answer(may_wait=True)

    def _report(self) -> None:
        self._actor.report_ready(self._peak_device_bytes(), self._weight_bytes)


def _weights_digest(settings: Settings, files: ModelFiles) -> str:
    """A digest by which the scheduler tells that this replica runs the same weights as the others."""
    if settings.fake_workers or settings.random_weights:
        return "fake" if settings.fake_workers else f"random {settings.quantize}"
    digest = hashlib.sha256(str(settings.quantize).encode())
    paths = sorted(files.folder.glob("*.safetensors")) or sorted(files.folder.glob("pytorch_model*.bin"))
    for path in files.gguf.paths if files.gguf else paths:
        with path.open("rb") as file:
            size_bytes = file.seek(0, os.SEEK_END)
            for sample in range(_SAMPLES):
                file.seek(size_bytes * sample // _SAMPLES)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def main(actor: Actor) -> None:
    settings = actor.settings
    if actor.rank:  # the other ranks would only repeat what the first says
        logging.getLogger("octavo").setLevel(logging.DEBUG if settings.log_level == "debug" else logging.ERROR)
    if settings.join:
        connection.try_keys(actor)
    # With this package, importing some of `transformers`' models downloads code from the hub and runs it.
    sys.modules["kernels"] = None  # type: ignore[assignment]
    Worker(actor).run()

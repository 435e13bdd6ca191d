"""The tokenizer's process."""

import contextlib
import logging
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from octavo.protocol import host
from octavo.protocol.actor import Actor, importing, run_actor
from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import ErrorInfo, RequestError
from octavo.protocol.messages.pooling import Pool
from octavo.protocol.messages.requests import Chat, Failed, Options, Transcribe, Updates
from octavo.protocol.messages.resuming import Isolate
from octavo.protocol.pooling.reader import read_pooling
from octavo.protocol.storage.model_files import ModelFiles
from octavo.protocol.storage.speech_models import speech_tasks
from octavo.protocol.time_slices import TimeSlice
from octavo.protocol.transport.codec import FrameError, Message
from octavo.protocol.transport.sockets import ClientSocket, Lost, Poller, ServerSocket
from octavo.services.tokenizer.images.config import read_setup
from octavo.services.tokenizer.images.tokenizer import ImageTokenizer
from octavo.services.tokenizer.inputs.chat import Conversation
from octavo.services.tokenizer.inputs.processor import InputProcessor
from octavo.services.tokenizer.inputs.thread_pool import EncodingPool
from octavo.services.tokenizer.params.defaults import read_defaults
from octavo.services.tokenizer.resuming.clock import use_request_time
from octavo.services.tokenizer.resuming.isolation import Isolation
from octavo.services.tokenizer.tokenizer import FromClient, FromScheduler, Tokenizer
from octavo.services.tokenizer.tracing import trace_requests
from octavo.services.tokenizer.vocabulary import load_vocabulary

log = logging.getLogger(__name__)

# A thread that encodes a long prompt gives the GIL back this soon. The loop needs it anew after each socket call.
_SWITCH_INTERVAL_S = 0.0005
# When the scheduler's events have queued up, each turn costs the gateway one socket write for every stream. A longer
# turn puts more tokens in each write. With no queue, a turn ends as soon as the socket is empty.
_SCHEDULER_SLICES = 5


def _read_messages(tokenizer: Tokenizer, isolation: Isolation, scheduler: ClientSocket, clients: ServerSocket) -> None:
    """Reads from both sockets for a limited time. The rest waits as frames, which take far less memory."""
    time_slice = TimeSlice(_SCHEDULER_SLICES)
    for message in scheduler.receive():
        tokenizer.handle_scheduler(message)
        if time_slice.spent:
            break
    time_slice = TimeSlice()
    for client, message in clients.receive():
        tokenizer.totals.dropped_frames = clients.dropped_frames
        isolation.handle_client(client, message)
        if time_slice.spent and not isinstance(message, Lost):  # the same peer's `Hello` may follow it at once
            break


def deliver(send: Callable[[Message], None], message: Message) -> None:
    """Sends a message, splitting it if it is too large. Many long answers with logprobs can end in one step."""
    try:
        send(message)
    except FrameError as error:
        if not isinstance(message, Updates):
            raise
        updates, half = message.updates, len(message.updates) // 2
        if half:
            deliver(send, Updates(updates[:half]))
            deliver(send, Updates(updates[half:]))
        else:
            too_large = ErrorInfo("failed", f"cannot send the answer whole; stream it: {error}")
            send(Updates([Failed(updates[0].id, too_large)]))


def _load(settings: Settings, encoders: EncodingPool, folder: Path) -> tuple[Tokenizer, Any]:
    """Also returns the types of message that it takes from clients."""
    files = ModelFiles(settings.model, settings.revision)
    if pooling := read_pooling(settings, files):
        # These import numpy, which a model that generates can do without.
        from octavo.services.tokenizer.pooling.processor import PoolingProcessor
        from octavo.services.tokenizer.pooling.tokenizer import PoolingTokenizer

        processor = PoolingProcessor.load(settings, files, load_vocabulary(settings, files), pooling)
        return PoolingTokenizer(processor, encoders), FromClient | Pool
    if tasks := speech_tasks(settings, files):
        from octavo.services.tokenizer.speech.processor import SpeechProcessor
        from octavo.services.tokenizer.speech.tokenizer import SpeechTokenizer

        return SpeechTokenizer(SpeechProcessor.load(settings, files, tasks), encoders, folder), FromClient | Transcribe
    defaults, vocabulary = read_defaults(settings, files), load_vocabulary(settings, files)
    if vocabulary:
        use_request_time()
    if vocabulary and vocabulary.chat_template:
        with contextlib.suppress(RequestError):  # compiles and probes the template now, and not in the first request
            Conversation(Chat([{"role": "user", "content": ""}]), Options(), vocabulary)
    digest, images = files.config_digest(settings.hf_overrides), read_setup(settings, files, vocabulary)
    model = InputProcessor(settings, vocabulary, defaults, digest, files.commit, has_image_processor=bool(images))
    return ImageTokenizer(model, encoders, images) if images else Tokenizer(model, encoders), FromClient


def main(actor: Actor) -> None:
    began_s = time.monotonic()
    # transformers imports torch when it can, which would triple this process's memory and start-up time.
    # It imports Pillow too, which only the processes that decode images need.
    sys.modules["torch"] = sys.modules["PIL"] = None  # type: ignore[assignment]
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    encoders = EncodingPool()
    with importing():
        tokenizer, accepted = _load(actor.settings, encoders, actor.shared_folder.path)
        if actor.settings.otlp_traces_endpoint:
            trace_requests(actor, tokenizer, encoders)
    if actor.shared_memory.processes > 1:
        tokenizer.totals.share(actor.shared_memory)
    host.return_freed_memory()
    log.info("loading the tokenizer took %.2f s", time.monotonic() - began_s)

    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    clients = ServerSocket(actor.shared_folder.tokenizer_address(actor.number), accepted | Isolate)
    scheduler = ClientSocket(actor.shared_folder.address("scheduler"), actor.info.role, FromScheduler)
    poller = Poller(clients, scheduler, actor.control, encoders.wake_fd)
    isolation = Isolation(tokenizer.handle_client)
    while True:
        actor.poll_supervisor(poller)
        tokenizer.actors, tokenizer.draining = actor.actors or [actor.info], actor.draining
        tokenizer.now_s = time.monotonic()
        _read_messages(tokenizer, isolation, scheduler, clients)
        if isolation:
            actor.note_work()
        isolation.start_due(tokenizer.now_s)
        encoders.collect()
        to_scheduler, to_clients = tokenizer.flush()
        if tokenizer.totals.memory:  # before a client hears of what it counts
            tokenizer.totals.publish()
        isolation.watch(to_clients, time.monotonic())
        for message in to_scheduler:
            scheduler.send(message)
        for client, message in to_clients:
            deliver(partial(clients.send, client), message)
        if actor.draining and tokenizer.idle and not isolation:
            actor.report_drained()
        elif tokenizer.ready:
            actor.report_ready()
        poller.wait(min(tokenizer.next_work_s, isolation.next_work_s) - time.monotonic())


if __name__ == "__main__":
    run_actor("tokenizer", main)

"""The tokenizer of a speech model. Each window of a file is a request of its own in the scheduler.

Files take turns, a window at a time, and only as many windows are made as the replicas have slots. So a long file keeps
no short one waiting, and a queue of files holds no features.
"""

import secrets
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from octavo.protocol.errors import ErrorInfo, OverloadedError, RequestError
from octavo.protocol.messages.pooling import wrong_task
from octavo.protocol.messages.requests import Accepted, Finished, Transcribe
from octavo.protocol.messages.resuming import Origin
from octavo.protocol.messages.sequences import Ended, Event, Prefilled, PromptScores, Started, Tokens
from octavo.protocol.storage.audio_uploads import is_upload
from octavo.protocol.transport.codec import Message
from octavo.protocol.transport.sockets import Peer
from octavo.services.tokenizer.inputs.prompts import PromptEncoder
from octavo.services.tokenizer.inputs.thread_pool import EncodingPool
from octavo.services.tokenizer.request_state import RequestState
from octavo.services.tokenizer.resuming.replay import origin_of
from octavo.services.tokenizer.speech.processor import SpeechProcessor
from octavo.services.tokenizer.speech.transcription import Transcription
from octavo.services.tokenizer.tokenizer import Tokenizer

_DECODING_THREADS = 2


class SpeechTokenizer(Tokenizer):
    def __init__(self, model: SpeechProcessor, encoders: EncodingPool, folder: Path) -> None:
        super().__init__(model, encoders)
        self._processor, self._folder = model, folder
        self._decoders = ThreadPoolExecutor(_DECODING_THREADS)
        # These are by the tokenizer's ids. A file that has its turn is being read, or has a window in the scheduler.
        self._files: dict[int, Transcription] = {}
        self._queue: deque[int] = deque()
        self._turns: set[int] = set()

    def flush(self) -> tuple[list[Message], list[tuple[Peer, Message]]]:
        while self._queue and len(self._turns) < self._most_turns():
            if entry := self._open.get(self._queue.popleft()):
                self._turns.add(entry.id)
                self._encoders.start(self._decoders, self._files[entry.id].read, partial(self._note_read, entry))
        return super().flush()

    def _most_turns(self) -> int:
        """The scheduler refuses no window while it has fewer than `--max-waiting`, from all tokenizers."""
        slots = self.capacity.slots * self.capacity.replicas if self.capacity else 1
        return min(slots, max(self._settings.max_waiting // self._settings.tokenizers, 1))

    def _accept(self, entry: RequestState) -> None:
        request = entry.request
        if reason := wrong_task(
            request.task if isinstance(request, Transcribe) else "generate", self._processor.abilities
        ):
            raise RequestError(reason, "model")
        if len(self._files) >= self._most_turns() + (limit := self._settings.max_waiting) and not origin_of(request):
            raise OverloadedError(f"the queue is full, with {limit} requests (--max-waiting)")
        super()._accept(entry)

    def _encode(self, entry: RequestState, prompts: PromptEncoder, adapter_error: ErrorInfo | None = None) -> None:
        request = entry.request
        assert isinstance(request, Transcribe)

        def begin(_: None) -> None:
            if adapter_error:
                raise adapter_error.exception()
            if not is_upload(Path(request.audio_path), self._folder):
                raise RequestError("is not among this deployment's uploads", "file")
            origin = origin_of(request) or Origin(self._adapters.digest(entry.id), secrets.randbits(63))
            if request.options.seed is None:  # so that it comes out the same if it is asked again
                request.options.seed = origin.seed
            self._files[entry.id] = Transcription(request, self._processor, prompts.capacity)
            entry.accepted = Accepted(request.id, origin=origin)
            self._queue.append(entry.id)

        self._go_on(entry, begin, lambda: None)

    def _note_read(self, entry: RequestState, result: Callable[[], None]) -> None:
        def go_on() -> None:
            result()
            if entry.accepted and self._files[entry.id].recording.is_scanned:
                self._tell(entry.client, entry.accepted)
                entry.accepted = None
                entry.stats.queue(self.now_s)
            self._advance(entry)

        if entry.id in self._open:
            self._guarded(entry, go_on)

    def _advance(self, entry: RequestState) -> None:
        """Submits the file's window if it has one, and otherwise ends its turn."""
        if (file := self._files[entry.id]).window:
            submit = file.submit(entry.id)
            submit.adapter = self._adapters.digest(entry.id)
            entry.finished = entry.finished or Finished(entry.id, 0, 0, 0, [])
            self._to_scheduler.append(self._lists.deduplicate(submit))
        elif file.is_done:
            self._forget(entry, "length" if file.was_cut else "stop")
            self._tell(entry.client, file.ending())
        else:
            self._turns.remove(entry.id)
            self._queue.append(entry.id)

    def _handle_event(self, event: Event) -> None:
        if (entry := self._open.get(event.id)) is None or (isinstance(event, Ended) and event.error):
            super()._handle_event(event)
        else:
            self._guarded(entry, partial(self._take_event, entry, event))

    def _take_event(self, entry: RequestState, event: Event) -> None:
        assert entry.finished and self.capacity
        file, totals = self._files[entry.id], entry.finished
        if isinstance(event, Started):  # a window's positions count as prompt tokens
            positions = self.capacity.audio_positions
            if not totals.prompt_tokens:
                entry.stats.start(totals, self.now_s)
            totals.prompt_tokens += positions
            entry.stats.count_prompt(positions, event.cached_tokens)
        elif isinstance(event, Prefilled):
            entry.stats.end_prefill(self.now_s)
        elif isinstance(event, Tokens | PromptScores):
            entry.stats.add_tokens(0, len(event.token_ids) if isinstance(event, Tokens) else 0, self.now_s)
            if part := file.feed(event):
                self._tell(entry.client, part)
        elif isinstance(event, Ended):
            if part := file.end_submit():
                self._tell(entry.client, part)
            self._advance(entry)

    def _forget(self, entry: RequestState, outcome: str | ErrorInfo) -> None:
        self._turns.discard(entry.id)
        if file := self._files.pop(entry.id, None):
            self._decoders.submit(file.recording.remove)
        super()._forget(entry, outcome)

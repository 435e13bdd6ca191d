"""The tokenizer of a pooling model. Each input of a request is a sequence of its own in the scheduler.

The scheduler is given only a few steps' worth of inputs at a time, which the open requests share equally. So a request
of thousands of inputs neither fills its queue nor keeps a later one waiting.
"""

import secrets
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from octavo.protocol.errors import STOPPING, ErrorInfo, OverloadedError, UnavailableError, expired
from octavo.protocol.messages.capacity import Capacity
from octavo.protocol.messages.pooling import Pool, Pooled, PooledRows, wrong_task
from octavo.protocol.messages.requests import Abort, Accepted, Failed, Generate
from octavo.protocol.messages.resuming import Origin
from octavo.protocol.messages.sampling import SamplingParams
from octavo.protocol.messages.sequences import Ended, Event, PooledRow, Started, Submit
from octavo.protocol.transport.codec import Message
from octavo.protocol.transport.sockets import Lost, Peer
from octavo.services.tokenizer.deadlines import Deadlines
from octavo.services.tokenizer.inputs.processor import as_error_info
from octavo.services.tokenizer.inputs.submission import cache_scope
from octavo.services.tokenizer.inputs.thread_pool import EncodingPool
from octavo.services.tokenizer.outputs.stats import PoolingStats
from octavo.services.tokenizer.pooling.inputs import EncodedInput, InputEncoder
from octavo.services.tokenizer.pooling.outputs import Rows
from octavo.services.tokenizer.pooling.processor import PoolingProcessor
from octavo.services.tokenizer.resuming.replay import adapter_hold, origin_of
from octavo.services.tokenizer.tokenizer import Tokenizer

_NO_SAMPLING = SamplingParams()
# Inputs wait for this many steps beyond those in flight, so that no replica runs dry while more are sent.
_SPARE_STEPS = 2


@dataclass(slots=True, eq=False)
class _Request:
    """`id` is the tokenizer's. The client's own is in `request`."""

    id: int
    peer: Peer
    request: Pool
    stats: PoolingStats
    # It is random, since the scheduler must not take it for a call of another tokenizer's.
    call_id: int = field(default_factory=partial(secrets.randbits, 63))
    # These are set once all of its inputs are encoded.
    rows: Rows | None = None
    token_counts: list[int] = field(default_factory=list)
    unsent: deque[EncodedInput] = field(default_factory=deque)
    # The inputs that the scheduler has: each one's index, by its id there.
    in_flight: dict[int, int] = field(default_factory=dict)
    tokens_in_flight: int = 0


class PoolingTokenizer(Tokenizer):
    def __init__(self, model: PoolingProcessor, encoders: EncodingPool) -> None:
        super().__init__(model, encoders)
        self._processor, self._time_limits = model, Deadlines()
        # By the tokenizer's id, by the client's, and by that of each input in flight.
        self._requests: dict[int, _Request] = {}
        self._by_client: dict[tuple[Peer, int], _Request] = {}
        self._by_input: dict[int, _Request] = {}
        # The inputs in flight beyond each request's first. They count against `--max-waiting` as requests do.
        self._extra_inputs = 0

    @property
    def idle(self) -> bool:
        return not self._requests

    @property
    def next_work_s(self) -> float:
        return min(super().next_work_s, self._time_limits.next_s)

    def handle_client(self, peer: Peer, message: Message) -> None:
        match message:
            case Pool() if (peer, message.id) not in self._by_client:
                stats = PoolingStats(self._metrics, self.spans, message, self.now_s)
                entry = _Request(next(self._ids), peer, message, stats)
                self._requests[entry.id] = self._by_client[peer, message.id] = entry
                self._try(entry, partial(self._admit, entry))
            case Abort() if (peer, message.id) in self._by_client:
                self._close(self._by_client[peer, message.id], message.error or "abort")
            case Generate():
                reason = self.capacity and wrong_task("generate", self._processor.abilities(self.capacity))
                error = ErrorInfo("invalid", reason, "model") if reason else ErrorInfo("unavailable", "it is not ready")
                self._metrics.endings[error.kind] = self._metrics.endings.get(error.kind, 0) + 1
                self._tell(self._clients[peer], Failed(message.id, error))
            case Lost():
                for entry in [one for one in self._requests.values() if one.peer == peer]:
                    self._close(entry, "abort")
                super().handle_client(peer, message)
            case _:
                super().handle_client(peer, message)

    def handle_scheduler(self, message: Message) -> None:
        if isinstance(message, Lost):
            for entry in list(self._requests.values()):
                self._refuse(entry, ErrorInfo("unavailable", f"the scheduler is gone: {message.reason}"))
        super().handle_scheduler(message)

    def flush(self) -> tuple[list[Message], list[tuple[Peer, Message]]]:
        for own_id, timeout_s in self._time_limits.passed(self.now_s):
            self._refuse(self._requests[own_id], expired(timeout_s))
        return super().flush()

    def _try(self, entry: _Request, step: Callable[[], None]) -> None:
        """Runs one step of a request, unless it has ended meanwhile. Any exception fails that request alone."""
        try:
            if entry.id in self._requests:
                step()
        except Exception as error:
            self._refuse(entry, as_error_info(error))

    def _admit(self, entry: _Request) -> None:
        request, options, settings, capacity = entry.request, entry.request.options, self._settings, self.capacity
        is_new = origin_of(request) is None
        if capacity is None or (self.draining and is_new):
            raise UnavailableError(STOPPING if self.draining else "the model is not ready")
        if len(self._requests) + self._extra_inputs > settings.max_waiting and is_new:
            raise OverloadedError(f"the queue is full, with {settings.max_waiting} requests (--max-waiting)")
        self._processor.validate(request, capacity)
        if timeouts_s := list(filter(None, (options.timeout_s, settings.request_timeout_s))):
            self._time_limits.add(entry.id, min(timeouts_s), entry.stats.arrived_s)
        encoder = InputEncoder(self._processor, capacity, request)
        request.inputs = []  # the encoder lets go of each text once it is read

        def begin(error: ErrorInfo | None) -> None:
            if error:
                raise error.exception()
            self._encode_more(entry, encoder, capacity)

        if options.adapter is None or (options.adapter in settings.model_names and not request.upload):
            begin(None)
        else:
            entry.stats.adapter = options.adapter
            hold = adapter_hold(entry.id, options.adapter, request)
            self._adapters.hold(hold, lambda error: self._try(entry, partial(begin, error)))

    def _encode_more(self, entry: _Request, encoder: InputEncoder, capacity: Capacity) -> None:
        def go_on(result: Callable[[], None]) -> None:
            result()
            if not encoder.done:
                self._encode_more(entry, encoder, capacity)
                return
            entry.token_counts, entry.unsent = encoder.token_counts, encoder.encoded
            entry.stats.queue(self.now_s)
            entry.rows = Rows(self._processor.config, entry.request.options, capacity.pooled_width, len(entry.unsent))
            origin = Origin(self._adapters.digest(entry.id))
            self._tell(self._clients[entry.peer], Accepted(entry.request.id, origin=origin))
            self._feed(entry)

        inputs, size = encoder.next_turn()
        self._encoders.encode(partial(encoder.encode, inputs), size, lambda own: self._try(entry, partial(go_on, own)))

    def _feed(self, entry: _Request) -> None:
        """Sends the scheduler as many of the request's inputs as its share allows, and at least one."""
        assert self.capacity
        capacity, options, sharers = self.capacity, entry.request.options, len(self._requests)
        steps = (capacity.steps_in_flight + _SPARE_STEPS) * capacity.replicas
        scope, adapter = cache_scope(options.cache_salt), self._adapters.digest(entry.id)
        # All tokenizers together keep to half of the queue, or it could refuse a request that has begun.
        most_inputs = self._settings.max_waiting / (2 * self._settings.tokenizers)
        while entry.unsent:
            if entry.in_flight:
                has_share = entry.tokens_in_flight * sharers < steps * capacity.step_tokens
                has_share |= len(entry.in_flight) * sharers < capacity.steps_in_flight * capacity.replicas
                if not has_share or sharers + self._extra_inputs >= most_inputs:
                    return
                self._extra_inputs += 1
            index, (token_ids, params) = len(entry.token_counts) - len(entry.unsent), entry.unsent.popleft()
            submit = Submit(next(self._ids), token_ids, 1, 1, _NO_SAMPLING, scope, pooling=params)
            submit.adapter, submit.priority, submit.call_id = adapter, options.priority, entry.call_id
            self._to_scheduler.append(submit)
            entry.in_flight[submit.id], self._by_input[submit.id] = index, entry
            entry.tokens_in_flight += entry.token_counts[index]

    def _handle_event(self, event: Event) -> None:
        if (entry := self._by_input.get(event.id)) is None:
            super()._handle_event(event)
        elif isinstance(event, Started):
            entry.stats.start_input(entry.token_counts[entry.in_flight[event.id]], event.cached_tokens, self.now_s)
        elif isinstance(event, PooledRow):
            self._take_row(entry, event)
        elif isinstance(event, Ended) and event.error:
            culprit = f"input[{entry.in_flight[event.id]}]" if event.error.kind == "failed" else ""
            self._refuse(entry, replace(event.error, field=culprit))

    def _take_row(self, entry: _Request, row: PooledRow) -> None:
        assert entry.rows
        client, request_id, stats = self._clients[entry.peer], entry.request.id, entry.stats
        del self._by_input[row.id]
        index = entry.in_flight.pop(row.id)
        entry.tokens_in_flight -= entry.token_counts[index]
        self._extra_inputs -= bool(entry.in_flight)
        if part := entry.rows.add(index, row.values):
            self._tell(client, PooledRows(request_id, part))
        if entry.rows.done:
            self._close(entry, "stop")
            totals = (entry.token_counts, stats.cached_tokens, stats.waited_s)
            self._tell(client, Pooled(request_id, entry.rows.width, *totals))
        else:
            self._feed(entry)

    def _refuse(self, entry: _Request, error: ErrorInfo) -> None:
        self._close(entry, error)
        self._tell(self._clients[entry.peer], Failed(entry.request.id, error))

    def _close(self, entry: _Request, outcome: str | ErrorInfo) -> None:
        del self._requests[entry.id], self._by_client[entry.peer, entry.request.id]
        self._time_limits.remove(entry.id)
        self._extra_inputs -= max(len(entry.in_flight) - 1, 0)
        for input_id in entry.in_flight:
            del self._by_input[input_id]
            self._to_scheduler.append(Abort(input_id))
        entry.stats.close(outcome, sum(entry.token_counts), self.now_s)
        self._adapters.release(entry.id)

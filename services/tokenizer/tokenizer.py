"""Tracks every open request. It handles clients' and the scheduler's messages, and `flush` returns what to send."""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from octavo.protocol.errors import STOPPING, ErrorInfo, OverloadedError, RequestError, UnavailableError, expired
from octavo.protocol.messages.adapters import (
    AdapterAnswer,
    AdapterCommand,
    ListAdapters,
    LoadAdapter,
    UnloadAdapter,
)
from octavo.protocol.messages.capacity import Capacity
from octavo.protocol.messages.control import ActorInfo, AskStatus, Load, Status
from octavo.protocol.messages.deduplication import ListSender
from octavo.protocol.messages.requests import (
    Abort,
    Accepted,
    CountFailures,
    Detokenize,
    Detokenized,
    Failed,
    Generate,
    Options,
    ShareOptions,
    Tokenize,
    Tokenized,
    Update,
    Updates,
)
from octavo.protocol.messages.resuming import BeamCheckpoint
from octavo.protocol.messages.sequences import (
    Ended,
    Event,
    Events,
    Expect,
    FinishSequence,
    Prefilled,
    PromptScores,
    Started,
    Tokens,
)
from octavo.protocol.transport.codec import Message
from octavo.protocol.transport.sockets import Hello, Lost, Peer, Welcome
from octavo.services.tokenizer.adapters import AdapterClient
from octavo.services.tokenizer.deadlines import Deadlines
from octavo.services.tokenizer.grammar.compiler_pool import CompilerPool
from octavo.services.tokenizer.inputs.processor import InputProcessor, Prepared, as_error_info
from octavo.services.tokenizer.inputs.prompts import Encoded, PromptEncoder, estimate_size
from octavo.services.tokenizer.inputs.thread_pool import EncodingPool
from octavo.services.tokenizer.outputs.backlog import Backlog
from octavo.services.tokenizer.outputs.choices import Choice
from octavo.services.tokenizer.outputs.stats import RequestStats, Spans
from octavo.services.tokenizer.outputs.totals import RequestTotals
from octavo.services.tokenizer.params.validation import validate_options
from octavo.services.tokenizer.request_state import Client, RequestState
from octavo.services.tokenizer.resuming.clock import rendering_at
from octavo.services.tokenizer.resuming.replay import adapter_hold, make_origin, origin_of, replay

T = TypeVar("T")
_Reply = Callable[[Update], None]
FromClient = Generate | ShareOptions | Tokenize | Detokenize | Abort | CountFailures | AskStatus | AdapterCommand
FromScheduler = Capacity | Events | AdapterAnswer


class Tokenizer:
    def __init__(self, model: InputProcessor, encoders: EncodingPool) -> None:
        self.capacity: Capacity | None = None
        self.spans: Spans | None = None
        self._deadlines, self._backlog = Deadlines(), Backlog()
        # The main loop keeps these three up to date.
        self.actors: list[ActorInfo] = []
        self.draining = False
        self.now_s = 0.0
        self._model, self._settings, self._encoders = model, model.settings, encoders
        self.totals = RequestTotals()
        self._ids, self._metrics = itertools.count(), self.totals.own
        self._open: dict[int, RequestState] = {}
        self._clients: dict[Peer, Client] = {}
        self._coalescing: dict[Choice, tuple[RequestState, int]] = {}
        self._lists = ListSender()
        self._preparing = 0
        self._status_askers: dict[int, tuple[Client, AskStatus]] = {}
        self._to_scheduler: list[Message] = []
        self._uninformed: set[Peer] = set()
        self._updates: defaultdict[Client, list[Update]] = defaultdict(list)
        self._adapters = AdapterClient(lambda message: self._to_scheduler.append(message))
        self._compilers, self._token_bytes_sent = CompilerPool(model.vocabulary), False

    @property
    def ready(self) -> bool:
        return self.capacity is not None

    @property
    def idle(self) -> bool:
        return not self._open

    @property
    def next_work_s(self) -> float:
        """When `flush` has something to do even if no message comes."""
        return self.now_s if self._backlog else self._deadlines.next_s

    def handle_client(self, peer: Peer, message: Message) -> None:
        if isinstance(message, Hello):
            self._clients[peer] = Client(peer)
            self._uninformed.add(peer)
        client = self._clients[peer]
        match message:
            case Generate() if message.id not in client.requests:
                stats = RequestStats(self._metrics, self.spans, message, self.now_s)
                entry = RequestState(next(self._ids), client, message, stats)
                self._open[entry.id] = client.requests[message.id] = entry
                self._guarded(entry, partial(self._accept, entry))
            case ShareOptions(options=Options() as options):
                client.shared_options[message.id] = options
            case ShareOptions():
                client.shared_options.pop(message.id, None)
            case Abort() if message.id in client.requests:
                self._abort(client.requests[message.id], message.error)
            case CountFailures():
                for kind, count in message.counts.items():
                    self._metrics.endings[kind] = self._metrics.endings.get(kind, 0) + count
            case AskStatus():
                self._status_askers[own_id := next(self._ids)] = client, message
                if self.capacity is None:
                    self._answer_status(Status(own_id, Load()))
                else:
                    self._to_scheduler.append(AskStatus(own_id))
            case LoadAdapter() | UnloadAdapter() | ListAdapters() | Tokenize() | Detokenize() if not self.ready:
                self._updates[client].append(Failed(message.id, ErrorInfo("unavailable", "the model is not ready")))
            case LoadAdapter() | UnloadAdapter() | ListAdapters():
                self._adapters.relay(next(self._ids), message, partial(self._tell, client))
            case Tokenize() | Detokenize() if self.capacity:
                self._tokenize(message, self._model.prompts(self.capacity), partial(self._tell, client))
            case Lost():
                for entry in list(client.requests.values()):
                    self._abort(entry, None)
                del self._clients[peer]
                self._updates.pop(client, None)
                self._uninformed.discard(peer)

    def handle_scheduler(self, message: Message) -> None:
        match message:
            case Events():
                self._backlog.dispatch(message, self._handle_event)
            case Capacity():
                self.capacity = message
                self._uninformed = set(self._clients)
            case AdapterAnswer():
                self._adapters.settle(message)
            case Welcome():
                self._to_scheduler.append(Expect(self._model.config_digest, self._settings.names_adapters))
            case Lost():
                self.capacity, self._token_bytes_sent = None, False
                self._to_scheduler.clear()
                self._lists = ListSender()
                error = ErrorInfo("unavailable", f"the scheduler is gone: {message.reason}")
                for entry in list(self._open.values()):
                    self._fail(entry, error)
                self._adapters.fail_waiting(error)
                for own_id in list(self._status_askers):
                    self._answer_status(Status(own_id, Load()))

    def flush(self) -> tuple[list[Message], list[tuple[Peer, Message]]]:
        """Does any work that is due, and returns the messages for the scheduler and those for clients."""
        if self._backlog:
            self._backlog.work(self._handle_event)
        self._send_coalesced()
        for own_id, timeout_s in self._deadlines.passed(self.now_s):
            self._abort(entry := self._open[own_id], error := expired(timeout_s))
            self._updates[entry.client].append(Failed(entry.request.id, error))
        to_clients: list[tuple[Peer, Message]] = []
        if self.capacity and self._uninformed:
            info = self._model.info(self.capacity)
            to_clients += [(peer, info) for peer in self._uninformed]
            self._uninformed.clear()
        to_clients += [(client.peer, Updates(updates)) for client, updates in self._updates.items()]
        self._updates.clear()
        to_scheduler, self._to_scheduler = self._to_scheduler, []
        return to_scheduler, to_clients

    def _tokenize(self, request: Tokenize | Detokenize, prompts: PromptEncoder, reply: _Reply) -> None:
        def work() -> Update:
            if isinstance(request, Tokenize):
                return Tokenized(request.id, [encoding.packed() for encoding in prompts.tokenize(request)])
            return Detokenized(request.id, prompts.detokenize(request.token_ids, request.skip_special_tokens))

        def callback(result: Callable[[], Update]) -> None:
            try:
                reply(result())
            except Exception as error:
                reply(Failed(request.id, as_error_info(error)))

        if (pending := self._encoders.pending) >= self._settings.max_waiting:
            reply(Failed(request.id, ErrorInfo("overloaded", f"{pending} texts are waiting to be encoded")))
        elif isinstance(request, Detokenize):
            self._encoders.encode(work, len(request.token_ids), callback)
        else:
            size = estimate_size(request.chat, request.options or Options()) if request.chat else 0
            self._encoders.encode(work, size + sum(len(text) + 10 for text in request.texts), callback)

    def _guarded(self, entry: RequestState, action: Callable[[], None]) -> None:
        """Runs one step of a request. Any exception fails that request, and no other."""
        try:
            action()
        except Exception as error:
            self._fail(entry, as_error_info(error))

    def _accept(self, entry: RequestState) -> None:
        if (shared_id := entry.request.shared_options) is not None:
            if shared_id not in entry.client.shared_options:
                raise UnavailableError("the connection was lost while the prompts were being sent")
            entry.request.options = entry.client.shared_options[shared_id]
        options, capacity, origin = entry.request.options, self.capacity, origin_of(entry.request)
        if capacity is None or (self.draining and not origin):
            raise UnavailableError(STOPPING if self.draining else "the model is not ready")
        if self._preparing >= self._settings.max_waiting and not origin:
            raise OverloadedError(f"{self._preparing} prompts are waiting to be encoded")
        validate_options(options)
        if timeouts_s := list(filter(None, (options.timeout_s, self._settings.request_timeout_s))):
            self._deadlines.add(entry.id, min(timeouts_s), entry.stats.arrived_s)
        entry.rendered_at_s = origin.rendered_at_s if origin else time.time()
        if options.stop_strings and self._model.vocabulary is None:
            raise RequestError("this deployment has no tokenizer, so it has no text to match", "stop_strings")
        names_base = options.adapter in self._settings.model_names and not entry.request.upload
        self._preparing += 1
        if options.adapter is not None and not names_base:
            entry.stats.adapter = options.adapter
            hold = adapter_hold(entry.id, options.adapter, entry.request)
            self._adapters.hold(hold, partial(self._encode, entry, self._model.prompts(capacity)))
        else:
            self._encode(entry, self._model.prompts(capacity))

    def _encode(self, entry: RequestState, prompts: PromptEncoder, adapter_error: ErrorInfo | None = None) -> None:
        options, prompt = entry.request.options, entry.request.prompt

        def work() -> Encoded:
            if adapter_error:
                raise adapter_error.exception()
            if entry.id not in self._open:
                return Encoded([], 0)
            with rendering_at(entry.rendered_at_s):
                return prompts.encode(prompt, options, entry.request.omitted_tokens)

        callback = partial(self._go_on, entry, partial(self._prepare, entry, prompts.capacity))
        self._encoders.encode(work, estimate_size(prompt, options), callback)

    def _go_on(self, entry: RequestState, step: Callable[[T], None], result: Callable[[], T]) -> None:
        """Passes the result of background work to the request's next step, unless the request has ended meanwhile."""
        self._preparing -= 1
        if entry.id in self._open:
            self._guarded(entry, lambda: step(result()))

    def _prepare(self, entry: RequestState, capacity: Capacity, encoded: Encoded) -> None:
        prepared = self._model.prepare(entry.id, entry.request, encoded, capacity)
        entry.truncated_tokens, entry.echo = encoded.truncated_tokens, encoded.echo
        entry.request.prompt = ""  # it may be large, and is not needed again
        if (resume := entry.request.resume) and resume.origin:
            self._preparing += 1
            callback = partial(self._go_on, entry, partial(self._compile, entry, capacity))
            size = sum(output.generated_tokens for output in resume.outputs.values())
            self._encoders.encode(partial(replay, entry.request, resume, prepared, entry.echo), size, callback)
        else:
            self._compile(entry, capacity, prepared)

    def _compile(self, entry: RequestState, capacity: Capacity, prepared: Prepared) -> None:
        if (spec := prepared.spec) is None:
            self._submit(entry, prepared)
            return

        def work() -> str:
            return self._compilers.compile(spec, capacity.vocab_size) if entry.id in self._open else ""

        self._preparing += 1
        callback = partial(self._go_on, entry, partial(self._submit, entry, prepared))
        self._encoders.start(self._compilers.threads, work, callback)

    def _submit(self, entry: RequestState, prepared: Prepared, grammar: str = "") -> None:
        submit, entry.choices, entry.accepted, _ = prepared
        submit.adapter, submit.grammar, submit.call_id = self._adapters.digest(entry.id), grammar, entry.request.call_id
        entry.stats.submit(submit, entry.choices)
        entry.accepted.origin = make_origin(submit, entry.rendered_at_s)
        entry.note_submit(submit, entry.accepted.prompt_tokens)
        if submit.outputs and all(choice.finish_reason for choice in entry.choices):  # only `Finished` was lost
            self._handle_event(Ended(entry.id))
            return
        if grammar and not self._token_bytes_sent:
            self._to_scheduler.append(self._compilers.token_bytes)
            self._token_bytes_sent = True
        self._to_scheduler.append(self._lists.deduplicate(submit))

    def _handle_event(self, event: Event) -> None:
        if (entry := self._open.get(event.id)) is None or entry.finished is None:
            if isinstance(event, Status):
                self._answer_status(event)
            return
        if type(event) is Tokens:  # nearly every event is one, and `match` is slower
            self._handle_tokens(entry, event)
            return
        match event:
            case Accepted() if entry.accepted:
                entry.stats.queue(self.now_s)
                self._updates[entry.client] += entry.accept()
            case Started() if not entry.earlier_usage:
                entry.finished.cached_tokens = event.cached_tokens
                entry.stats.start(entry.finished, self.now_s)
                self._updates[entry.client].append(entry.usage())
            case Prefilled():
                entry.stats.end_prefill(self.now_s)
            case BeamCheckpoint():
                self._updates[entry.client].append(BeamCheckpoint(entry.request.id, event.tokens, event.packed))
            case PromptScores():
                if updates := list(entry.add_prompt_scores(event)):
                    self._updates[entry.client] += updates
            case Ended(error=ErrorInfo() as error):
                self._fail(entry, error)
            case Ended():
                self._forget(entry, "length" if entry.choices[0].finish_reason == "length" else "stop")
                self._updates[entry.client].append(entry.finished)

    def _handle_tokens(self, entry: RequestState, tokens: Tokens) -> None:
        request, index = entry.request, tokens.seq_index
        if (choice := entry.choices[index]).finish_reason:
            return
        try:
            choice.feed(tokens)
        except Exception as error:
            self._to_scheduler.append(Abort(entry.id))
            self._fail(entry, as_error_info(error))
            return
        if request.options.max_new_tokens != 0:
            entry.stats.add_tokens(index, len(tokens.token_ids), self.now_s)
        if choice.finish_reason and not tokens.finish_reason:
            self._to_scheduler.append(FinishSequence(entry.id, index))
        if request.options.coalesce and request.stream and tokens.token_ids and not choice.finish_reason:
            self._coalescing[choice] = entry, index
        elif choice.finish_reason or (request.stream and tokens.token_ids):
            self._updates[entry.client].append(choice.take_delta(request.id, index, entry.truncated_tokens))
        elif not request.stream and choice.generated_tokens >= choice.report_at:
            self._updates[entry.client].append(choice.take_progress(request.id, index))

    def _send_coalesced(self) -> None:
        for choice, (entry, seq) in self._coalescing.items():
            if not choice.finish_reason and entry.id in self._open:
                self._updates[entry.client].append(choice.take_delta(entry.request.id, seq, entry.truncated_tokens))
        self._coalescing.clear()

    def _answer_status(self, status: Status) -> None:
        client, question = self._status_askers.pop(status.id)
        status.id, status.draining = question.id, self.draining
        self.totals.report(status, question.with_metrics)
        status.add_actors(self.actors)
        self._tell(client, status)

    def _abort(self, entry: RequestState, error: ErrorInfo | None) -> None:
        self._forget(entry, error or "abort")
        if entry.finished:
            self._to_scheduler.append(Abort(entry.id))

    def _fail(self, entry: RequestState, error: ErrorInfo) -> None:
        self._send_coalesced()
        self._forget(entry, error)
        self._updates[entry.client].append(Failed(entry.request.id, error))

    def _forget(self, entry: RequestState, outcome: str | ErrorInfo) -> None:
        del self._open[entry.id], entry.client.requests[entry.request.id]
        self._deadlines.remove(entry.id)
        self._backlog.discard(entry.id)
        entry.stats.close(outcome, entry.finished.prompt_tokens if entry.finished else 0, self.now_s)
        self._adapters.release(entry.id)

    def _tell(self, client: Client, update: Update) -> None:
        """Queues an update for a client, unless the session that asked for it has ended."""
        if self._clients.get(client.peer) is client:
            self._updates[client].append(update)

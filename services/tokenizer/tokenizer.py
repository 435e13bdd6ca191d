"""The tokenizer's logic: client and scheduler messages in, `flush` out."""

import itertools
import logging
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from octavo.protocol.adapter_store import AdapterStore
from octavo.protocol.adapters import AdapterFetched, ListAdapters, LoadAdapter, UnloadAdapter
from octavo.protocol.codec import Message
from octavo.protocol.control import ActorInfo, AskStatus, Load, Status
from octavo.protocol.errors import (
    GenerationError,
    OverloadedError,
    Problem,
    RequestError,
    ServingError,
    UnavailableError,
)
from octavo.protocol.requests import (
    Abort,
    Accepted,
    Chat,
    Encoding,
    Failed,
    Finished,
    Generate,
    Options,
    Serving,
    Tokenize,
    Tokenized,
    Update,
    Updates,
)
from octavo.protocol.sequences import Capacity, Ended, Event, Events, PromptScores, Started, StopLane, Tokens
from octavo.protocol.settings import Settings
from octavo.protocol.sockets import Hello, Lost, Peer
from octavo.services.tokenizer.adapter_commands import Command, Preload, run_command
from octavo.services.tokenizer.adapters import Adapters
from octavo.services.tokenizer.choices import Choice, make_choice
from octavo.services.tokenizer.defaults import ModelDefaults
from octavo.services.tokenizer.detokenizer import Detokenizer, decode_prompt
from octavo.services.tokenizer.encoders import Encoders
from octavo.services.tokenizer.prompts import Encoded, Prompts, rough_size
from octavo.services.tokenizer.ranges import check_ranges
from octavo.services.tokenizer.searches import plan_search
from octavo.services.tokenizer.submission import build_submit
from octavo.services.tokenizer.vocabulary import Vocabulary

log = logging.getLogger(__name__)

FromClient = Generate | Tokenize | Abort | AskStatus | Command
FromScheduler = Capacity | Events | AdapterFetched


@dataclass
class _Open:
    """A request between its arrival and its ending. `id` is ours; the client's own is in `request`."""

    id: int
    client: Peer
    request: Generate
    finished: Finished | None = None  # filled in as the facts arrive; None while the prompt is being encoded
    accepted: Accepted | None = None
    accepted_at_s: float = 0.0
    choices: list[Choice] = field(default_factory=list)
    truncated_tokens: int = 0
    adapter_digest: str | None = None


def _as_problem(error: Exception) -> Problem:
    if isinstance(error, ServingError):
        return error.problem()
    log.error("a request could not be prepared", exc_info=error)
    return GenerationError(f"{type(error).__name__}: {error}").problem()


class Tokenizer:
    def __init__(
        self,
        settings: Settings,
        vocabulary: Vocabulary | None,
        defaults: ModelDefaults,
        encoders: Encoders,
        store: AdapterStore,
        commit: str | None,
    ) -> None:
        self.capacity: Capacity | None = None
        self.roster: list[ActorInfo] = []
        self.dropped_frames = 0
        self._settings, self._vocabulary, self._defaults = settings, vocabulary, defaults
        self._encoders, self._commit = encoders, commit
        self._ids = itertools.count()
        self._open: dict[int, _Open] = {}
        self._clients: dict[Peer, dict[int, _Open]] = {}
        self._preparing = 0
        self._status_askers: dict[int, tuple[Peer, int]] = {}
        self._to_scheduler: list[Message] = []
        self._uninformed: set[Peer] = set()
        self._updates: defaultdict[Peer, list[Update]] = defaultdict(list)
        self._adapters = Adapters(settings, store, lambda message: self._to_scheduler.append(message))
        self._preload = Preload(settings.lora, store)

    @property
    def ready(self) -> bool:
        return self.capacity is not None and not self._preload.unfinished

    def handle_client(self, client: Peer, message: Message) -> None:
        match message:
            case Generate() if message.id not in self._clients[client]:
                entry = _Open(next(self._ids), client, message)
                self._open[entry.id] = self._clients[client][message.id] = entry
                self._guarded(entry, partial(self._accept, entry))
            case Abort() if message.id in self._clients[client]:
                self._abort(self._clients[client][message.id])
            case AskStatus() if self.capacity is None:
                self._updates[client].append(Status(message.id, Load(), self.roster))
            case AskStatus():
                self._status_askers[own_id := next(self._ids)] = client, message.id
                self._to_scheduler.append(AskStatus(own_id))
            case LoadAdapter() | UnloadAdapter() | ListAdapters() | Tokenize() if not self.ready:
                self._updates[client].append(Failed(message.id, Problem("unavailable", "the model is not ready")))
            case LoadAdapter() | UnloadAdapter() | ListAdapters():
                run_command(self._adapters, message, partial(self._tell, client, self._clients[client]))
            case Tokenize():
                self._tokenize(message, partial(self._tell, client, self._clients[client]))
            case Hello():
                self._clients[client] = {}
                self._uninformed.add(client)
            case Lost():
                for entry in list(self._clients[client].values()):
                    self._abort(entry)
                del self._clients[client]
                self._updates.pop(client, None)
                self._uninformed.discard(client)

    def handle_scheduler(self, message: Message) -> None:
        match message:
            case Events():
                for event in message.events:
                    self._handle_event(event)
            case Capacity():
                self.capacity = message
                self._uninformed = set(self._clients)
                self._preload.start(self._adapters)
            case AdapterFetched():
                self._adapters.settle(message)
            case Lost():
                self.capacity = None
                self._to_scheduler.clear()
                problem = Problem("unavailable", f"the scheduler is gone: {message.reason}")
                for entry in list(self._open.values()):
                    self._fail(entry, problem)
                self._adapters.fail_waiting(problem)
                for own_id in list(self._status_askers):
                    self._answer_status(Status(own_id, Load()))

    def flush(self) -> tuple[list[Message], list[tuple[Peer, Message]]]:
        """What to send to the scheduler, and what to send to clients."""
        to_clients: list[tuple[Peer, Message]] = []
        if self.capacity and self.ready and self._uninformed:
            serving = self._serving(self.capacity)
            to_clients += [(client, serving) for client in self._uninformed]
            self._uninformed.clear()
        to_clients += [(client, Updates(updates)) for client, updates in self._updates.items()]
        self._updates.clear()
        to_scheduler, self._to_scheduler = self._to_scheduler, []
        return to_scheduler, to_clients

    def _prompts(self, capacity: Capacity) -> Prompts:
        return Prompts(self._vocabulary, capacity, self._settings.max_prompt_tokens)

    def _model(self, options: Options, is_chat: bool) -> ModelDefaults:
        return self._defaults.for_request(options, self._vocabulary.eos_token_id if self._vocabulary else None, is_chat)

    def _serving(self, capacity: Capacity) -> Serving:
        return Serving(
            model=self._settings.public_model_name,
            max_length=capacity.max_length,
            vocab_size=capacity.vocab_size,
            max_waiting=self._settings.max_waiting,
            has_chat_template=bool(self._vocabulary and self._vocabulary.chat_template),
            layer_shapes=capacity.layer_shapes,
            has_encoder=capacity.has_encoder,
            eos_token_ids=self._model(Options(), is_chat=False).eos_token_ids,
            max_prompt_tokens=self._prompts(capacity).most_tokens,
            max_sequences=capacity.slots,
            commit=self._commit,
        )

    def _tokenize(self, request: Tokenize, reply: Callable[[Update], None]) -> None:
        def then(result: Callable[[], list[Encoding]]) -> None:
            try:
                reply(Tokenized(request.id, result()))
            except Exception as error:
                reply(Failed(request.id, _as_problem(error)))

        assert self.capacity
        if self._encoders.pending >= self._settings.max_waiting:
            reply(
                Failed(request.id, Problem("overloaded", f"{self._encoders.pending} texts are waiting to be encoded"))
            )
        else:
            size = sum(len(text) + 10 for text in request.texts)
            self._encoders.encode(partial(self._prompts(self.capacity).tokenize, request), size, then)

    def _guarded(self, entry: _Open, action: Callable[[], None]) -> None:
        """Whatever goes wrong with one request ends that request, and no other."""
        try:
            action()
        except Exception as error:
            self._fail(entry, _as_problem(error))

    def _accept(self, entry: _Open) -> None:
        options, capacity = entry.request.options, self.capacity
        if capacity is None:
            raise UnavailableError("the model is not ready")
        if self._preparing >= self._settings.max_waiting:
            raise OverloadedError(f"{self._preparing} prompts are waiting to be encoded")
        check_ranges(options)
        if options.stop_strings and self._vocabulary is None:
            raise RequestError("this deployment has no tokenizer, so it has no text to match", "stop_strings")
        names_base = options.adapter in self._settings.model_names and not entry.request.upload
        if options.adapter is not None and not names_base:
            entry.adapter_digest = self._adapters.take(options.adapter, entry.request.upload)
        self._preparing += 1
        if entry.adapter_digest:
            self._adapters.when_ready(entry.adapter_digest, partial(self._encode, entry, capacity))
        else:
            self._encode(entry, capacity, None)

    def _encode(self, entry: _Open, capacity: Capacity, adapter_problem: Problem | None) -> None:
        options, prompt = entry.request.options, entry.request.prompt

        def work() -> Encoded:
            if adapter_problem:
                raise adapter_problem.exception()
            wanted = entry.id in self._open
            return self._prompts(capacity).encode(prompt, options) if wanted else Encoded([], 0)

        def then(result: Callable[[], Encoded]) -> None:
            self._preparing -= 1
            if entry.id in self._open:
                self._guarded(entry, lambda: self._submit(entry, result(), capacity))

        self._encoders.encode(work, rough_size(prompt), then)

    def _submit(self, entry: _Open, encoded: Encoded, capacity: Capacity) -> None:
        request, vocabulary, (prompt, entry.truncated_tokens, decoded) = entry.request, self._vocabulary, encoded
        is_chat, options = isinstance(request.prompt, Chat), request.options
        model = self._model(options, is_chat)
        search = plan_search(options, model.options, capacity.slots)
        submit = build_submit(entry.id, prompt, options, search, model, capacity)
        submit.adapter = entry.adapter_digest
        opens = options.decode_alone or is_chat or capacity.has_encoder
        opens = opens or vocabulary is None or vocabulary.special_ids.issuperset(prompt)
        for _ in range(options.choices):
            detokenizer = Detokenizer(vocabulary, not opens, options.skip_special_tokens) if vocabulary else None
            entry.choices.append(make_choice(options, detokenizer, search))
        if options.describe_prompt and capacity.has_encoder:
            decoded = decode_prompt([model.start_token_id], vocabulary, options.skip_special_tokens)
        entry.accepted = Accepted(request.id, len(prompt), submit.sampling.seed, decoded)
        entry.finished = Finished(request.id, len(prompt), 0, submit.sampling.seed, [])
        request.prompt = ""  # it may be large, and is not needed again
        self._to_scheduler.append(submit)

    def _handle_event(self, event: Event) -> None:
        if isinstance(event, Status):
            self._answer_status(event)
        if (entry := self._open.get(event.id)) is None or entry.finished is None:
            return
        match event:
            case Tokens():
                self._handle_tokens(entry, event)
            case Accepted() if entry.accepted:
                self._updates[entry.client].append(entry.accepted)
                entry.accepted, entry.accepted_at_s = None, time.monotonic()
            case Started():
                entry.finished.cached_tokens = event.cached_tokens
                entry.finished.queued_s = time.monotonic() - entry.accepted_at_s
            case PromptScores():
                entry.finished.prompt_logprobs += event.logprobs
            case Ended(problem=Problem() as problem):
                self._fail(entry, problem)
            case Ended():
                self._forget(entry)
                self._updates[entry.client].append(entry.finished)

    def _handle_tokens(self, entry: _Open, tokens: Tokens) -> None:
        choice = entry.choices[tokens.lane]
        if choice.finish_reason:
            return
        choice.feed(tokens)
        if choice.finish_reason and not tokens.finish_reason:
            self._to_scheduler.append(StopLane(entry.id, tokens.lane))
        if choice.has_news if entry.request.stream else choice.finish_reason:
            self._updates[entry.client].append(choice.take_delta(entry.request.id, tokens.lane, entry.truncated_tokens))

    def _answer_status(self, status: Status) -> None:
        client, client_id = self._status_askers.pop(status.id)
        status.load.dropped_frames += self.dropped_frames
        if client in self._clients:
            self._updates[client].append(Status(client_id, status.load, self.roster))

    def _abort(self, entry: _Open) -> None:
        self._forget(entry)
        if entry.finished:
            self._to_scheduler.append(Abort(entry.id))

    def _fail(self, entry: _Open, problem: Problem) -> None:
        self._forget(entry)
        self._updates[entry.client].append(Failed(entry.request.id, problem))

    def _forget(self, entry: _Open) -> None:
        del self._open[entry.id], self._clients[entry.client][entry.request.id]
        if entry.adapter_digest:
            self._adapters.release(entry.adapter_digest)

    def _tell(self, client: Peer, session: dict[int, _Open], update: Update) -> None:
        """For an answer that may come after its client has gone."""
        if self._clients.get(client) is session:
            self._updates[client].append(update)

"""The scheduler process's server. It keeps every open request, and the replicas that have joined.

It has no socket: messages come in through `handle`, and go out through `flush`.
"""

import itertools
import logging
import math
from collections import defaultdict

import msgspec

from octavo.protocol import limits
from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import ErrorInfo
from octavo.protocol.messages.adapters import (
    AdapterFetched,
    HoldAdapter,
    ListAdapters,
    LoadAdapter,
    ReleaseAdapter,
    UnloadAdapter,
)
from octavo.protocol.messages.capacity import Capacity
from octavo.protocol.messages.control import ActorInfo, AskStatus, Load, Status
from octavo.protocol.messages.deduplication import ListReceiver
from octavo.protocol.messages.grammars import GrammarCompiled, TokenBytes
from octavo.protocol.messages.images import Array, ShareImage
from octavo.protocol.messages.metrics import STEP_TOKENS, empty_histogram
from octavo.protocol.messages.offload import MissingPages
from octavo.protocol.messages.requests import Abort, Accepted
from octavo.protocol.messages.sequences import Ended, Expect, FinishSequence, Submit
from octavo.protocol.messages.steps import Join, Joined, Refusal, StepFailed, StepResult
from octavo.protocol.storage.adapter_store import AdapterStore
from octavo.protocol.transport.codec import Message
from octavo.protocol.transport.sockets import Hello, Lost, Peer
from octavo.scheduler.adapters.service import AdapterMessage, AdapterService
from octavo.scheduler.encoder_only import EncoderOnlyScheduler
from octavo.scheduler.membership import Membership
from octavo.scheduler.pipeline import PipelineScheduler
from octavo.scheduler.replica.replica import Replica
from octavo.scheduler.router import Router
from octavo.scheduler.scheduler import Scheduler
from octavo.scheduler.send_queue import SendQueue
from octavo.scheduler.sequence.beam_search import BeamSearchGroup
from octavo.scheduler.sequence.images import Image, read_images, why_not_served
from octavo.scheduler.sequence.pooling import PoolingGroup
from octavo.scheduler.sequence.resuming import can_resume
from octavo.scheduler.sequence.sequence import SequenceGroup

log = logging.getLogger(__name__)

FromTokenizer = Submit | Abort | FinishSequence | AskStatus | AdapterMessage | Expect | TokenBytes | ShareImage
Inbound = FromTokenizer | Join | StepResult | StepFailed | AdapterFetched | GrammarCompiled | MissingPages

_ADAPTED_TOWER = ErrorInfo(
    "invalid",
    "this adapter changes the vision tower, which is not supported. Merge it into the model, or send only text",
)


class SchedulerServer:
    def __init__(self, max_waiting: int, recovery_timeout_s: float = math.inf) -> None:
        # The capacity of the roomiest replica. It outlasts that replica, so that requests are taken while it restarts.
        self.capacity: Capacity | None = None
        self.dropped_frames = 0
        self.now_s = 0.0
        self.actors: list[ActorInfo] = []
        self._max_waiting, self._recovery_timeout_s = max_waiting, recovery_timeout_s
        self._out, self._router, self._membership = SendQueue(), Router(), Membership()
        # By owner and id, each request's unfinished groups.
        self._requests: dict[tuple[Peer, int], list[SequenceGroup]] = {}
        self._tokenizers: set[Peer] = set()
        self._lists: defaultdict[Peer, ListReceiver] = defaultdict(ListReceiver)
        self._shared_images: defaultdict[Peer, dict[bytes, dict[str, Array]]] = defaultdict(dict)
        self._by_rank: dict[Peer, Scheduler] = {}
        self._adapters: AdapterService | None = None
        # The digests of the adapters that are not yet known to be usable.
        self._adapter_checks: set[str] = set()
        self._text_only_adapters: set[str] = set()
        self._token_bytes: TokenBytes | None = None
        self._arrivals, self._replica_numbers, self._ids = itertools.count(), itertools.count(), itertools.count()
        # Every replica's scheduler counts its preemptions and draft tokens here, so that the totals outlast it.
        self._totals, self._step_tokens = Load(), empty_histogram(STEP_TOKENS)
        self._last_loss_s = 0.0

    def serve_adapters(self, settings: Settings, store: AdapterStore) -> AdapterService:
        """Takes charge of adapters' names and files, and starts to load those of `--lora`."""
        self._adapters = AdapterService(settings, store, self._out.send, self._check_adapter)
        self._adapters.preload.start()
        return self._adapters

    def handle(self, peer: Peer, message: Message) -> None:
        match message:
            case StepResult() | StepFailed():
                if scheduler := self._by_rank.get(peer):
                    self._router.wake(scheduler).update(message)
            case Submit():
                self._lists[peer].restore(message)
                for image in message.images:
                    image.inputs = image.inputs or self._shared_images[peer].get(image.digest, {})
                self._submit(peer, message)
            case ShareImage(inputs=dict() as inputs):
                self._shared_images[peer][message.digest] = inputs
            case ShareImage():
                self._shared_images[peer].pop(message.digest, None)
            case Abort():
                if groups := self._requests.get((peer, message.id)):
                    self._end(groups[0], None)
            case FinishSequence():
                if groups := self._requests.get((peer, message.id)):
                    self._stop_seq(groups, message.seq_index)
            case AskStatus():
                self._out.send_event(peer, status := Status(message.id, self.load(), self._membership.actors))
                status.add_actors(self.actors)
                status.step_tokens = self._step_tokens
            case HoldAdapter() | ReleaseAdapter() | LoadAdapter() | UnloadAdapter() | ListAdapters() if self._adapters:
                self._adapters.handle(peer, message)
            case AdapterFetched() if scheduler := self._by_rank.get(peer):
                if answer := self._router.wake(scheduler).replica.adapters.note(message):
                    self._settle_adapter(answer)
            case TokenBytes():
                self._token_bytes = message
            case GrammarCompiled() if scheduler := self._by_rank.get(peer):
                self._router.wake(scheduler).note_grammar(message)
            case MissingPages() if (scheduler := self._by_rank.get(peer)) and scheduler.replica.offloader:
                self._router.wake(scheduler)
                scheduler.replica.offloader.note(message)
            case Hello(name="tokenizer"):
                self._tokenizers.add(peer)
                self._announce({peer})
            case Expect():
                self._membership.expected = message
                self._review_members()
            case Join():
                if self._membership.note_weights(message):
                    self._review_members()
                if not self._refuse_rank(peer, message):
                    self._join(peer, message)
            case Lost():
                self._lose(peer)

    @property
    def has_backlog(self) -> bool:
        """Whether `flush` has more to send even if no message comes."""
        return bool(self._out.backlog)

    def flush(self, hold_steps: bool = False) -> list[tuple[Peer, Message]]:
        unrouted = self._router.unrouted
        while unrouted and self.now_s - unrouted[group := next(iter(unrouted))] > self._recovery_timeout_s:
            self._end(group, self._outage())
        self._router.send_steps()
        return self._out.drain(hold_steps)

    def load(self) -> Load:
        schedulers = self._router.schedulers.values()
        return msgspec.structs.replace(
            self._totals,
            waiting=len(self._requests) - self._totals.running,
            kv_pages_in_use=sum(scheduler.replica.kv_cache.pool.in_use for scheduler in schedulers),
            kv_pages=sum(scheduler.replica.kv_cache.pool.pages for scheduler in schedulers),
            dropped_frames=self.dropped_frames,
            replicas=len(schedulers),
        )

    def _outage(self) -> ErrorInfo:
        wait = f"{self._recovery_timeout_s:g} s (--recovery-timeout-s)"
        return ErrorInfo("unavailable", f"there has been no replica that can run this request for {wait}")

    @property
    def _is_preloading(self) -> bool:
        return bool(self._adapters and self._adapters.preload.unfinished)

    def _announce(self, tokenizers: set[Peer]) -> None:
        """Tells tokenizers the capacity. That makes them ready, so it waits for the adapters of `--lora`."""
        if self.capacity and not self._is_preloading:
            for tokenizer in tokenizers:
                self._out.send(tokenizer, self.capacity)

    def _check_adapter(self, digest: str) -> None:
        """Has a replica load an adapter, to learn whether it is usable. With no replica, it waits for one to join."""
        self._adapter_checks.add(digest)
        able = (one for one in self._router.schedulers.values() if one.replica.capacity.adapter_slots)
        if (scheduler := next(able, None)) and self._router.wake(scheduler).replica.adapters.fetch(digest):
            self._settle_adapter(AdapterFetched(digest, 0))

    def _settle_adapter(self, answer: AdapterFetched) -> None:
        self._adapter_checks.discard(answer.digest)
        if self._adapters:
            was_preloading = self._is_preloading
            self._adapters.registry.settle(answer)
            if was_preloading:
                self._announce(self._tokenizers)
        groups = itertools.chain.from_iterable(self._requests.values())
        if answer.changes_tower:
            self._text_only_adapters.add(answer.digest)
            for group in [one for one in groups if one.adapter == answer.digest and one.images]:
                self._end(group, _ADAPTED_TOWER)
        elif answer.fault:
            for group in [one for one in groups if one.adapter == answer.digest and not one.is_running]:
                reason = f"its adapter could not be loaded: {answer.fault}"
                self._end(group, ErrorInfo("unavailable" if answer.unavailable else "failed", reason))

    def _submit(self, peer: Peer, request: Submit) -> None:
        if self.capacity is None:
            self._out.send_event(peer, Ended(request.id, ErrorInfo("unavailable", "the model is still loading")))
            return
        images = read_images(request, self.capacity.images.token_id if self.capacity.images else 0)
        if error := self._refusal(request, images, self.capacity):
            self._out.send_event(peer, Ended(request.id, error))
        elif (peer, request.id) not in self._requests:
            kind = BeamSearchGroup if request.beams else PoolingGroup if request.pooling else SequenceGroup
            group = kind(peer, request, next(self._arrivals), self.capacity.rescale_past)
            self._requests[peer, request.id], group.token_bytes = group.request_groups, self._token_bytes
            group.images = images
            self._router.route(group, self.now_s)
            self._out.send_event(peer, Accepted(request.id))

    def _refusal(self, request: Submit, images: list[Image], capacity: Capacity) -> ErrorInfo | None:
        if request.outputs:  # it had its place in the queue before its tokenizer was lost
            if not can_resume(request):
                return ErrorInfo("invalid", "the output from which to resume does not suit the request")
        elif len(self._requests) - self._totals.running >= self._max_waiting:
            return ErrorInfo("overloaded", f"the queue is full, with {self._max_waiting} requests (--max-waiting)")
        if not self._router.schedulers and self.now_s - self._last_loss_s > self._recovery_timeout_s:
            return self._outage()
        if request.adapter and not capacity.adapter_slots:
            return ErrorInfo("invalid", "this deployment has no adapter slots")
        if request.grammar and (request.beams or self._token_bytes is None):
            return ErrorInfo("invalid", "a grammar needs the tokens' bytes, and no beams")
        if images and request.adapter in self._text_only_adapters:
            return _ADAPTED_TOWER
        if images and (reason := why_not_served(images, len(request.prompt) // 4, capacity)):
            return ErrorInfo("invalid", reason)
        # The tokenizer gives users the detailed refusal. This check keeps the queue live whatever is sent.
        prompt_tokens, position_bytes = len(request.prompt) // 4, 4 * max(request.encoder_width, 1)
        encoder_tokens = len(request.encoder_input) // position_bytes
        length = prompt_tokens + request.max_new_tokens
        if (
            len(request.prompt) % 4
            or request.id.bit_length() > 63
            or len(request.encoder_input) % position_bytes
            or not (request.encoder_width > 1 if capacity.audio_positions else request.encoder_width == 1)
            or min(prompt_tokens, request.max_new_tokens) < 1
            or bool(request.pooling) != bool(capacity.pooled_width)
            or bool(encoder_tokens) != capacity.has_encoder
            or (request.beams and request.num_seqs > limits.BEAMS)
            or not capacity.can_hold(prompt_tokens, length, request.num_seqs, encoder_tokens)
        ):
            return ErrorInfo("invalid", "the request can never fit in this deployment's KV cache")
        return None

    def _stop_seq(self, groups: list[SequenceGroup], choice: int) -> None:
        seq = next((seq for group in groups for seq in group.seqs if seq.choice == choice), None)
        if seq is None or (group := seq.group).in_lockstep:
            return
        if len(group.seqs) == 1:
            self._end_group(group, None)
        elif group.replica is not None and group.is_running:
            self._router.wake(self._router.schedulers[group.replica]).stop_seq(seq)
        else:
            group.seqs.remove(seq)

    def _end_group(self, group: SequenceGroup, error: ErrorInfo | None) -> None:
        """Ends a group. Its request ends too if the group failed, or was the last."""
        if error or len(group.request_groups) == 1:
            self._end(group, error)
        else:
            self._discard(group)

    def _end(self, group: SequenceGroup, error: ErrorInfo | None) -> None:
        """Ends the group's whole request, unless another of its groups has just done so."""
        if self._requests.pop((group.owner, group.id), None):
            for part in group.request_groups[:]:
                self._discard(part)
            self._out.send_event(group.owner, Ended(group.id, error))

    def _discard(self, group: SequenceGroup) -> None:
        self._router.withdraw(group)
        # These break the cycles, so that the tokens are freed now.
        group.request_groups.remove(group)
        group.seqs.clear()

    def _review_members(self) -> None:
        for rank, join in list(self._membership.joined.items()):
            self._membership.note_weights(join)
            self._refuse_rank(rank, join)

    def _refuse_rank(self, peer: Peer, join: Join) -> bool:
        if reason := self._membership.objection(join):
            log.warning("turned away a rank on %r: %s", join.info and join.info.host, reason)
            self._lose(peer)
            self._out.send(peer, Refusal(reason))
        return bool(reason)

    def _join(self, peer: Peer, join: Join) -> None:
        # A rank can come back before the news that its last connection was lost.
        for other, earlier in self._membership.ranks_with(join).items():
            if earlier.rank == join.rank:
                self._lose(other)
        self._membership.joined[peer] = join
        if len(ranks := list(self._membership.ranks_with(join))) < join.ranks:
            return
        replica = Replica(next(self._replica_numbers), join.capacity, join.ranks, self._ids, self._totals)
        kind: type[Scheduler] = EncoderOnlyScheduler if join.capacity.is_encoder_only else Scheduler
        if join.capacity.stages > 1:
            kind = PipelineScheduler
        self._router.add(scheduler := kind(replica, ranks, self._out, self._end_group, self._totals, self._step_tokens))
        for rank in ranks:
            self._by_rank[rank] = scheduler
            self._out.send(rank, Joined())
        capacities = (one.replica.capacity for one in self._router.schedulers.values())
        roomiest = max(capacities, key=lambda one: (one.adapter_slots > 0, bool(one.images), one.max_length, one.pages))
        self.capacity = msgspec.structs.replace(roomiest, replicas=len(self._router.schedulers))
        self._announce(self._tokenizers)
        for digest in list(self._adapter_checks):
            self._check_adapter(digest)

    def _lose(self, peer: Peer) -> None:
        self._membership.joined.pop(peer, None)
        if scheduler := self._by_rank.get(peer):
            for rank in scheduler.ranks:
                del self._by_rank[rank]
            self._router.remove(scheduler, self.now_s)
            self._last_loss_s = self.now_s
            for digest in list(self._adapter_checks):
                self._check_adapter(digest)
        self._tokenizers.discard(peer)
        if self._adapters:
            self._adapters.lose(peer, self.now_s)
        self._lists.pop(peer, None)
        self._shared_images.pop(peer, None)
        for group in [groups[0] for (owner, _), groups in self._requests.items() if owner == peer]:
            self._end(group, None)
        self._out.forget(peer)

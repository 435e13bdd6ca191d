"""The scheduler's logic: messages in through `handle`, messages out through `flush`."""

import itertools

from octavo.protocol import limits
from octavo.protocol.adapters import AdapterFetched, FetchAdapter
from octavo.protocol.codec import Message
from octavo.protocol.control import AskStatus, Load, Status
from octavo.protocol.errors import Problem
from octavo.protocol.requests import Abort, Accepted
from octavo.protocol.sequences import Capacity, Ended, StopLane, Submit
from octavo.protocol.sockets import Hello, Lost, Peer
from octavo.protocol.steps import Join, StepFailed, StepResult
from octavo.scheduler.groups import Group
from octavo.scheduler.outbox import Outbox
from octavo.scheduler.pipeline import Pipeline
from octavo.scheduler.replica import Replica
from octavo.scheduler.waiting import WaitingQueue

Inbound = Submit | Abort | StopLane | AskStatus | Join | StepResult | StepFailed | FetchAdapter | AdapterFetched


class Scheduler:
    def __init__(self, max_waiting: int) -> None:
        self.capacity: Capacity | None = None
        self.dropped_frames = 0
        self._max_waiting = max_waiting
        self._queue = WaitingQueue()
        self._outbox = Outbox()
        self._groups: dict[tuple[Peer, int], Group] = {}
        self._tokenizers: set[Peer] = set()
        self._joined: dict[Peer, Join] = {}
        self._pipelines: dict[int, Pipeline] = {}
        # By digest, the tokenizers that wait to hear whether an adapter is usable.
        self._checks: dict[str, set[Peer]] = {}
        self._arrivals = itertools.count()
        self._step_ids = itertools.count()

    def handle(self, peer: Peer, message: Message) -> None:
        match message:
            case StepResult() | StepFailed():
                if pipeline := self._pipeline_of(peer):
                    pipeline.apply(message)
            case Submit():
                self._submit(peer, message)
            case Abort():
                if group := self._groups.get((peer, message.id)):
                    self._end(group, None)
            case StopLane():
                if group := self._groups.get((peer, message.id)):
                    self._stop_lane(group, message.lane)
            case AskStatus():
                self._outbox.tell(peer, Status(message.id, self.load()))
            case FetchAdapter():
                self._checks.setdefault(message.digest, set()).add(peer)
                self._check_adapter(message.digest)
            case AdapterFetched():
                if (pipeline := self._pipeline_of(peer)) and (answer := pipeline.replica.adapters.note(message)):
                    self._settle_adapter(answer)
            case Hello(name="tokenizer"):
                self._tokenizers.add(peer)
                if self.capacity:
                    self._outbox.send(peer, self.capacity)
            case Join():
                self._join(peer, message)
            case Lost():
                self._lose(peer)

    def flush(self) -> list[tuple[Peer, Message]]:
        for pipeline in self._pipelines.values():
            pipeline.fill(self._step_ids)
        return self._outbox.drain()

    def load(self) -> Load:
        pipelines = self._pipelines.values()
        return Load(
            running=len(self._groups) - len(self._queue),
            waiting=len(self._queue),
            kv_pages_in_use=sum(pipeline.replica.pool.in_use for pipeline in pipelines),
            kv_pages=sum(pipeline.replica.pool.pages for pipeline in pipelines),
            preemptions=sum(pipeline.planner.preemptions for pipeline in pipelines),
            dropped_frames=self.dropped_frames,
        )

    def _pipeline_of(self, rank: Peer) -> Pipeline | None:
        return self._pipelines.get(join.replica) if (join := self._joined.get(rank)) else None

    def _check_adapter(self, digest: str) -> None:
        """With no replica at hand, it is asked again when one joins."""
        if (pipeline := next(iter(self._pipelines.values()), None)) and pipeline.replica.adapters.fetch(digest):
            self._settle_adapter(AdapterFetched(digest, 0))

    def _settle_adapter(self, answer: AdapterFetched) -> None:
        for tokenizer in self._checks.pop(answer.digest, set()) & self._tokenizers:
            self._outbox.send(tokenizer, answer)
        if answer.fault:
            for group in [one for one in self._groups.values() if one.adapter == answer.digest and one.replica is None]:
                self._end(group, Problem("failed", f"its adapter could not be loaded: {answer.fault}"))

    def _submit(self, peer: Peer, request: Submit) -> None:
        if self.capacity is None:
            self._outbox.tell(peer, Ended(request.id, Problem("unavailable", "the model is still loading")))
        elif problem := self._refusal(request, self.capacity):
            self._outbox.tell(peer, Ended(request.id, problem))
        elif (peer, request.id) not in self._groups:
            group = Group(peer, request, next(self._arrivals), self.capacity.rescale_past)
            self._groups[peer, request.id] = group
            self._queue.add(group)
            self._outbox.tell(peer, Accepted(request.id))

    def _refusal(self, request: Submit, capacity: Capacity) -> Problem | None:
        if len(self._queue) >= self._max_waiting:
            return Problem("overloaded", f"the queue is full, with {self._max_waiting} requests (--max-waiting)")
        if request.adapter and not capacity.adapter_slots:
            return Problem("invalid", "this deployment has no adapter slots")
        # The tokenizer gives users the detailed refusal. This check keeps the queue live whatever is sent.
        prompt_tokens, source_tokens = len(request.prompt) // 4, len(request.source) // 4
        if (
            len(request.prompt) % 4
            or len(request.source) % 4
            or min(prompt_tokens, request.max_new_tokens) < 1
            or not (1 <= source_tokens <= capacity.max_length if capacity.has_encoder else source_tokens == 0)
            or not 1 <= request.lanes <= min(capacity.slots, limits.BEAMS if request.beams else capacity.slots)
            or prompt_tokens + request.max_new_tokens > capacity.longest(prompt_tokens, request.lanes, source_tokens)
        ):
            return Problem("invalid", "the request can never fit in this deployment's KV cache")
        return None

    def _stop_lane(self, group: Group, choice: int) -> None:
        lane = next((lane for lane in group.lanes if lane.choice == choice), None)
        if lane is None or group.search:
            return
        if len(group.lanes) == 1:
            self._end(group, None)
        elif group.replica is None:
            group.lanes.remove(lane)
        else:
            self._pipelines[group.replica].stop_lane(lane)

    def _end(self, group: Group, problem: Problem | None) -> None:
        del self._groups[group.owner, group.id]
        if group.replica is None:
            self._queue.remove(group)
        else:
            self._pipelines[group.replica].replica.remove(group)
        group.lanes.clear()  # breaks the cycle, so that the tokens are freed now
        self._outbox.tell(group.owner, Ended(group.id, problem))

    def _join(self, peer: Peer, join: Join) -> None:
        # A restarted rank can arrive before the news that its predecessor died.
        for other, earlier in list(self._joined.items()):
            if (earlier.replica, earlier.rank) == (join.replica, join.rank):
                self._lose(other)
        self._joined[peer] = join
        ranks = [other for other, joined in self._joined.items() if joined.replica == join.replica]
        if len(ranks) < join.ranks:
            return
        replica = Replica(join.replica, join.capacity, join.ranks)
        self._pipelines[join.replica] = Pipeline(replica, ranks, self._queue, self._outbox, self._end)
        self.capacity = join.capacity
        for tokenizer in self._tokenizers:
            self._outbox.send(tokenizer, join.capacity)
        for digest in list(self._checks):
            self._check_adapter(digest)

    def _lose(self, peer: Peer) -> None:
        if (join := self._joined.pop(peer, None)) and (pipeline := self._pipelines.pop(join.replica, None)):
            pipeline.evacuate()
            for digest in list(self._checks):
                self._check_adapter(digest)
        self._tokenizers.discard(peer)
        for group in [group for group in self._groups.values() if group.owner == peer]:
            self._end(group, None)
        self._outbox.forget(peer)

"""Sequences, and the sequence group that holds one for each of a request's choices.

A group's sequences run and wait together. A request may be split into several groups, so that only some choices wait.
"""

import copy
import hashlib
from array import array
from collections.abc import Callable
from operator import attrgetter
from typing import Literal

from octavo.protocol.messages.grammars import TokenBytes
from octavo.protocol.messages.requests import FinishReason
from octavo.protocol.messages.sequences import Submit, Tokens
from octavo.protocol.messages.steps import NO_TOKEN, Admission, NewSequence, StepResult
from octavo.protocol.transport import codec
from octavo.protocol.transport.sockets import Peer
from octavo.scheduler.send_queue import SendQueue
from octavo.scheduler.sequence.draft_length import DraftLength
from octavo.scheduler.sequence.images import Image, page_identity
from octavo.scheduler.sequence.page_table import PageTable
from octavo.scheduler.sequence.stop_checker import cached_stop_checker

BY_ARRIVAL = attrgetter("arrival")
NO_EPOCH = -1
UNLIMITED = 2**30 - 1

SequenceStatus = Literal["running", "finished", "not_finite"]


class Sequence:
    """One choice or beam. Its tokens outlive any admission, which is why it can resume on any replica."""

    __slots__ = (
        "_tokens", "allocated", "choice", "collect_tokens", "draft_length", "epoch", "group", "page_keys",
        "prefill_end", "reach", "scheduled", "slot", "tables",
    )  # fmt: skip

    def __init__(self, group: "SequenceGroup", choice: int, prompt: "array[int]") -> None:
        self.group, self.choice, self._tokens = group, choice, prompt
        self.page_keys: list[bytes] = []
        self.draft_length = DraftLength()
        # The rest holds while it runs. Each admission has a new epoch, so that late results can be told apart.
        self.epoch = NO_EPOCH
        self.slot = 0
        # While its newest tokens gather in the replica's slot table, this takes them from its slot.
        self.collect_tokens: Callable[[int], bytes] | None = None
        # An upper bound on the positions that have KV once the steps in flight are done.
        self.scheduled = 0
        # Below this position the sequence is prefilling, and from there on it decodes.
        self.prefill_end = 0
        # The KV cache manager keeps the tables, how many positions have pages, and how many could have pages by now.
        self.tables: list[PageTable] = []
        self.allocated = self.reach = 0

    @property
    def tokens(self) -> "array[int]":
        if self.collect_tokens:
            self._tokens.frombytes(self.collect_tokens(self.slot))
        return self._tokens

    @property
    def computed(self) -> int:
        """A lower bound on the position of its next query, whatever becomes of the draft tokens in flight."""
        return min(self.scheduled, len(self.tokens) - 1)


class SequenceGroup:
    """Sequences that share a prompt and are sampled independently. `BeamSearchGroup` overrides what beams change."""

    # Whether the sequences read one another's pages, and so must advance and end together.
    in_lockstep = False
    why_no_result = "every token was banned, or the model's output was not finite"
    __slots__ = (
        "adapter",
        "arrival",
        "call_id",
        "displaced_others_at",
        "encoder_input",
        "encoder_tokens",
        "failures",
        "fast_path_length",
        "grammar",
        "has_own_keys",
        "has_read_cache",
        "has_started",
        "id",
        "images",
        "is_running",
        "max_length",
        "next_scored",
        "overtaken",
        "owner",
        "priority",
        "prompt_alternatives",
        "prompt_tokens",
        "public_tokens",
        "replica",
        "request_groups",
        "rescale_past",
        "rescaled",
        "root_key",
        "sampling",
        "seqs",
        "stop_checker",
        "token_bytes",
        "turn_began",
    )  # fmt: skip

    def __init__(self, owner: Peer, request: Submit, arrival: int, rescale_past: int | None) -> None:
        prompt, sampling = codec.unpack(request.prompt), request.sampling
        self.owner, self.id, self.priority = owner, request.id, request.priority
        # The second number orders the groups of one request.
        self.arrival = arrival, 0
        self.call_id = -1 - arrival if request.call_id is None else request.call_id
        # The request's unfinished groups, in a list that they all share.
        self.request_groups = [self]
        self.sampling, self.adapter, self.grammar = sampling, request.adapter, request.grammar
        self.token_bytes: TokenBytes | None = None
        self.images: list[Image] = []
        last_is_forced = sampling.last_token_id is not None
        self.stop_checker = cached_stop_checker(tuple(sampling.end_token_ids), sampling.stop_sequences, last_is_forced)
        self.encoder_input = request.encoder_input
        self.encoder_tokens = len(request.encoder_input) // (4 * request.encoder_width)
        # Every page's key derives from this one, so pages are shared only within a scope, adapter and encoder input.
        self.root_key = hashlib.sha256(f"{request.adapter}/".encode() + request.cache_scope).digest()
        if self.encoder_input:
            self.root_key = hashlib.sha256(b"encoder" + self.root_key + self.encoder_input).digest()
        self.prompt_tokens = len(prompt)
        self.max_length = len(prompt) + request.max_new_tokens
        # Other requests may find the pages of this many tokens.
        self.public_tokens = UNLIMITED
        self.rescaled = self.has_read_cache = self.has_own_keys = False
        self._set_limits(rescale_past or UNLIMITED)
        # Unfinished sequences only. The first computes the pages that all of them share.
        self.seqs = [Sequence(self, choice, prompt[:]) for choice in range(request.num_seqs)]
        # The position of the first prompt token whose score is still owed.
        self.next_scored = max(request.first_scored, 1) if request.score_prompt else len(prompt)
        self.prompt_alternatives = request.prompt_alternatives
        # The index of the replica on which it waits or runs.
        self.replica: int | None = None
        self.is_running = self.has_started = False
        # How often it was overtaken since it had generated `turn_began` tokens.
        self.overtaken = self.turn_began = 0
        # How many tokens it had generated when others were last preempted for it.
        self.displaced_others_at = -1
        # How many failures it has been part of since its last token.
        self.failures = 0
        if request.outputs:
            self._restore(request.outputs)
        if all(len(seq.tokens) > self.rescale_past for seq in self.seqs):
            self.rescale()

    def _restore(self, outputs: list[bytes | None]) -> None:
        """Puts a resumed request in the state of one that was preempted."""
        self.seqs = [seq for seq in self.seqs if outputs[seq.choice] is not None]
        for seq in self.seqs:
            seq.tokens.frombytes(outputs[seq.choice] or b"")
        self.has_started = any(outputs)

    @property
    def owes_prompt_scores(self) -> bool:
        return self.next_scored < self.prompt_tokens

    @property
    def generated(self) -> int:
        """How many tokens its first sequence has gained."""
        return len(self.seqs[0].tokens) - self.prompt_tokens

    @property
    def tokens_left(self) -> int:
        """The most that its first sequence may still generate."""
        return self.max_length - len(self.seqs[0].tokens)

    @property
    def tokens_to_prefill(self) -> int:
        return sum(max(seq.prefill_end - seq.scheduled, 0) for seq in self.seqs)

    @property
    def can_split(self) -> bool:
        """Whether its sequences can run apart. They cannot before the prompt is scored, or with a rescaling due."""
        if self.in_lockstep or self.owes_prompt_scores:
            return False
        return all(len(seq.tokens) <= self.rescale_past for seq in self.seqs)

    def split(self, count: int) -> "SequenceGroup":
        """Moves its last `count` sequences, which must not be running, to a new group that has yet to be queued."""
        part = copy.copy(self)
        self.seqs, part.seqs = self.seqs[:-count], self.seqs[-count:]
        for seq in part.seqs:
            seq.group = part
        part.arrival = self.arrival[0], part.seqs[0].choice
        part.is_running, part.has_started, part.overtaken = False, True, 0
        self.request_groups.append(part)
        return part

    def page_keys(self, seq: Sequence, pages: int, page_tokens: int) -> list[bytes]:
        """The keys of at least the first `pages`. Each chains the one before, so it covers all that shaped its page."""
        if len(keys := seq.page_keys) < pages:
            key, page_bytes = keys[-1] if keys else self.root_key, 4 * page_tokens
            tokens = seq.tokens[len(keys) * page_tokens : pages * page_tokens].tobytes()
            for start in range(0, (pages - len(keys)) * page_bytes, page_bytes):
                content = key + tokens[start : start + page_bytes]
                if self.images:
                    content += page_identity(self.images, len(keys) * page_tokens, (len(keys) + 1) * page_tokens)
                keys.append(key := hashlib.sha256(content).digest())
        return keys

    def reusable_tokens(self, seq: Sequence, page_tokens: int) -> int:
        """How many may come from the cache. The rest are computed for their logits: to be scored, or to sample from."""
        tokens = (self.next_scored if self.owes_prompt_scores else len(seq.tokens)) - 1
        return min(tokens, self.public_tokens) // page_tokens * page_tokens

    def fork_position(self, page_tokens: int) -> int:
        """Up to here the first sequence computes the prompt for all."""
        return (self.prompt_tokens - 1) // page_tokens * page_tokens

    def admit(self) -> Admission:
        """Begins a run, once the sequences have slots and pages. Returns what the worker needs to know of them."""
        seqs = []
        for seq in self.seqs:
            seq.prefill_end, output = len(seq.tokens), seq.tokens[self.prompt_tokens :].tobytes()
            seqs.append(NewSequence(seq.slot, seq.epoch, seq.choice, output, seq.scheduled))
        prompt = self.seqs[0].tokens[: self.prompt_tokens].tobytes()
        admission = Admission(prompt, seqs, self.sampling, self.max_length, self.owes_prompt_scores)
        admission.first_scored, admission.prompt_alternatives = self.next_scored, self.prompt_alternatives
        admission.images = [image.without_pixels() for image in self.images]
        admission.rescaled = self.rescaled
        self.has_read_cache |= self.seqs[0].scheduled > 0
        return admission

    def suspend(self) -> int:
        """Prepares to be preempted. Returns for how many tokens it wants pages cached that only it can find."""
        return 0

    def prefill_ends(self, budget_tokens: int) -> list[int]:
        """How far each sequence should get in a step with this budget."""
        return [seq.prefill_end for seq in self.seqs]

    def decode_counts(self) -> dict[Sequence, int]:
        """The sequences that can decode in the next step, and how many tokens each, before any draft tokens."""
        return {seq: 1 for seq in self.seqs if seq.prefill_end <= seq.scheduled < seq.reach}

    def append(
        self, seq: Sequence, token_ids: list[int], result: StepResult, row: int, out: SendQueue
    ) -> SequenceStatus:
        """Takes a row's new tokens, up to one that ends the sequence, and sends them to the request's owner.

        Each is sent alone, so that a stream has the same chunks with draft tokens as without.
        """
        if not_finite := NO_TOKEN in token_ids:  # the tokens before it stand, and may yet end the sequence
            del token_ids[token_ids.index(NO_TOKEN) :]
        reason: FinishReason | None = None
        tokens, scores = seq.tokens, result.scores.get(row, [])
        for place, token_id in enumerate(token_ids):
            if reason or len(tokens) > self.rescale_past:  # past that, it was sampled with the wrong frequencies
                break
            tokens.append(token_id)
            if (is_full := len(tokens) == self.max_length) or token_id in self.stop_checker.candidates:
                reason = self.stop_checker.reason(tokens, len(tokens) - self.prompt_tokens, is_full)
            out.send_event(self.owner, Tokens(self.id, seq.choice, [token_id], scores[place : place + 1], reason))
        return "finished" if reason else "not_finite" if not_finite else "running"

    def rescale(self) -> None:
        """Switches to RoPE's frequencies for long sequences, which void all its KV. It must not be running."""
        self._change_keys(b"rescaled")
        self.rescaled = True
        self._set_limits(UNLIMITED)

    def stop_sharing(self) -> None:
        """Takes keys that no other request has, so that it computes all its own pages. It must not be running."""
        self._change_keys(f"apart {self.arrival}".encode())
        self.has_own_keys = True

    def _change_keys(self, reason: bytes) -> None:
        self.root_key = hashlib.sha256(reason + self.root_key).digest()
        for seq in self.seqs:
            seq.page_keys.clear()

    def _set_limits(self, rescale_past: int) -> None:
        # Its RoPE frequencies, and so its KV, hold up to this length.
        self.rescale_past = rescale_past
        # A shorter sequence can gain a token without meeting a limit, and so takes the scheduler's fast path.
        is_plain = not self.in_lockstep and self.sampling.logprobs is None
        self.fast_path_length = min(self.max_length - 1, rescale_past) if is_plain else 0

    def __lt__(self, other: "SequenceGroup") -> bool:
        return self.arrival < other.arrival

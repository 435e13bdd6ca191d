"""Messages between the scheduler and the workers. Fields of type `bytes` are packed 32-bit integers."""

import msgspec

from octavo.protocol.codec import Message
from octavo.protocol.sequences import Capacity, Sampling, Scores

# Never allocated: padding rows and warm-up steps write their KV here.
SCRATCH_PAGE = 0
# In place of a token, where a row's logits were not finite.
NO_TOKEN = -1


class Join(Message):
    """A rank has loaded and warmed up. Its replica gets work once all of its ranks have joined."""

    replica: int
    rank: int
    ranks: int
    capacity: Capacity


class Admission(msgspec.Struct, array_like=True):
    """All that a worker needs to start or resume one lane, whatever ran it before."""

    slot: int
    epoch: int
    # The prompt, unless `prompt_slot` has it, then the tokens committed so far.
    tokens: bytes
    prompt_tokens: int
    # How many of them already have KV in the lane's pages.
    cached_tokens: int
    choice: int
    sampling: Sampling
    score_prompt: bool = False
    # An earlier admission of this step with the same prompt.
    prompt_slot: int | None = None

    @property
    def length(self) -> int:
        return len(self.tokens) // 4 + (0 if self.prompt_slot is None else self.prompt_tokens)


class Step(Message):
    """Applied in this order: releases, admissions, new pages, then one forward pass over the rows."""

    id: int
    releases: bytes
    admissions: list[Admission]
    # Triples of slot, index in that slot's page table, and page.
    new_pages: bytes
    # For each row, its slot and how many tokens to compute. Decoding rows come first.
    slots: bytes
    counts: bytes
    decode_rows: int


class ChunkScores(msgspec.Struct, array_like=True):
    """The scores of the prompt tokens from position `first_position` on."""

    first_position: int
    logprobs: list[float]


class StepResult(Message):
    id: int
    # For each row, the epoch of its admission and how many tokens it gained: none, one or several.
    epochs: bytes
    counts: bytes
    tokens: bytes
    # By row, for the rows that asked.
    scores: dict[int, list[Scores]] = {}
    prompt_scores: dict[int, ChunkScores] = {}


class StepFailed(Message):
    """The step raised. Slots and pages may be half written, so none of the replica's state can be trusted."""

    id: int
    reason: str

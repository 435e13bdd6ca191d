"""Messages between the scheduler and the workers. Fields of type `bytes` are packed 32-bit integers."""

import enum
import struct

import msgspec

from octavo.protocol.messages.capacity import Capacity
from octavo.protocol.messages.control import ActorInfo
from octavo.protocol.messages.images import ImageWork, PromptImage
from octavo.protocol.messages.sampling import SamplingParams
from octavo.protocol.messages.sequences import PoolingParams, Scores
from octavo.protocol.transport.codec import Message

# Never allocated: padding rows and warm-up steps write their KV here.
SCRATCH_PAGE = 0
# In place of a token, where a row's logits were not finite.
NO_TOKEN = -1
NO_ADAPTER = -1
NO_POSITION = -1
# A beam's continuation: the beam's place in its group, a token, and the summed log-probability. That sum is minus
# infinity where too few continuations were allowed, and infinity where the logits were not finite.
PICK = struct.Struct("<iif")


class Join(Message):
    """A rank has loaded and warmed up. Its replica gets work once all of its ranks have joined."""

    replica: int
    rank: int
    ranks: int
    capacity: Capacity
    # Ranks form a replica only with those that were started with them.
    group: str = ""
    info: ActorInfo | None = None
    # It came over TCP, so its weights may not be the deployment's own.
    guest: bool = False


class Joined(Message):
    """All of the replica's ranks are in, and it may be given work."""


class Refusal(Message):
    """The scheduler will not use this rank."""

    reason: str


class NewSequence(msgspec.Struct, array_like=True):
    slot: int
    epoch: int
    choice: int
    # The tokens committed so far.
    output: bytes
    # How many of the prompt's and those have KV by the time that the sequence first runs.
    cached_tokens: int
    # A beam's summed log-probability.
    logprob: float = 0.0
    # For a beam that resumes, a byte for each cached position from the prompt's last on: the place of the beam whose
    # pages hold it.
    lineage: bytes = b""


class EncoderInput(msgspec.Struct, array_like=True):
    """An encoder's input, and the pages that hold what cross-attention reads of it."""

    length: int
    pages: bytes
    # Token ids, or the float32 features of sound. Empty if the pages are filled already.
    tokens: bytes
    # It is not encoded at admission, but as `Step.encoder_chunks` says.
    chunked: bool = False


class Admission(msgspec.Struct, array_like=True):
    """All that a worker needs to start or resume a request's sequences, whatever ran them before."""

    prompt: bytes
    seqs: list[NewSequence]
    sampling: SamplingParams
    max_length: int
    score_prompt: bool = False
    # The sequences are beams. Their last tokens are always computed in one step, in neighbouring rows and in order.
    beams: bool = False
    encoder_input: EncoderInput | None = None
    # It has passed `Capacity.rescale_past`.
    rescaled: bool = False
    adapter_slot: int = NO_ADAPTER
    # Of its `CompileGrammar`.
    grammar_key: int | None = None
    first_scored: int = 1
    prompt_alternatives: int = 0
    pooling: PoolingParams = PoolingParams()
    # Each has its `ImageWork.key` for a digest, and only its smallest inputs.
    images: list[PromptImage] = []

    @property
    def prompt_tokens(self) -> int:
        return len(self.prompt) // 4

    @property
    def slots(self) -> list[int]:
        return [seq.slot for seq in self.seqs]

    def length(self, seq: NewSequence) -> int:
        return (len(self.prompt) + len(seq.output)) // 4


class StateRole(enum.IntEnum):
    """The recurrent states that a slot can have."""

    # The sequence's own. A beam has two, for even and for odd lengths.
    LIVE = 0
    SECOND_LIVE = 1
    # A row that begins at its position reads this one instead.
    INITIAL = 2
    # A row that reaches its position writes the state of that moment here too.
    CHECKPOINT = 3


class StateUpdate(msgspec.Struct, array_like=True, gc=False):
    """Gives a slot the pages of one recurrent state, or with `NO_POSITION` takes them away."""

    slot: int
    role: StateRole
    position: int
    pages: bytes


class Step(Message):
    """Applied in this order: freed slots, new pages, admissions, encoding, then a pass over the rows, if it has any."""

    id: int
    freed_slots: bytes
    admissions: list[Admission]
    # Four numbers for each: KV cache group, slot, index in that page table, and page.
    new_pages: bytes
    # For each row, its slot and how many tokens to compute. Decoding rows come first.
    slots: bytes
    counts: bytes
    decode_rows: int
    # By adapter slot, the digest of the adapter to copy there from host memory, before all else.
    adapter_loads: dict[int, str] = {}
    # For chunked inputs, by their request's first slot: how many tokens' worth of the encoder's work to do. Over all
    # steps these add up to the input's length.
    encoder_chunks: dict[int, int] = {}
    state_updates: list[StateUpdate] = []
    # By decoding row, how many draft tokens the worker may add to its count.
    spare_tokens: dict[int, int] = {}
    image_work: list[ImageWork] = []
    # If it is given, the workers first drop every other image.
    kept_images: list[bytes] | None = None
    # For a pipeline: how many of the steps before this one had no result yet when it was sent.
    unanswered_steps: int = 0


class ChunkScores(msgspec.Struct, array_like=True):
    """The scores of the prompt tokens from position `first_position` on."""

    first_position: int
    logprobs: list[float]
    top_ids: list[list[int]] = []
    top_logprobs: list[list[float]] = []


class StepResult(Message):
    id: int
    # For each row, the epoch of its admission and how many tokens it gained: none, one or several.
    epochs: bytes
    counts: bytes
    tokens: bytes
    # By row, for the rows that asked.
    scores: dict[int, list[Scores]] = {}
    prompt_scores: dict[int, ChunkScores] = {}
    # Two `PICK`s for each row, if any row is a beam. For the beam at place i they are its group's i-th best
    # continuation, then the i-th best of those that do not end the sequence, which is what that beam now holds.
    picks: bytes = b""
    # The model's own log-probabilities of those two tokens, by row, for the rows that asked.
    pick_logprobs: dict[int, list[float]] = {}
    # By row, why its grammar could not go on. That row's tokens mean nothing.
    grammar_faults: dict[int, str] = {}
    # For one row of each request whose masks were slow, the time that they took beyond the usual.
    slow_masks_s: dict[int, float] = {}
    # By row, the result of each pooling input that the step finished, as float32.
    pooled: dict[int, bytes] = {}
    # By row, how many of `Step.spare_tokens` were drafted.
    used_spare_tokens: dict[int, int] = {}
    # By key, why an image could not be encoded.
    image_faults: dict[bytes, str] = {}


class StepFailed(Message):
    """The step raised. Slots and pages may be half written, so none of the replica's state can be trusted."""

    id: int
    reason: str

"""Messages between a tokenizer and the scheduler. They carry token ids, and never text."""

from array import array
from collections.abc import Iterator

import msgspec

from octavo.protocol.errors import ErrorInfo
from octavo.protocol.messages.control import Status
from octavo.protocol.messages.images import PromptImage
from octavo.protocol.messages.requests import Accepted, FinishReason
from octavo.protocol.messages.resuming import BeamCheckpoint
from octavo.protocol.messages.sampling import EarlyStopping, SamplingParams
from octavo.protocol.transport.codec import Message


class BeamRules(msgspec.Struct, array_like=True, frozen=True):
    """Makes a request's sequences the beams of one search."""

    returned: int = 1
    length_penalty: float = 1.0
    early_stopping: EarlyStopping = False


class PoolingParams(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """Makes a request one input of a pooling model. Its one new token then stands for its row of numbers."""

    # How many of its first tokens are left out of the pooling.
    skipped_tokens: int = 0
    # For a pair, the position at which the second token type begins.
    second_segment: int | None = None
    reuses_prefix: bool = False


class Expect(Message):
    """Tells the scheduler which model the tokenizer is for, so that it can refuse workers of another."""

    config_digest: str
    has_adapters: bool = False


class Submit(Message):
    """A checked and tokenized request."""

    id: int
    prompt: bytes
    num_seqs: int
    max_new_tokens: int
    sampling: SamplingParams
    # Pages are shared only within a scope, and only among requests with the same encoder input and adapter.
    cache_scope: bytes = b""
    score_prompt: bool = False
    beams: BeamRules | None = None
    # The encoder's input. `prompt` is then what the decoder starts from.
    encoder_input: bytes = b""
    # The digest of the LoRA adapter.
    adapter: str | None = None
    priority: int = 0
    # In llguidance's form, and known to compile in good time.
    grammar: str = ""
    # With `score_prompt`: the position of the first token to score, and how many alternatives to give for each.
    first_scored: int = 1
    prompt_alternatives: int = 0
    # For `deduplication.py`: the number of its set of lists and grammar, and whether they came earlier.
    lists_number: int | None = None
    lists_left_out: bool = False
    # As in `Generate`. None for a request that stands alone.
    call_id: int | None = None
    pooling: PoolingParams | None = None
    # In the order of their spans.
    images: list[PromptImage] = []
    # The 32-bit numbers in each position of `encoder_input`: one token id, or the float32 features of sound.
    encoder_width: int = 1
    # For a request that resumes after its tokenizer was lost: each sequence's packed output, or None if it has ended.
    outputs: list[bytes | None] = []
    # A beam search has empty outputs, and goes on from this `BeamCheckpoint.packed` if there is one.
    saved_beams: bytes = b""


class FinishSequence(Message):
    """Ends one sequence, because its text has reached a stop string."""

    id: int
    seq_index: int


class Scores(msgspec.Struct, array_like=True, gc=False):
    logprob: float
    top_ids: list[int]
    top_logprobs: list[float]


_NO_SCORES: list[Scores] = []


class Tokens(Message):
    """New tokens of one sequence. In a beam search, `seq_index` is the beam's rank, and only final tokens are sent."""

    id: int
    seq_index: int
    token_ids: list[int]
    scores: list[Scores]
    finish_reason: FinishReason | None
    # A beam's score, beside its finish reason.
    score: float | None = None


class PackedTokens(Message):
    """A beam's `Tokens`, still in msgpack. They may wait a while, and decoded scores take five times the memory."""

    id: int
    packed: bytes

    def unpack(self) -> Tokens:
        return msgspec.msgpack.decode(self.packed, type=Tokens)


class Started(Message):
    """The request was first given to a worker. It comes before any of its tokens."""

    id: int
    cached_tokens: int


class Prefilled(Message):
    """A beam search has begun to decode. Its tokens cannot tell that, since they come only once they are settled."""

    id: int


class PromptScores(Message):
    id: int
    logprobs: list[float]
    # For each token, if alternatives were asked for.
    top_ids: list[list[int]] = []
    top_logprobs: list[list[float]] = []


class PooledRow(Message):
    """A pooling input's result, as float32."""

    id: int
    values: bytes


class Ended(Message):
    """The last event of a request, whether it finished, failed or was aborted."""

    id: int
    error: ErrorInfo | None = None


Event = (
    Accepted | Started | Prefilled | Tokens | PackedTokens | PromptScores | PooledRow | BeamCheckpoint | Ended | Status
)


class PlainTokens(Message):
    """Many `Tokens` in short form. Each is one token that has no scores and ends nothing, as nearly all are."""

    # For each, the request's id, the sequence's index and the token's id, as 64-bit integers.
    entries: bytes

    def __len__(self) -> int:
        return len(self.entries) // 24


class Events(Message):
    events: list[Event | PlainTokens]

    def __iter__(self) -> Iterator[Event]:
        for event in self.events:
            if isinstance(event, PlainTokens):
                numbers = iter(array("q", event.entries))
                for request_id, seq_index, token_id in zip(numbers, numbers, numbers, strict=False):
                    yield Tokens(request_id, seq_index, [token_id], _NO_SCORES, None)
            else:
                yield event

"""Pooling: embeddings, classification and scores. These messages pass between a client and the tokenizer."""

from typing import Literal

import msgspec

from octavo.protocol.messages.adapters import Upload
from octavo.protocol.messages.resuming import Resume
from octavo.protocol.messages.speech import SpeechInfo, SpeechTask
from octavo.protocol.tracing import ParentSpan
from octavo.protocol.transport.codec import Message

# "embed" gives a vector for each input, "classify" a score for each label, and "score" one number for each pair.
Task = Literal["embed", "classify", "score"]
ScoreActivation = Literal["identity", "sigmoid", "softmax", "tanh"]


class PoolingOptions(msgspec.Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """How to pool. None takes the model's default. An option that the task would ignore is refused."""

    # One of `PoolingInfo.prompts`, or else a text of the caller's own, to put before each input. A model that scores
    # under a chat template takes it as the instruction. An `instruction` of "" turns the default prompt off.
    prompt_name: str | None = None
    instruction: str | None = None
    # The most tokens to keep of an input, special ones included, or -1 for the model's limit. With None, an input that
    # is too long is refused. A pair loses tokens from its longer text first.
    truncate_prompt_tokens: int | None = None
    # The end that is cut. By default it is the tokenizer's, which is nearly always the right.
    truncation_side: Literal["left", "right"] | None = None
    # For "score": the most tokens to keep of the start of each half of a pair, before any other truncation.
    max_tokens_per_query: int | None = None
    max_tokens_per_doc: int | None = None
    # For a text or a pair. A single list of token ids is always taken as it is.
    add_special_tokens: bool = True
    # For "embed": how many leading values to keep, and whether to then scale them to unit length.
    dimensions: int | None = None
    normalize: bool | None = None
    # For the other tasks. None applies `PoolingInfo.activation`, and False gives the logits. True always gives
    # probabilities, even where the model's own activation is the identity.
    use_activation: bool | None = None
    # These are as in generation. The time limit is for the whole request.
    adapter: str | None = None
    priority: int = 0
    timeout_s: float | None = None
    cache_salt: str | None = None


class PoolingInfo(msgspec.Struct, frozen=True, kw_only=True):
    """What a pooling model can do. Its longest input is `ModelInfo.max_prompt_tokens`."""

    tasks: tuple[Task, ...]
    # The length of an embedding, or the number of labels.
    width: int
    labels: tuple[str, ...] = ()
    # By `sentence-transformers`' names, such as "mean", "cls" and "lasttoken".
    modes: tuple[str, ...] = ()
    prompts: dict[str, str] = {}
    default_prompt_name: str | None = None
    normalizes: bool = False
    activation: ScoreActivation = "identity"


class TokenIds(msgspec.Struct, gc=False):
    packed: bytes


Text = str | TokenIds


class Pool(Message):
    """A request for a row of numbers for each input. It gets `Accepted`, `PooledRows` and `Pooled`, or fails."""

    id: int
    task: Task
    inputs: list[Text | tuple[Text, Text]]
    options: PoolingOptions
    # If set, it is the first half of a pair with each input.
    query: Text | None = None
    # These are as in `Generate`.
    upload: Upload | None = None
    label: str = ""
    reply_id: str = ""
    parent_span: ParentSpan | None = None
    resume: Resume | None = None


class PooledRows(Message):
    """The next rows of the answer, as float32. They come in order, and in parts, so that no frame is large."""

    id: int
    values: bytes


class Pooled(Message):
    """The end of a pooling request. `pool` returns it with all of its rows."""

    id: int
    width: int
    # For each input, the tokens that the model read, with its prompt and special tokens.
    token_counts: list[int]
    cached_tokens: int = 0
    # The time from acceptance until an input was first scheduled.
    queued_s: float = 0.0
    # [inputs, width] in little-endian float32.
    values: bytes = b""

    def row(self, index: int) -> bytes:
        return self.values[4 * self.width * index : 4 * self.width * (index + 1)]


def wrong_task(task: Task | SpeechTask | Literal["generate"], abilities: PoolingInfo | SpeechInfo | None) -> str | None:
    """Why a model cannot do this task, if it cannot."""
    if task in (tasks := abilities.tasks if abilities else ("generate",)):
        return None
    verbs = {"generate": "generate text", "embed": "embed", "classify": "classify", "score": "score or rerank pairs"}
    verbs |= {"transcribe": "transcribe speech", "translate": "translate speech"}
    return f"this model cannot {verbs[task]}. It can only {', and '.join(verbs[one] for one in tasks)}"

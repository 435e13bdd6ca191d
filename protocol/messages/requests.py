"""Messages between a client (the SDK or the gateway) and the tokenizer."""

from typing import Any, Literal

import msgspec

from octavo.protocol.errors import ErrorInfo
from octavo.protocol.messages.adapters import AdapterNames, Upload
from octavo.protocol.messages.control import Status
from octavo.protocol.messages.logprobs import Logprobs
from octavo.protocol.messages.pooling import Pooled, PooledRows, PoolingInfo
from octavo.protocol.messages.resuming import BeamCheckpoint, Isolated, Origin, Progress, Resume, Usage
from octavo.protocol.messages.sampling import RequestFields
from octavo.protocol.messages.speech import SpeechInfo, SpeechTask, Transcribed, TranscriptPart
from octavo.protocol.tracing import ParentSpan
from octavo.protocol.transport.codec import Message

FinishReason = Literal["eos", "stop_token", "stop_sequence", "stop_string", "length", "tool_calls"]
# The coarser reasons that OpenAI's API and the SDK report.
Reason = Literal["stop", "length", "tool_calls"]
_PART_TOKENS = 8192


class Options(RequestFields, kw_only=True, omit_defaults=True, forbid_unknown_fields=True, dict=True):  # type: ignore
    """How to generate: each of `SamplingOptions`, and these. None takes the model's default, or the neutral value."""

    # The API's own default for `max_new_tokens`. It is shortened to fit, where a request's value would be refused.
    default_new_tokens: int | None = None
    # Shortens `max_new_tokens` to fit as well, for an API in which it is only a ceiling.
    shorten_output: bool = False
    # A bound on the prompt and output together. The output is shortened to fit it.
    max_length: int | None = None
    # False ignores the checkpoint's default options. Its special token ids still apply.
    model_defaults: bool = True
    # False ignores only the checkpoint's number of beams.
    default_beams: bool = True
    # Asks for sampling, whether or not another option implies it.
    do_sample: bool = False
    # Top-k, top-p and the other filters see the logits before the temperature is applied.
    temperature_last: bool = False
    prompt_logprobs: bool = False
    # The output is decoded as a text of its own, so SentencePiece drops its first space.
    decode_alone: bool = False
    # Asks for `Accepted.prompt`.
    describe_prompt: bool = False
    decoder_start_token_id: int | None = None
    adapter: str | None = None
    # At most one of these four constrains the answer. A schema is JSON text, and a grammar is Lark or GBNF.
    json_schema: str | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    # These are for chats, and have OpenAI's forms.
    tools: list[dict[str, Any]] = []
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    # How hard to think, from "none" to "max". It sets the template's own variables, unless the line above does.
    reasoning_effort: str | None = None
    # Where a plain prompt holds text that must not become control tokens, as (start, stop) in characters.
    untrusted_spans: list[tuple[int, int]] = []
    # Each choice's text and `logprobs` begin with the prompt's.
    echo: bool = False
    # Text or tokens to score. They follow the prompt, and are echoed in its place.
    continuation: str | list[int] | None = None
    # Under load, tokens that reach the tokenizer together may share a delta, which is cheaper than one each.
    coalesce: bool = False

    def __post_init__(self) -> None:
        stops: str | list[str] = self.stop_strings
        self.stop_strings: list[str] = [stops] if isinstance(stops, str) else stops


class ChatImage(msgspec.Struct, array_like=True):
    """An image's file, as the client has it."""

    data: bytes
    # The part that held it, for errors.
    field: str
    low_detail: bool = False


class Chat(msgspec.Struct):
    messages: list[dict[str, Any]]
    add_generation_prompt: bool = True
    # The answer goes on from the last message's text. No generation prompt is then added.
    continue_final_message: bool = False
    # A part of a message stands for one of these as `{"type": "image", "index": ...}`.
    images: list[ChatImage] = []


class Generate(Message):
    """The request that every API comes to. It gets exactly one `Finished` or `Failed`, unless it is aborted."""

    id: int
    prompt: str | list[int] | Chat
    options: Options
    stream: bool
    # The weights of `options.adapter`, which later requests may then name alone.
    upload: Upload | None = None
    # The request's id in logs.
    label: str = ""
    # The id of a `ShareOptions`, whose options then take the place of `options`.
    shared_options: int | None = None
    # The `id` that the client's own caller will see, for logs.
    reply_id: str = ""
    # How many ids the client left out of the middle of `prompt`, where no truncation could keep them.
    omitted_tokens: int = 0
    # The same for all prompts of one HTTP request or SDK call, so that the scheduler can count them together.
    call_id: int | None = None
    parent_span: ParentSpan | None = None
    resume: Resume | None = None


class Transcribe(Generate):
    """Generates the text of a sound file, with `prompt` as what was said before. It ends with `Transcribed`."""

    # The path of an `AudioUpload`.
    audio_path: str = ""
    task: SpeechTask = "transcribe"
    # Empty to detect it.
    language: str = ""
    # A file of more than one window always has them.
    timestamps: bool = False


class ShareOptions(Message):
    """Options for many `Generate`s to name, since they may be far larger than a prompt. None releases them."""

    id: int
    options: Options | None


class Abort(Message):
    """Cancels a request. It is harmless when late or repeated."""

    id: int
    # Set if the client ends the request as a failure, and not because its caller has gone.
    error: ErrorInfo | None = None


class CountFailures(Message):
    """Counts, by kind, the requests that failed in the gateway, for the tokenizer's metrics."""

    counts: dict[str, int]


class DecodedPrompt(msgspec.Struct, array_like=True):
    """The tokens that a decoder starts from. For an encoder-decoder that is its start token alone."""

    token_ids: list[int]
    # What each token adds to the text, special tokens included.
    pieces: list[str]
    # The whole, decoded as the output is.
    text: str


class Accepted(Message):
    """The request passed every check and is queued."""

    id: int
    prompt_tokens: int = 0
    seed: int = 0
    prompt: DecodedPrompt | None = None
    origin: Origin | None = None


class ToolCallDelta(msgspec.Struct, array_like=True, gc=False):
    """A fragment of a tool call. Only the first has the id and the name."""

    index: int
    arguments: str
    id: str = ""
    name: str = ""


class Delta(Message):
    """New output for one choice. A request that does not stream gets just one for each choice."""

    id: int
    choice: int
    text: str
    token_ids: list[int]
    logprobs: Logprobs
    finish_reason: FinishReason | None = None
    # A beam's score, beside its finish reason. Before that, a single beam's sum so far, which the client takes out.
    score: float | None = None
    # How many tokens were cut from the prompt.
    truncated_tokens: int = 0
    # In a chat, these are taken out of `text`.
    reasoning: str = ""
    calls: tuple[ToolCallDelta, ...] = ()
    # Beside the finish reason: how many of all the choice's tokens were reasoning or its markup.
    reasoning_tokens: int = 0
    # With `Options.coalesce` and no `logprobs`: each token's share of `text`.
    pieces: tuple[str, ...] = ()
    # The stop string that ended the choice, if one did.
    stop_string: str = ""

    @property
    def short_reason(self) -> Reason | None:
        match self.finish_reason:
            case None | "length" | "tool_calls" as reason:
                return reason
        return "stop"


class Echoed(Message):
    """Part of an echoed prompt. Every choice begins with it, but it is sent only once."""

    id: int
    choices: int
    text: str
    # Packed batches.
    logprobs: tuple[bytes, ...]
    truncated_tokens: int
    # How many of the prompt's tokens this part and the earlier ones cover.
    tokens_so_far: int


class Finished(Message):
    id: int
    prompt_tokens: int
    cached_tokens: int
    seed: int
    # One score for each prompt token after the first, when asked for.
    prompt_logprobs: list[float]
    # The time from acceptance until it was first scheduled.
    queued_s: float = 0.0


class Failed(Message):
    id: int
    error: ErrorInfo


class Tokenize(Message):
    """Asks for the token ids of some texts. It is answered by `Tokenized` or `Failed`."""

    id: int
    texts: list[str]
    add_special_tokens: bool
    # It is rendered with `options`, and takes the place of `texts`.
    chat: Chat | None = None
    options: Options | None = None
    # Asks for `Encoding.names`.
    with_names: bool = False


class Detokenize(Message):
    """Asks for the text of some token ids. It is answered by `Detokenized` or `Failed`."""

    id: int
    token_ids: list[int]
    skip_special_tokens: bool = False


class Detokenized(Message):
    id: int
    text: str


class Encoding(msgspec.Struct, array_like=True):
    token_ids: list[int]
    # Where each token starts and stops in the text, in UTF-8 bytes.
    starts: list[int]
    stops: list[int]
    # Each token's string in the vocabulary.
    names: list[str] = []

    def packed(self) -> list[bytes]:
        """Encodes this in parts, so that a client can decode millions of tokens without stalling its loop."""
        spans = (slice(start, start + _PART_TOKENS) for start in range(0, len(self.token_ids), _PART_TOKENS))
        return [msgspec.msgpack.encode([column[at] for column in msgspec.structs.astuple(self)]) for at in spans]

    def add_part(self, part: bytes) -> None:
        for column, more in zip(msgspec.structs.astuple(self), msgspec.msgpack.decode(part), strict=True):
            column.extend(more)


class Tokenized(Message):
    id: int
    # Each is an `Encoding.packed`.
    encodings: list[list[bytes]]


_Answer = Status | AdapterNames | Tokenized | Detokenized | TranscriptPart | Transcribed
_ForResuming = Usage | Progress | BeamCheckpoint | Isolated
Update = Accepted | Delta | Echoed | Finished | PooledRows | Pooled | Failed | _Answer | _ForResuming


class Updates(Message):
    """All that one iteration of the tokenizer's loop has for one client."""

    updates: list[Update]


class ModelInfo(Message):
    """The model's limits and abilities. The tokenizer sends it when ready for requests, and after any change."""

    model: str
    max_length: int
    vocab_size: int
    max_waiting: int
    has_chat_template: bool
    # The inputs and outputs of each linear layer that an adapter may change. Empty if adapters are off.
    layer_shapes: dict[str, tuple[int, int]] = {}
    has_encoder: bool = False
    eos_token_ids: list[int] = []
    max_prompt_tokens: int = 0
    max_sequences: int = 0
    step_tokens: int = 0
    cache_tokens: int = 0
    page_tokens: int = 16
    # The hub's commit, unless the model is a folder.
    commit: str | None = None
    device_type: str = "cpu"
    dtype: str = "float32"
    # None for a model that generates. A model does one or the other.
    pooling: PoolingInfo | None = None
    takes_images: bool = False
    # The cause, if it takes none although its checkpoint has a vision tower.
    why_no_images: str = ""
    # Set for a model that takes sound, and then nothing else.
    speech: SpeechInfo | None = None

    @property
    def abilities(self) -> PoolingInfo | SpeechInfo | None:
        """None for a model that generates text from text."""
        return self.pooling or self.speech

"""Messages between a client (the SDK or the gateway) and the tokenizer."""

from typing import Any, Literal

import msgspec

from octavo.protocol.adapters import AdapterNames, Upload
from octavo.protocol.codec import Message
from octavo.protocol.control import Status
from octavo.protocol.errors import Problem

FinishReason = Literal["eos", "stop_token", "stop_sequence", "stop_string", "length"]
EarlyStopping = bool | Literal["never"]


class Options(msgspec.Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """How to generate. `None` takes the model's default, or else the neutral value."""

    max_new_tokens: int | None = None
    # The API's own default for `max_new_tokens`. It is shortened to fit, where a request's value would be refused.
    usual_new_tokens: int | None = None
    min_new_tokens: int | None = None
    choices: int = 1
    # Asks for sampling by name, with or without a setting that implies it.
    do_sample: bool = False
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = {}
    seed: int | None = None
    ignore_eos: bool = False
    stop_strings: list[str] = []
    stop_token_ids: list[int] = []
    stop_token_sequences: list[list[int]] = []
    bad_words_ids: list[list[int]] | None = None
    no_repeat_ngram_size: int | None = None
    num_beams: int | None = None
    # False declines the checkpoint's own number of beams.
    default_beams: bool = True
    length_penalty: float | None = None
    early_stopping: EarlyStopping | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    # How many alternatives to report beside each generated token's own score.
    logprobs: int | None = None
    prompt_logprobs: bool = False
    cache_salt: str | None = None
    skip_special_tokens: bool = True
    adapter: str | None = None


class Chat(msgspec.Struct):
    messages: list[dict[str, Any]]


class Generate(Message):
    """The one request message. It gets exactly one `Finished` or `Failed`, unless its client aborts it first."""

    id: int
    prompt: str | list[int] | Chat
    options: Options
    stream: bool
    # The weights of `options.adapter`, which later requests may then name alone.
    upload: Upload | None = None


class Abort(Message):
    """Harmless when late or repeated."""

    id: int


class Accepted(Message):
    """The request passed every check and is queued."""

    id: int


class ScoredToken(msgspec.Struct, array_like=True, gc=False):
    id: int
    utf8: bytes
    logprob: float


class TokenLogprobs(msgspec.Struct, array_like=True, gc=False):
    chosen: ScoredToken
    top: list[ScoredToken]
    # It is a special token that the text leaves out.
    skipped: bool = False


class Delta(Message):
    """More of one choice. A request that does not stream gets one for each choice."""

    id: int
    choice: int
    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprobs]
    finish_reason: FinishReason | None = None
    # A beam's score, beside its finish reason.
    score: float | None = None
    # How many tokens were cut from the prompt.
    truncated_tokens: int = 0


class Finished(Message):
    id: int
    prompt_tokens: int
    cached_tokens: int
    seed: int
    # One score for each prompt token after the first, when asked for.
    prompt_logprobs: list[float]


class Failed(Message):
    id: int
    problem: Problem


Update = Accepted | Delta | Finished | Failed | Status | AdapterNames


class Updates(Message):
    """All that one turn of the loop has for one client."""

    updates: list[Update]


class Serving(Message):
    """The tokenizer takes requests. It is sent on each handshake, and again if the facts change."""

    model: str
    max_length: int
    vocab_size: int
    max_waiting: int
    has_chat_template: bool
    layer_shapes: dict[str, tuple[int, int]] = {}

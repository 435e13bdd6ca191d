"""The one table of sampling options, and the completed `SamplingParams` that the scheduler and the workers get.

To add an option, add a line to `SamplingOptions`. It is then a keyword of the SDK and a field of OpenAI's routes, and
its range is checked. If it has a `neutral` value, the sampler can read it from `SamplingParams`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple, TypedDict, get_args

import msgspec
from msgspec import UNSET

from octavo.protocol import limits
from octavo.protocol.messages.token_lists import NO_SEQUENCES, TokenSequences

EarlyStopping = bool | Literal["never"]
INT32_MAX, INT64_MAX = 2**31 - 1, 2**63 - 1


@dataclass(frozen=True, eq=False)
class Field:
    """All that there is to know about one option, besides its name and type."""

    # The inclusive range of a number, and the greatest length of a list or a string.
    bounds: tuple[float, float] | None = None
    max_length: int | None = None
    # Its value in a request that leaves it out.
    default: Any = None
    # Its value in `SamplingParams` when nobody sets it. Without one, the option stays in the tokenizer.
    neutral: Any = UNSET
    # Whether `generation_config.json` may supply a default.
    from_checkpoint: bool = False
    # For an option that implies sampling, the values that still allow greedy decoding.
    greedy: tuple[float, ...] = ()
    # Its name in OpenAI's API, if that differs.
    openai: str | None = None


class SamplingOptions(TypedDict, total=False):
    """The names are those of `transformers.generate`. None means the same as leaving an option out."""

    max_new_tokens: Annotated[int | None, Field((1, INT32_MAX), from_checkpoint=True, openai="max_tokens")]
    min_new_tokens: Annotated[int | None, Field((0, INT32_MAX), neutral=0, from_checkpoint=True, openai="min_tokens")]
    num_return_sequences: Annotated[int | None, Field((1, INT32_MAX), default=1, openai="n")]
    temperature: Annotated[float | None, Field((0, 1000), neutral=0.0, from_checkpoint=True, greedy=(0, 1))]
    top_k: Annotated[int | None, Field((-1, INT64_MAX), neutral=0, from_checkpoint=True, greedy=(-1, 0, 1))]
    top_p: Annotated[float | None, Field((0, 1), neutral=1.0, from_checkpoint=True, greedy=(1,))]
    min_p: Annotated[float | None, Field((0, 1), neutral=0.0, from_checkpoint=True, greedy=(0,))]
    typical_p: Annotated[float | None, Field((0, 1), neutral=1.0, from_checkpoint=True, greedy=(1,))]
    repetition_penalty: Annotated[float | None, Field((0.001, 1000), neutral=1.0, from_checkpoint=True)]
    presence_penalty: Annotated[float | None, Field((-2, 2), neutral=0.0)]
    frequency_penalty: Annotated[float | None, Field((-2, 2), neutral=0.0)]
    logit_bias: Annotated[Mapping[int, float] | None, Field(max_length=limits.BIASED_TOKENS, default={}, neutral={})]
    seed: Annotated[int | None, Field(neutral=0)]
    ignore_eos: Annotated[bool | None, Field(default=False)]
    stop_strings: Annotated[
        str | Sequence[str] | None,
        Field(max_length=limits.STOP_STRINGS, default=[], from_checkpoint=True, openai="stop"),
    ]
    keep_stop_strings: Annotated[bool | None, Field(default=False, openai="include_stop_str_in_output")]
    stop_token_ids: Annotated[Sequence[int] | None, Field(max_length=limits.STOP_TOKEN_IDS, default=[])]
    stop_token_sequences: Annotated[Sequence[Sequence[int]] | None, Field(max_length=limits.PHRASES, default=[])]
    bad_words_ids: Annotated[Sequence[Sequence[int]] | None, Field(max_length=limits.PHRASES, from_checkpoint=True)]
    no_repeat_ngram_size: Annotated[int | None, Field((0, limits.NGRAM_TOKENS), neutral=0, from_checkpoint=True)]
    num_beams: Annotated[int | None, Field((1, limits.BEAMS), from_checkpoint=True)]
    length_penalty: Annotated[float | None, Field((-10, 10), from_checkpoint=True)]
    early_stopping: Annotated[EarlyStopping | None, Field(from_checkpoint=True)]
    truncate_prompt_tokens: Annotated[int | None, Field((-1, INT32_MAX))]
    truncation_side: Annotated[Literal["left", "right"] | None, Field()]
    # How many alternatives to report beside each generated token's own log-probability.
    logprobs: Annotated[int | None, Field((0, limits.TOP_LOGPROBS), neutral=None)]
    cache_salt: Annotated[str | None, Field(max_length=limits.CACHE_SALT_CHARS)]
    skip_special_tokens: Annotated[bool | None, Field(default=True)]
    # A lower number starts sooner.
    priority: Annotated[int | None, Field((-INT64_MAX - 1, INT64_MAX), default=0)]
    timeout_s: Annotated[float | None, Field((limits.SHORTEST_TIMEOUT_S, limits.LONGEST_TIMEOUT_S))]


FIELDS: dict[str, Field] = {name: get_args(hint)[1] for name, hint in SamplingOptions.__annotations__.items()}
NEUTRAL_VALUES = {name: field.neutral for name, field in FIELDS.items() if field.neutral is not UNSET}
OPENAI_NAMES = {name: field.openai for name, field in FIELDS.items() if field.openai}
GREEDY_VALUES = {name: field.greedy for name, field in FIELDS.items() if field.greedy}


def _base_struct(defaults: Mapping[str, Any], **config: Any) -> Any:
    """A base class with these options as its fields. Type checkers see them as `Any`."""
    fields = [(name, get_args(SamplingOptions.__annotations__[name])[0], value) for name, value in defaults.items()]
    return msgspec.defstruct("SamplingFields", fields, kw_only=True, **config)


_DEFAULTS = {name: field.default for name, field in FIELDS.items()}
RequestFields = _base_struct(_DEFAULTS)
OpenAIFields = _base_struct(_DEFAULTS, rename=OPENAI_NAMES)
_SamplerFields = _base_struct(NEUTRAL_VALUES, frozen=True)


class TimestampRules(NamedTuple):
    """Makes the output a speech model's segments, each of which is text between two timestamps."""

    # The id of the first timestamp, or 0 for no rules. All higher ids are timestamps too.
    first_id: int = 0
    # How many timestamps the output may start with.
    initial_count: int = 0
    # The ids below this one are text.
    text_end_id: int = 0


class SamplingParams(_SamplerFields, kw_only=True, array_like=True):  # type: ignore[misc, valid-type, call-arg]
    """A request's checked and completed sampling parameters: each option that has a `neutral` value, and these.

    A temperature of 0 is greedy, and a `top_k` of 0 is off.
    """

    # Top-k, top-p and the other filters see the logits before the temperature is applied.
    temperature_last: bool = False
    # The tokens that end a sequence. They are banned before `min_new_tokens`.
    end_token_ids: list[int] = []
    # The last token of each is banned after the rest of it, even where that began in the prompt.
    banned_sequences: TokenSequences = NO_SEQUENCES
    # A sequence stops when its output ends with one of these. None can be completed before `min_new_tokens`.
    stop_sequences: TokenSequences = NO_SEQUENCES
    # The tokens that are forced first, and at the length limit.
    first_token_id: int | None = None
    last_token_id: int | None = None
    # Single tokens that cannot be the first one sampled. A forced first token does not count as sampled.
    begin_suppress_tokens: TokenSequences = NO_SEQUENCES
    # The last token of each gains its bias after the rest of it. No two are the same.
    biased_sequences: TokenSequences = NO_SEQUENCES
    sequence_biases: list[float] = []
    # No run of this many tokens is copied from `encoder_tokens` or, for a model without an encoder, from the prompt.
    encoder_no_repeat_ngram_size: int = 0
    encoder_tokens: bytes = b""
    timestamps: TimestampRules = TimestampRules()

    @property
    def listed_tokens(self) -> int:
        """About how many its lists hold, for bounding the size of a step's admissions."""
        lists = (self.banned_sequences, self.stop_sequences, self.begin_suppress_tokens, self.biased_sequences)
        return (sum(len(one.tokens) for one in lists) + len(self.encoder_tokens)) // 4 + len(self.logit_bias)

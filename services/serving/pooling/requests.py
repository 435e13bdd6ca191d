"""What the pooling requests of every API share: their common fields, and the forms that inputs take."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self

import msgspec

from octavo.protocol import limits
from octavo.protocol.client.pooling import PoolingInput, Text
from octavo.protocol.conversion import convert, parse, without_nulls
from octavo.protocol.errors import TRUNCATION_HINT, RequestError
from octavo.protocol.messages.pooling import Pooled, PoolingInfo, PoolingOptions, Task

# As `truncate_prompt_tokens`, this keeps as many tokens as the model takes.
MODEL_LIMIT = -1
# How many of a request's own texts are written back at a time.
TEXTS_PER_BATCH = 32


@dataclass(frozen=True)
class Result:
    """What a reply is made from."""

    id: str
    # The name that the request gave, or else the model's own.
    model: str
    pooled: Pooled
    labels: tuple[str, ...]

    @property
    def prompt_tokens(self) -> int:
        return sum(self.pooled.token_counts)


class PoolingRequest(msgspec.Struct, kw_only=True):
    """One API's request. A subclass says what its inputs and options are, and shapes the reply."""

    task: ClassVar[Task]
    id_prefix: ClassVar[str] = "embd"
    # The field that may hold token ids.
    id_field: ClassVar[str] = "input"
    # What this API's refusal of a long input ends with.
    truncation_hint: ClassVar[str] = TRUNCATION_HINT
    # Fields that Octavo does not implement, each with the values that make it a no-op.
    neutral: ClassVar[dict[str, tuple[object, ...]]] = {}

    model: str | None = None
    # It labels a request elsewhere, and changes no answer.
    user: str | None = None
    # The reply's id ends with it.
    request_id: Annotated[str, msgspec.Meta(max_length=limits.NAME_CHARS)] | None = None
    prompt_name: str | None = None
    instruction: str | None = None
    add_special_tokens: bool = True
    priority: int = 0
    timeout_s: float | None = None
    cache_salt: str | None = None

    @classmethod
    def parse(cls, given: dict[str, Any]) -> Self:
        given = without_nulls(given)
        for field, value in given.items():
            if field not in cls.__struct_encode_fields__ and value not in cls.neutral.get(field, ()):
                reason = "is not supported" if field in cls.neutral else "is not a field that Octavo supports here"
                raise RequestError(reason, field[:100])
        return parse(given, cls)

    def model_inputs(self) -> Sequence[PoolingInput]:
        """The inputs, each of which gets a row."""
        raise NotImplementedError

    def shared_query(self) -> "Text | None":
        """The first half of a pair with each of `model_inputs`, if there is one."""
        return None

    def options(self, info: PoolingInfo) -> PoolingOptions:
        return PoolingOptions(
            prompt_name=self.prompt_name,
            instruction=self.instruction,
            add_special_tokens=self.add_special_tokens,
            priority=self.priority,
            timeout_s=self.timeout_s,
            cache_salt=self.cache_salt,
        )

    def api_names(self) -> dict[str, str]:
        """This request's names for `input`, `query` and the options, for error messages."""
        return {}

    def reply(self, result: Result) -> object:
        raise NotImplementedError


def texts_or_ids(given: object, field: str) -> "list[Text]":
    """Reads a text, a list of token ids, or a list of either."""
    several = isinstance(given, list) and (not given or isinstance(given[0], str | list | array))
    listed = given if several and isinstance(given, list) else [given]
    try:
        return [one if isinstance(one, str | array) else convert(one, list[int]) for one in listed]
    except msgspec.ValidationError:
        raise RequestError("must be a string, a list of token ids, or a list of either", field) from None


def ranked(scores: Sequence[float], top_n: int | None = None) -> list[int]:
    """The indices of the highest scores, best first. Equal ones keep their order."""
    return sorted(range(len(scores)), key=scores.__getitem__, reverse=True)[:top_n]

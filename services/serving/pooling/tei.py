"""The requests of text-embeddings-inference (TEI). They truncate by default, as its own do."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

import msgspec

from octavo.protocol.client.pooling import PoolingInput
from octavo.protocol.conversion import convert, without_nulls
from octavo.protocol.errors import RequestError, ServingError
from octavo.protocol.messages.pooling import Pooled, PoolingInfo, PoolingOptions, Task
from octavo.services.serving.json_encoding import Json, LongArray
from octavo.services.serving.pooling import rows
from octavo.services.serving.pooling.requests import (
    MODEL_LIMIT,
    TEXTS_PER_BATCH,
    PoolingRequest,
    Result,
    ranked,
    texts_or_ids,
)

_ERROR_TYPES = dict.fromkeys(("invalid", "unknown"), "Validation")
_ERROR_TYPES |= {"overloaded": "Overloaded", "unavailable": "Unhealthy"}
_Sequence = Annotated[list[str], msgspec.Meta(min_length=1, max_length=2)]


class TeiRequest(PoolingRequest, kw_only=True):
    id_field: ClassVar[str] = "inputs"
    truncation_hint: ClassVar[str] = ". Without `truncate: false` it would be cut"

    truncate: bool = True
    truncation_direction: Literal["left", "right", "Left", "Right"] = "right"
    # Hugging Face's clients may put any other field in here.
    parameters: dict[str, Any] | None = None

    @classmethod
    def parse(cls, given: dict[str, Any]) -> Self:
        given = without_nulls(given)
        if isinstance(nested := given.get("parameters"), dict):
            if twice := sorted(given.keys() & without_nulls(nested)):
                raise RequestError("is also given in parameters", twice[0][:100])
            given |= without_nulls(nested)
        return super().parse(given)

    def options(self, info: PoolingInfo) -> PoolingOptions:
        options = super().options(info)
        if self.truncate:
            options.truncate_prompt_tokens = MODEL_LIMIT
            options.truncation_side = "left" if self.truncation_direction.lower() == "left" else "right"
        return options

    def api_names(self) -> dict[str, str]:
        return {"input": "inputs"}


class EmbedRequest(TeiRequest, kw_only=True):
    task: ClassVar[Task] = "embed"
    neutral: ClassVar[dict[str, tuple[object, ...]]] = {"encoding_format": ("float",)}

    inputs: Any
    normalize: bool = True
    dimensions: int | None = None

    def model_inputs(self) -> Sequence[PoolingInput]:
        return texts_or_ids(self.inputs, "inputs")

    def options(self, info: PoolingInfo) -> PoolingOptions:
        options = super().options(info)
        options.normalize, options.dimensions = self.normalize, self.dimensions
        return options

    def reply(self, result: Result) -> LongArray:
        return rows.long_array(result.pooled, rows.float_rows(result.pooled))


class Sentences(msgspec.Struct, forbid_unknown_fields=True):
    source_sentence: str
    sentences: Annotated[list[str], msgspec.Meta(min_length=1)]


class SimilarityRequest(TeiRequest, kw_only=True):
    """The cosine of one sentence's embedding with each other's. In an error, the source is input 0."""

    task: ClassVar[Task] = "embed"

    inputs: Sentences

    def model_inputs(self) -> Sequence[str]:
        return [self.inputs.source_sentence, *self.inputs.sentences]

    def options(self, info: PoolingInfo) -> PoolingOptions:
        options = super().options(info)
        options.normalize = True
        return options

    def reply(self, result: Result) -> LongArray:
        return LongArray(_cosines(result.pooled))


class RerankRequest(TeiRequest, kw_only=True):
    task: ClassVar[Task] = "score"
    id_prefix: ClassVar[str] = "rerank"

    query: str
    texts: list[str]
    raw_scores: bool = False
    return_text: bool = False
    top_n: Annotated[int, msgspec.Meta(ge=1)] | None = None

    def model_inputs(self) -> Sequence[str]:
        return self.texts

    def shared_query(self) -> str:
        return self.query

    def options(self, info: PoolingInfo) -> PoolingOptions:
        options = super().options(info)
        options.use_activation = not self.raw_scores
        return options

    def api_names(self) -> dict[str, str]:
        return {"input": "texts"}

    def reply(self, result: Result) -> LongArray:
        def describe(index: int) -> Json:
            return {"index": index, "score": scores[index]} | ({"text": self.texts[index]} if self.return_text else {})

        scores = rows.scores(result.pooled)
        return LongArray.of(map(describe, ranked(scores, self.top_n)), TEXTS_PER_BATCH)


class PredictRequest(TeiRequest, kw_only=True):
    """With `parameters`, as `InferenceClient` sends it, even one input gets a list of results."""

    task: ClassVar[Task] = "classify"
    id_prefix: ClassVar[str] = "classify"

    inputs: Any
    raw_scores: bool = False
    top_k: Annotated[int, msgspec.Meta(ge=1)] | None = None
    function_to_apply: Literal["none", "sigmoid", "softmax"] | None = None

    @property
    def _is_batch(self) -> bool:
        return isinstance(self.inputs, list) and not (self.inputs and isinstance(self.inputs[0], str))

    def model_inputs(self) -> Sequence[PoolingInput]:
        given = self.inputs if self._is_batch else [[self.inputs] if isinstance(self.inputs, str) else self.inputs]
        try:
            return [one[0] if len(one) == 1 else (one[0], one[1]) for one in convert(given, list[_Sequence])]
        except msgspec.ValidationError:
            reason = 'must be a string, a pair of strings, or a batch such as [["a"], ["b", "c"]]'
            raise RequestError(reason, "inputs") from None

    def options(self, info: PoolingInfo) -> PoolingOptions:
        if self.raw_scores and self.function_to_apply not in (None, "none"):
            raise RequestError("cannot be combined with raw_scores", "function_to_apply")
        options = super().options(info)
        options.use_activation = not (self.raw_scores or self.function_to_apply)
        return options

    def reply(self, result: Result) -> object:
        def describe(scores: list[float]) -> list[Json]:
            return [{"score": scores[at], "label": result.labels[at]} for at in ranked(scores, self.top_k)]

        each = map(describe, _activated(result.pooled, self.function_to_apply))
        return rows.long_array(result.pooled, each) if self._is_batch or self.parameters is not None else next(each)


def _cosines(pooled: Pooled) -> Iterator[list[float]]:
    """The dot product of the first row with each later one, in batches."""
    source = next(rows.batches(pooled))[0]
    for place, batch in enumerate(rows.batches(pooled)):
        yield rows.short_floats((batch * source).sum(1)[0 if place else 1 :])


def _activated(pooled: Pooled, function: str | None) -> Iterator[list[float]]:
    import numpy as np

    for batch in rows.batches(pooled):
        if function in ("sigmoid", "softmax"):
            logits = batch.astype(np.float64)
            totals = np.logaddexp(0, logits) if function == "sigmoid" else np.logaddexp.reduce(logits, 1)[:, None]
            batch = np.exp(logits - totals)
        yield from rows.short_floats(batch)


def error_body(error: ServingError) -> dict[str, str]:
    return {"error": str(error), "error_type": _ERROR_TYPES.get(error.kind, "Backend")}

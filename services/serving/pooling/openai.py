"""OpenAI's embeddings, and vLLM's `/classify` and `/score`."""

import time
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Literal

from octavo.protocol.client.pooling import PoolingInput
from octavo.protocol.conversion import without_nulls
from octavo.protocol.errors import RequestError
from octavo.protocol.messages.pooling import PoolingInfo, PoolingOptions, Task
from octavo.services.serving.json_encoding import Json
from octavo.services.serving.pooling import rows
from octavo.services.serving.pooling.requests import PoolingRequest, Result, texts_or_ids


class VllmRequest(PoolingRequest, kw_only=True):
    """The fields of all vLLM's pooling routes. An input that is too long is refused, unless they say otherwise."""

    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    use_activation: bool | None = None

    def options(self, info: PoolingInfo) -> PoolingOptions:
        options = super().options(info)
        options.truncate_prompt_tokens, options.truncation_side = self.truncate_prompt_tokens, self.truncation_side
        options.use_activation = self.use_activation
        return options


class EmbeddingRequest(VllmRequest, kw_only=True):
    task: ClassVar[Task] = "embed"
    neutral: ClassVar[dict[str, tuple[object, ...]]] = {"embed_dtype": ("float32",), "endianness": ("native", "little")}

    input: Any
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    normalize: bool | None = None

    def model_inputs(self) -> Sequence[PoolingInput]:
        return texts_or_ids(self.input, "input")

    def options(self, info: PoolingInfo) -> PoolingOptions:
        # For embeddings, vLLM's `use_activation` is its newer name for `normalize`.
        if len(given := {self.normalize, self.use_activation} - {None}) > 1:
            raise RequestError("differs from use_activation; give only one of them", "normalize")
        options = super().options(info)
        options.dimensions, options.normalize, options.use_activation = self.dimensions, next(iter(given), None), None
        return options

    def reply(self, result: Result) -> Json:
        vectors = rows.base64_rows if self.encoding_format == "base64" else rows.float_rows
        return _listing(result, ({"object": "embedding", "embedding": one} for one in vectors(result.pooled)))


class ClassifyRequest(VllmRequest, kw_only=True):
    task: ClassVar[Task] = "classify"
    id_prefix: ClassVar[str] = "classify"

    input: Any

    def model_inputs(self) -> Sequence[PoolingInput]:
        return texts_or_ids(self.input, "input")

    def reply(self, result: Result) -> Json:
        def describe(probs: list[float]) -> Json:
            return {"label": result.labels[probs.index(max(probs))], "probs": probs, "num_classes": len(probs)}

        return _listing(result, map(describe, rows.float_rows(result.pooled)))


class PairsRequest(VllmRequest, kw_only=True):
    """What scoring and reranking share. For these limits, 0 is none."""

    task: ClassVar[Task] = "score"

    max_tokens_per_query: int = 0
    max_tokens_per_doc: int = 0

    def options(self, info: PoolingInfo) -> PoolingOptions:
        options = super().options(info)
        options.max_tokens_per_query = self.max_tokens_per_query or None
        options.max_tokens_per_doc = self.max_tokens_per_doc or None
        return options


class ScoreRequest(PairsRequest, kw_only=True):
    """One query with each document, or as many queries as documents. vLLM has had several names for the two."""

    id_prefix: ClassVar[str] = "score"

    queries: str | list[str] | None = None
    text_1: str | list[str] | None = None
    data_1: str | list[str] | None = None
    documents: str | list[str] | None = None
    text_2: str | list[str] | None = None
    data_2: str | list[str] | None = None
    items: str | list[str] | None = None

    def _side(self, *names: str) -> tuple[str, list[str]]:
        """The one of these fields that was given, and its texts."""
        given = without_nulls({name: getattr(self, name) for name in names})
        if len(given) != 1:
            raise RequestError(f"give exactly one of {', '.join(names)}")
        [(name, texts)] = given.items()
        return name, [texts] if isinstance(texts, str) else texts

    @property
    def _queries(self) -> tuple[str, list[str]]:
        return self._side("queries", "text_1", "data_1")

    @property
    def _documents(self) -> tuple[str, list[str]]:
        return self._side("documents", "text_2", "data_2", "items")

    def model_inputs(self) -> Sequence[PoolingInput]:
        (name, queries), (other_name, documents) = self._queries, self._documents
        if len(queries) not in (1, len(documents)):
            raise RequestError(f"has {len(queries)} texts, and must have one, or as many as {other_name}", name)
        return documents if len(queries) == 1 else list(zip(queries, documents, strict=True))

    def shared_query(self) -> str | None:
        _, queries = self._queries
        return queries[0] if len(queries) == 1 else None

    def api_names(self) -> dict[str, str]:
        return {"query": self._queries[0], "input": self._documents[0]}

    def reply(self, result: Result) -> Json:
        return _listing(result, ({"object": "score", "score": score} for score in rows.scores(result.pooled)))


def usage(result: Result) -> Json:
    return dict.fromkeys(("prompt_tokens", "total_tokens"), result.prompt_tokens)


def _listing(result: Result, entries: Iterable[Json]) -> Json:
    data = rows.long_array(result.pooled, ({"index": index, **entry} for index, entry in enumerate(entries)))
    head = {"id": result.id, "object": "list", "created": int(time.time()), "model": result.model}
    return head | {"data": data, "usage": usage(result)}

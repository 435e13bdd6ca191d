"""Reranking, as both Cohere's and Jina's clients know it, and Cohere's embeddings. Both truncate by default."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

import msgspec

from octavo.protocol.errors import RequestError, ServingError
from octavo.protocol.messages.pooling import PoolingInfo, PoolingOptions, Task
from octavo.services.serving.json_encoding import Json, LongArray
from octavo.services.serving.openai import responses as openai
from octavo.services.serving.pooling import rows
from octavo.services.serving.pooling.openai import PairsRequest, usage
from octavo.services.serving.pooling.requests import MODEL_LIMIT, TEXTS_PER_BATCH, PoolingRequest, Result, ranked

# For each `input_type`, the names that models give to its prompt, in the order that `sentence-transformers` tries them.
_PROMPT_NAMES = {
    "search_query": ("query",),
    "search_document": ("document", "passage", "corpus"),
    "classification": ("classification", "Classification"),
    "clustering": ("clustering", "Clustering"),
}


class RerankRequest(PairsRequest, kw_only=True):
    id_prefix: ClassVar[str] = "rerank"
    truncation_hint: ClassVar[str] = ". Without `truncate: false` it would be cut"
    neutral: ClassVar[dict[str, tuple[object, ...]]] = {"rank_fields": (["text"],), "max_chunks_per_doc": (1,)}

    query: str
    documents: list[str | dict[str, Any]]
    # 0 is all of them.
    top_n: Annotated[int, msgspec.Meta(ge=0)] = 0
    return_documents: bool = True
    truncate: bool = True

    def model_inputs(self) -> Sequence[str]:
        texts = []
        for index, document in enumerate(self.documents):
            text = document if isinstance(document, str) else document.get("text")
            if not isinstance(text, str) or (isinstance(document, dict) and "image" in document):
                raise RequestError("must be a string, or an object with a text and no image", f"documents[{index}]")
            texts.append(text)
        return texts

    def shared_query(self) -> str:
        return self.query

    def options(self, info: PoolingInfo) -> PoolingOptions:
        options = super().options(info)
        if self.truncate_prompt_tokens is None:
            options.truncate_prompt_tokens = MODEL_LIMIT if self.truncate else None
        elif not self.truncate:
            raise RequestError("is false, but truncate_prompt_tokens is given", "truncate")
        return options

    def api_names(self) -> dict[str, str]:
        return {"input": "documents"}

    def reply(self, result: Result) -> Json:
        def describe(index: int) -> Json:
            entry: Json = {"index": index, "relevance_score": scores[index]}
            if self.return_documents:
                entry["document"] = {"text": given} if isinstance(given := self.documents[index], str) else given
            return entry

        scores = rows.scores(result.pooled)
        results = LongArray.of(map(describe, ranked(scores, self.top_n or None)), TEXTS_PER_BATCH)
        return {"id": result.id, "model": result.model, "results": results, "usage": usage(result)} | _meta(result)


class EmbedRequest(PoolingRequest, kw_only=True):
    """Version 1. Without `embedding_types`, its reply is a plain list of vectors."""

    task: ClassVar[Task] = "embed"
    truncation_hint: ClassVar[str] = ". Without `truncate: NONE` it would be cut"
    neutral: ClassVar[dict[str, tuple[object, ...]]] = {"images": ([],)}

    texts: list[str]
    input_type: Literal["search_query", "search_document", "classification", "clustering"] | None = None
    embedding_types: Sequence[Literal["float", "base64"]] = ()
    truncate: Literal["NONE", "START", "END"] = "END"
    max_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None
    output_dimension: int | None = None

    def model_inputs(self) -> Sequence[str]:
        return self.texts

    def options(self, info: PoolingInfo) -> PoolingOptions:
        options = super().options(info)
        options.dimensions = self.output_dimension
        if self.truncate != "NONE":
            options.truncate_prompt_tokens = self.max_tokens or MODEL_LIMIT
            options.truncation_side = "left" if self.truncate == "START" else "right"
        elif self.max_tokens:
            raise RequestError("needs truncate to be START or END", "max_tokens")
        if self.input_type and self.prompt_name is None and self.instruction is None:
            # A model with no such prompt embeds every type of input alike.
            options.prompt_name = next((one for one in _PROMPT_NAMES[self.input_type] if info.prompts.get(one)), None)
        return options

    def api_names(self) -> dict[str, str]:
        return {"input": "texts", "dimensions": "output_dimension", "truncate_prompt_tokens": "max_tokens"}

    def reply(self, result: Result) -> Json:
        pooled, wanted = result.pooled, self.embedding_types
        by_type = {"float": rows.float_rows(pooled), "base64": rows.base64_rows(pooled)}
        arrays = {name: rows.long_array(pooled, vectors) for name, vectors in by_type.items()}
        return {
            "id": result.id,
            "response_type": "embeddings_by_type" if wanted else "embeddings_floats",
            "embeddings": {name: arrays[name] for name in wanted} if wanted else arrays["float"],
            "texts": LongArray.of(self.texts, TEXTS_PER_BATCH),
        } | _meta(result)


class EmbedV2Request(EmbedRequest, kw_only=True):
    def __post_init__(self) -> None:
        self.embedding_types = self.embedding_types or ["float"]


def _meta(result: Result) -> Json:
    tokens = {"input_tokens": result.prompt_tokens}
    return {"meta": {"billed_units": tokens, "tokens": tokens}}


def error_body(error: ServingError) -> Json:
    """Cohere's clients read `message`, and those written for vLLM read `error`."""
    return {"message": str(error)} | openai.error_body(error)

"""Converts the inputs and keywords of the SDK's `embed`, `rerank` and `classify`, and sends any number of inputs."""

import re
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from typing import Any, Literal, TypedDict

import msgspec
from msgspec.structs import replace

from octavo.protocol import limits
from octavo.protocol.client.connection import Connection
from octavo.protocol.client.keywords import plain, refuse_unknown
from octavo.protocol.client.pooling import PoolingInput, pool
from octavo.protocol.conversion import convert, parse, without_nulls
from octavo.protocol.errors import RequestError
from octavo.protocol.messages.pooling import Pooled, PoolingOptions, Task

Input = str | Sequence[int]
# The characters or token ids in one request. Each takes at most four bytes, so the request fits in a frame.
_PART_SIZE = limits.FRAME_BYTES // 16


class PoolingKeywords(TypedDict, total=False):
    prompt_name: str | None
    instruction: str | None
    truncate_prompt_tokens: int | None
    truncation_side: Literal["left", "right"] | None
    add_special_tokens: bool | None
    adapter: str | None
    priority: int | None
    timeout_s: float | None
    cache_salt: str | None


class EmbedKeywords(PoolingKeywords, total=False):
    dimensions: int | None
    normalize: bool | None


class ClassifyKeywords(PoolingKeywords, total=False):
    use_activation: bool | None


class RerankKeywords(ClassifyKeywords, total=False):
    max_tokens_per_query: int | None
    max_tokens_per_doc: int | None


KEYWORDS: dict[Task, type] = {"embed": EmbedKeywords, "classify": ClassifyKeywords, "score": RerankKeywords}


def make_options(task: Task, keywords: Mapping[str, Any]) -> PoolingOptions:
    refuse_unknown(keywords, KEYWORDS[task].__annotations__)
    return parse(plain(without_nulls(keywords)), PoolingOptions)


def make_inputs(inputs: object, task: Task) -> list[PoolingInput]:
    """Converts one input or a list of them. In a list to classify, two strings together are a pair."""
    given = plain(inputs)
    if isinstance(given, str) or (isinstance(given, list | tuple) and given and isinstance(given[0], int)):
        given = [given]
    if not isinstance(given, list | tuple):
        raise RequestError("must be a string, a list of token ids, or a list of either", "input")
    return [_make_input(plain(one), task, f"input[{index}]") for index, one in enumerate(given)]


def _make_input(given: object, task: Task, field: str) -> PoolingInput:
    if isinstance(given, str):
        return str(given)
    try:
        if task == "classify" and isinstance(given, list | tuple) and given and isinstance(given[0], str):
            return convert(given, tuple[str, str])
        return convert(given, list[int])
    except msgspec.ValidationError:
        pair = ", a pair of strings" if task == "classify" else ""
        raise RequestError(f"must be a string{pair} or a list of token ids", field) from None


async def pool_in_parts(
    connection: Connection, task: Task, inputs: list[PoolingInput], options: PoolingOptions, query: str | None = None
) -> AsyncIterator[Pooled]:
    """Sends as many requests as the limits of one call for, in turn. An error has its index in the whole list."""
    info, began_s, timeout_s = connection.require_serving(), time.monotonic(), options.timeout_s
    width = info.pooling.width if info.pooling else 1
    most = min(limits.POOLING_INPUTS, limits.POOLED_VALUES // width, limits.REQUEST_TOKENS // info.max_prompt_tokens)
    for start, stop in _parts(inputs, max(1, most), len(query or "")):
        if start and timeout_s:
            left_s = began_s + timeout_s - time.monotonic()
            options = replace(options, timeout_s=max(left_s, limits.SHORTEST_TIMEOUT_S))
        try:
            pooled = await pool(connection, task, inputs[start:stop], options, query=query)
        except RequestError as error:
            if found := re.fullmatch(r"input\[(\d+)\]", error.field):
                raise error.with_field_names({error.field: f"input[{start + int(found[1])}]"}) from None
            raise
        yield pooled


def _parts(inputs: list[PoolingInput], most_inputs: int, query_size: int) -> Iterator[tuple[int, int]]:
    start = total = 0
    for index, one in enumerate(inputs):
        size = query_size + (sum(map(len, one)) if isinstance(one, tuple) else len(one))
        if index > start and (index - start == most_inputs or total + size > _PART_SIZE):
            yield start, index
            start, total = index, 0
        total += size
    if inputs:
        yield start, len(inputs)

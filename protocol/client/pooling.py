"""A pooling request on a `Connection`: embeddings, classification, or scores of pairs."""

from array import array
from collections.abc import Sequence
from typing import TypeAlias

from octavo.protocol import limits
from octavo.protocol.client.connection import Connection
from octavo.protocol.client.request_group import RequestGroup
from octavo.protocol.errors import STOPPING, RequestError, UnavailableError
from octavo.protocol.messages.adapters import Upload
from octavo.protocol.messages.pooling import Pool, Pooled, PooledRows, PoolingOptions, Task, TokenIds, wrong_task
from octavo.protocol.time_slices import TimeSlice
from octavo.protocol.transport import codec

Text: TypeAlias = "str | list[int] | array[int]"
# A pair is a tuple, of two texts or of two lists of token ids.
PoolingInput: TypeAlias = "Text | tuple[Text, Text]"


async def pool(
    connection: Connection,
    task: Task,
    inputs: Sequence[PoolingInput],
    options: PoolingOptions,
    *,
    query: "Text | None" = None,
    upload: Upload | None = None,
    reply_id: str = "",
) -> Pooled:
    """Returns a row of float32 for each input, in order. Cancelling it aborts the request.

    "embed" takes single inputs, "score" takes pairs, and "classify" takes either. A `query` is paired with each input,
    and sent only once. Every input is checked before any runs. A `RequestError` names its field: `model` for the wrong
    task, `input`, `input[3]`, `query` or an option. If an input is too long, its `prompt_tokens` is that length.
    """
    info = connection.require_serving()
    if connection.draining:
        raise UnavailableError(STOPPING)
    if reason := wrong_task(task, info.abilities):
        raise RequestError(reason, "model")
    if not 0 < len(inputs) <= limits.POOLING_INPUTS:
        raise RequestError(f"has {len(inputs)} inputs, and must have from 1 to {limits.POOLING_INPUTS}", "input")
    request = Pool(0, task, [], options, None if query is None else _packed(query, "query"), upload)
    time_slice = TimeSlice()
    for index, one in enumerate(inputs):
        field = f"input[{index}]"
        if isinstance(one, tuple):
            request.inputs.append((_packed(one[0], field), _packed(one[1], field)))
        else:
            request.inputs.append(_packed(one, field))
        await time_slice.renew()
    with RequestGroup(connection, reply_id=reply_id) as group:
        group.submit_whole(request)
        *parts, ending = [update async for updates in group for update in updates]
    assert isinstance(ending, Pooled)
    ending.values = b"".join(part.values for part in parts if isinstance(part, PooledRows))
    return ending


def _packed(text: Text, field: str) -> str | TokenIds:
    try:
        return text if isinstance(text, str) else TokenIds(codec.pack(text))
    except (OverflowError, TypeError):
        raise RequestError("must be text, or token ids that are in the vocabulary", field) from None

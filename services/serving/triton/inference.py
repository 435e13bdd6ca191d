"""Runs one inference request, from its checked tensors to its last response. HTTP and gRPC share all of it."""

import asyncio
import contextlib
import re
import time
from collections.abc import Awaitable, Callable, Iterator
from functools import partial

from octavo.protocol.client.request_group import RequestGroup
from octavo.protocol.client.uploads import stage_weights, staged
from octavo.protocol.errors import TRUNCATION_HINT, ErrorInfo, RequestError, ServingError
from octavo.protocol.messages.adapters import Upload
from octavo.protocol.messages.requests import Failed
from octavo.protocol.storage.adapter_store import AdapterStore
from octavo.protocol.time_slices import TimeSlice
from octavo.services.serving.models import ServedModel
from octavo.services.serving.triton import stops
from octavo.services.serving.triton.inputs import InferRequest, Inputs
from octavo.services.serving.triton.models import SCORES
from octavo.services.serving.triton.responses import Outputs, ResponseBuilder
from octavo.services.serving.triton.rows import ADAPTER_PREFIX, Row, add_words, read_rows

# It is given the responses that are ready, which may be none, and whether they are the last.
Send = Callable[[list[Outputs], bool], Awaitable[None]]

# A request with more elements than this is read on a thread.
_INLINE_ELEMENTS = 1 << 16
# A gRPC write costs far more than a token does. A slow one means that writes are queueing, so the request backs off.
_SLOW_WRITE_S, _RESTS_PER_WRITE, _LONGEST_REST_S = 0.008, 8, 0.2
# The task ids of each request whose LoRA weights may not have reached the scheduler yet.
_uploading: dict[asyncio.Event, set[int]] = {}


async def infer_once(served: ServedModel, call: InferRequest) -> Outputs:
    """Runs a request that has one response, in which all its rows and sequences are stacked."""
    replies = await _Inference(served, call).run(None)
    return replies.whole() if replies else []


async def infer_streamed(served: ServedModel, call: InferRequest, send: Send) -> None:
    """Runs a streaming request. `send` is first called once every row is accepted; tokens gather while it waits."""
    if await _Inference(served, call).run(send) is None:
        await send([[]], True)


@contextlib.contextmanager
def errors_with_request_id(request_id: str) -> Iterator[None]:
    """Starts the message of any refusal with the request's id, as Triton does."""
    try:
        yield
    except RequestError as error:
        if type(error) is not RequestError:
            raise
        raise RequestError(f"[request id: {request_id[:200] or '<id_unknown>'}] {error}") from None


class _Inference:
    def __init__(self, served: ServedModel, call: InferRequest) -> None:
        self._served, self._call, self._inputs = served, call, Inputs(call)
        self._group = RequestGroup(served.connection, self._inputs.batch)
        self._can_be_stopped = bool(call.id) and "stop" in call.model.inputs
        self._stopped = False

    def stop(self) -> None:
        self._stopped = True
        self._group.deliver(Failed(-1, ErrorInfo("failed", "the request was stopped")))

    async def run(self, send: Send | None) -> ResponseBuilder | None:
        """Runs the request, or returns None if it only stops others. It can be stopped before its first `await`."""
        if self._inputs.asks_to_stop:
            if not self._call.id:
                raise RequestError("needs the id of the request to stop", "stop")
            stops.stop_requests(self._served.name, self._call.id)
            return None
        try:
            async with contextlib.AsyncExitStack() as stack:
                if self._can_be_stopped:
                    stack.enter_context(stops.stoppable(self._served.name, self._call.id, self.stop))
                rows = await self._submit(stack, streamed=send is not None)
                return await self._gather(rows, send)
        except ServingError as error:
            raise _in_triton_terms(error, self._call) from None

    async def _submit(self, stack: contextlib.AsyncExitStack, streamed: bool) -> list[Row]:
        inputs, connection = self._inputs, self._served.connection
        with self._in_order_of_arrival() as earlier_uploads:
            read = partial(read_rows, inputs, connection.require_serving(), bool(SCORES.keys() & self._call.outputs))
            rows = await asyncio.to_thread(read) if inputs.elements > _INLINE_ELEMENTS else read()
            if not streamed:
                _check_one_response(rows)
            if inputs.model.takes_text:
                await add_words(rows, inputs, connection)
            uploads: list[Upload | None] = [None] * len(rows)
            for place in range(len(rows) if "weights" in inputs.tensors else 0):
                staging = staged(self._served.store, partial(self._stage, place))
                uploads[place] = await stack.enter_async_context(staging)
            for upload_sent in earlier_uploads:
                await upload_sent.wait()
            stack.enter_context(self._group)
            time_slice = TimeSlice()
            for row, upload in zip(rows, uploads, strict=True):
                # A stopped request answers with the tokens that it has, so those must come as they are made.
                self._group.submit(row.prompt, row.options, row.streams or self._can_be_stopped, upload)
                await self._group.pause(time_slice)
            if any(uploads):  # a later request may go to another tokenizer, and must not overtake these weights
                with contextlib.suppress(ServingError):  # `_gather` meets the same error
                    await self._group.wait_until_accepted()
        return rows

    @contextlib.contextmanager
    def _in_order_of_arrival(self) -> Iterator[list[asyncio.Event]]:
        """Yields the earlier uploads of this request's LoRA task ids to wait for, and registers its own."""
        given = [key in self._inputs.tensors for key in ("adapter", "weights", "lora_config")]
        if given[1] != given[2]:
            raise RequestError("lora_weights and lora_config must be sent together")
        if given[1] and not given[0]:
            raise RequestError("is required beside lora_weights", "adapter")
        if given[0] and not self._served.info.layer_shapes:
            raise RequestError("adapters are off. Start the deployment with --lora-slots", "adapter")
        task_ids, sent = set(self._inputs.all("adapter")), asyncio.Event()
        earlier = [event for event, ids in _uploading.items() if ids & task_ids]
        if given[1]:
            _uploading[sent] = task_ids
        try:
            yield earlier
        finally:
            _uploading.pop(sent, None)
            sent.set()

    def _stage(self, place: int, store: AdapterStore) -> Upload:
        from octavo.services.serving.triton.lora import to_peft  # it loads numpy

        shapes = info.layer_shapes if (info := self._served.connection.info) else {}
        return stage_weights(store, to_peft(self._inputs, place, shapes, self._served.settings.max_lora_rank))

    async def _gather(self, rows: list[Row], send: Send | None) -> ResponseBuilder:
        group, replies = self._group, ResponseBuilder(self._call, rows, self._group.indices)
        accepted = False
        while not replies.over:
            try:
                if not accepted:
                    await group.wait_until_accepted()
                    accepted = True
                replies.add(await group.receive())
            except ServingError:
                if not self._stopped:
                    raise
                replies.finish_early()
            if send:
                began_s = time.monotonic()
                await send(replies.take_due(), replies.over)
                if (took_s := time.monotonic() - began_s) > _SLOW_WRITE_S and not replies.over:
                    await self._rest(min(took_s * _RESTS_PER_WRITE, _LONGEST_REST_S))
        return replies

    async def _rest(self, rest_s: float) -> None:
        """Sleeps to let tokens gather. It wakes now and then, so that the request's last tokens are not delayed."""
        until_s = time.monotonic() + rest_s
        while self._group.open_ids and (left_s := until_s - time.monotonic()) > 0:
            await asyncio.sleep(min(left_s, _LONGEST_REST_S / 4))


def _check_one_response(rows: list[Row]) -> None:
    advice = "Use generate_stream or a gRPC stream"
    if any(row.streams for row in rows):
        raise RequestError(f"asks for several replies, and this call has one. {advice}", "stream")
    if len({row.options.num_return_sequences if row.is_search else 1 for row in rows}) > 1:
        raise RequestError(f"differs between rows, so one reply cannot hold them. {advice}", "num_beams")


def _in_triton_terms(error: ServingError, call: InferRequest) -> ServingError:
    if error.kind == "unknown" and (task := re.search(rf"{ADAPTER_PREFIX}(\d+)", error.reason)):
        return RequestError(f"LoRA task {task[1]} not found in cache. Please send LoRA weights with request")
    inputs = call.model.inputs
    sent = (tensor.name for tensor in call.tensors if tensor.name in inputs)  # of an input's two names, these win
    names = {inputs[name].key: name for name in (*inputs, *sent)} | {"stop_strings": "stop_words"}
    key, bracket, row = error.field.partition("[")
    return type(error)(error.reason.removesuffix(TRUNCATION_HINT), names.get(key, key) + bracket + row)

"""The gRPC service, on the gateway's own loop. Handlers take and give bytes, so that a bad message fails alone."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, message_factory
from google.protobuf.message import DecodeError

from octavo.protocol import limits
from octavo.protocol.errors import RequestError, StartupError
from octavo.protocol.logs import TRACE
from octavo.services.gateway.http.apis import GatewayState
from octavo.services.gateway.monitoring.tracker import RequestTracker, send_timeout_ms
from octavo.services.gateway.security.auth import NO_KEY, ApiKey
from octavo.services.serving.errors import as_serving_error
from octavo.services.serving.json_encoding import Json
from octavo.services.serving.models import ModelRegistry
from octavo.services.serving.triton import models
from octavo.services.serving.triton.inference import errors_with_request_id, infer_once, infer_streamed
from octavo.services.serving.triton.inputs import InferRequest, check_listed
from octavo.services.serving.triton.responses import Outputs
from octavo.services.serving.triton.tensors import Tensor, pack

# The messages of `inference.proto` come from protoc's descriptor set, since generated code is tied to one protobuf.
_COMPILED = descriptor_pb2.FileDescriptorSet.FromString((resources.files(__package__) / "inference.binpb").read_bytes())
MESSAGES: dict[str, Any] = {one.DESCRIPTOR.name: one for one in message_factory.GetMessages(_COMPILED.file).values()}

_CODES = {"invalid": "INVALID_ARGUMENT", "unknown": "NOT_FOUND", "overloaded": "UNAVAILABLE"}
_CODES |= {"unavailable": "UNAVAILABLE", "failed": "INTERNAL", "expired": "DEADLINE_EXCEEDED"}
_CONTENTS = {"BOOL": "bool", "INT64": "int64", "UINT64": "uint64", "FP32": "fp32", "FP64": "fp64", "BYTES": "bytes"}
_CONTENTS |= {f"{kind.upper()}{bits}": kind for kind in ("int", "uint") for bits in (8, 16, 32)}
_PROBES = ("ServerLive", "ServerReady")
_OPTIONS = {
    "grpc.so_reuseport": 0,
    "grpc.max_receive_message_length": limits.TRITON_MESSAGE_BYTES,
    "grpc.max_send_message_length": limits.TRITON_MESSAGE_BYTES,
    "grpc.server.max_pending_requests": limits.LISTEN_BACKLOG,
    "grpc.server.max_pending_requests_hard_limit": limits.LISTEN_BACKLOG,
}


async def start(address: str, state: GatewayState, key: ApiKey, tracker: RequestTracker) -> grpc.aio.Server:
    settings = state.actor.settings
    handlers = _Service(state.registry, key, tracker, settings.send_timeout_s).handlers()
    service = grpc.method_handlers_generic_handler("inference.GRPCInferenceService", handlers)
    # gRPC makes this its sockets' TCP_USER_TIMEOUT, which would otherwise drop a frozen reader after 20 s.
    options = _OPTIONS | {"grpc.keepalive_timeout_ms": send_timeout_ms(settings)}
    server = grpc.aio.server(handlers=[service], options=list(options.items()))
    try:
        if settings.tls_cert:
            pair = (Path(settings.tls_key or settings.tls_cert).read_bytes(), Path(settings.tls_cert).read_bytes())
            server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
        else:
            server.add_insecure_port(address)
    except RuntimeError:
        raise StartupError(f"cannot listen on {address}. Choose another port with --grpc-port") from None
    await server.start()
    return server


@dataclass(frozen=True)
class _Service:
    registry: ModelRegistry
    key: ApiKey
    tracker: RequestTracker
    send_timeout_s: float

    def handlers(self) -> dict[str, grpc.RpcMethodHandler]:
        """Every method is registered here, so none but the probes can miss the check of the key."""
        unary = dict.fromkeys(("ServerLive", "ServerReady", "ServerMetadata", "RepositoryIndex"), _describe_server)
        unary |= dict.fromkeys(("ModelReady", "ModelMetadata", "ModelConfig"), _describe_model) | {"ModelInfer": _infer}
        stream = partial(self._guard, "ModelStreamInfer", self._serve_stream)
        handlers = {"ModelStreamInfer": grpc.stream_stream_rpc_method_handler(stream)}
        for method, work in unary.items():
            answer = partial(self._guard, method, partial(self._answer, method, work))
            handlers[method] = grpc.unary_unary_rpc_method_handler(answer)
        return handlers

    async def _guard(self, method: str, serve: Callable[[Any, Any], Awaitable[Any]], request: Any, context: Any) -> Any:
        if method not in _PROBES and not self.key.accepts(_metadata(context, "authorization")):
            with self._track(_metadata(context, "x-request-id"), method, context):
                TRACE.get().fail("unauthorized", NO_KEY)
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, NO_KEY)
        return await serve(request, context)

    def _track(self, given_id: str, method: str, context: Any) -> AbstractContextManager[object]:
        line = None if method in _PROBES else "grpc"
        return self.tracker.track(given_id, partial(_metadata_values, context), line, "Infer" in method, method=method)

    def _parse(self, method: str, kind: str, frame: bytes, context: Any) -> Any:
        try:
            return MESSAGES[kind].FromString(frame)
        except DecodeError:
            with self._track("", method, context):
                raise RequestError(f"the message is not a valid {kind}") from None

    async def _answer(self, method: str, work: Callable[..., Awaitable[Json]], frame: bytes, context: Any) -> Any:
        try:
            request = self._parse(method, f"{method}Request", frame, context)
            with self._track(_metadata(context, "x-request-id") or getattr(request, "id", ""), method, context):
                fields = await work(self.registry, method, request)
            return MESSAGES[f"{method}Response"](**fields).SerializeToString()
        except Exception as caught:
            error = as_serving_error(caught)
        await context.abort(grpc.StatusCode[_CODES[error.kind]], str(error))

    async def _serve_stream(self, frames: AsyncIterator[bytes], context: Any) -> None:
        """A deadline, a hang-up or a write that stalls cancels this, and with it every request on the stream."""
        writing, room = asyncio.Lock(), asyncio.Semaphore(limits.TRITON_STREAM_REQUESTS)
        # A client's library answers TCP even when its program reads nothing, so the kernel cannot keep this bound.
        stall, timeout_s = asyncio.timeout(None), self.send_timeout_s

        def allow(wait_s: float | None) -> None:
            if not stall.expired():
                stall.reschedule(wait_s and asyncio.get_running_loop().time() + wait_s)

        async def write(message: Any) -> None:
            frame = message.SerializeToString()
            async with writing:
                allow(timeout_s)
                try:
                    await context.write(frame)
                except (grpc.aio.BaseError, asyncio.InvalidStateError):
                    raise asyncio.CancelledError from None  # the client has gone
                allow(None)

        try:
            async with stall, asyncio.TaskGroup() as requests:
                async for frame in frames:
                    await room.acquire()
                    answering = requests.create_task(self._answer_on_stream(frame, write, context))
                    answering.add_done_callback(lambda _: room.release())
        except TimeoutError:
            reason = f"the stream's reader took nothing for {timeout_s:g} s (--send-timeout-s)"
            try:
                await context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, reason)
            except grpc.aio.InternalError:
                raise asyncio.CancelledError from None  # the client left while the status waited behind the reply

    async def _answer_on_stream(self, frame: bytes, write: Callable[[Any], Awaitable[None]], context: Any) -> None:
        request_id = ""
        # From token to token only the raw contents change, so the rest is built once and copied.
        message: Any = None
        layout: object = None

        async def send(replies: list[Outputs], last: bool) -> None:
            nonlocal message, layout
            for reply in replies:
                final = last and reply is replies[-1]
                if layout != (layout := (final, [output.shape for output in reply])):
                    message = _stream_message(_describe(call, reply), final)
                (copy := type(message)()).CopyFrom(message)
                copy.infer_response.raw_output_contents.extend(_packed(reply))
                await write(copy)

        try:
            request = self._parse("ModelStreamInfer", "ModelInferRequest", frame, context)
            with errors_with_request_id(request_id := request.id), self._track(request_id, "ModelStreamInfer", context):
                async with models.use_model(self.registry, request.model_name, request.model_version) as (
                    served,
                    model,
                ):
                    await infer_streamed(served, call := _read_call(model, request), send)
        except Exception as error:
            await write(_stream_message({"id": request_id}, True, str(as_serving_error(error))))


def _metadata_values(context: Any, name: str) -> list[str]:
    return [str(value) for key, value in context.invocation_metadata() if key == name]


def _metadata(context: Any, name: str) -> str:
    return next(iter(_metadata_values(context, name)), "")


async def _describe_server(registry: ModelRegistry, method: str, request: Any) -> Json:
    if method == "RepositoryIndex":
        return {"models": await models.repository_index(registry, request.ready)}
    if method == "ServerReady":
        return {"ready": await registry.is_healthy()}
    return {"live": True} if method == "ServerLive" else models.server_metadata()


async def _describe_model(registry: ModelRegistry, method: str, request: Any) -> Json:
    if method == "ModelReady":
        return {"ready": await models.is_model_ready(registry, request.name, request.version)}
    async with models.use_model(registry, request.name, request.version) as (_, model):
        return {"config": models.model_config(model)} if method == "ModelConfig" else models.model_metadata(model)


async def _infer(registry: ModelRegistry, method: str, request: Any) -> Json:
    with errors_with_request_id(request.id):
        async with models.use_model(registry, request.model_name, request.model_version) as (served, model):
            reply = await infer_once(served, call := _read_call(model, request))
    return _describe(call, reply) | {"raw_output_contents": _packed(reply)}


def _read_call(model: models.TritonModel, request: Any) -> InferRequest:
    buffers = request.raw_input_contents
    check_listed(request.inputs, request.outputs)
    if buffers and len(buffers) != len(request.inputs):
        raise RequestError(f"raw_input_contents has {len(buffers)} buffers for {len(request.inputs)} inputs")
    tensors = []
    for place, one in enumerate(request.inputs):
        if buffers and one.contents.ListFields():
            raise RequestError(f"input '{one.name[:100]}' has contents, which cannot go with raw_input_contents")
        typed = getattr(one.contents, f"{_CONTENTS[one.datatype]}_contents") if one.datatype in _CONTENTS else ()
        tensors.append(Tensor(one.name, one.datatype, one.shape, memoryview(buffers[place]) if buffers else typed))
    parameters = {name: value for name, one in request.parameters.items() for _, value in one.ListFields()}
    return InferRequest(model, request.id, tensors, [one.name for one in request.outputs], parameters)


def _describe(call: InferRequest, reply: Outputs) -> Json:
    outputs = [{"name": name, "datatype": datatype, "shape": shape} for name, datatype, shape, _ in reply]
    return call.heading() | {"outputs": outputs}


def _packed(reply: Outputs) -> list[bytes]:
    return [pack(datatype, values) for _, datatype, _, values in reply]


def _stream_message(fields: Json, final: bool, error: str = "") -> Any:
    fields = fields | {"parameters": {"triton_final_response": MESSAGES["Parameter"](bool_param=final)}}
    return MESSAGES["ModelStreamInferResponse"](error_message=error, infer_response=fields)

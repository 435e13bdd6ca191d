"""Checks a call's tensors and parameters against its model, and hands out the tensors' values row by row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from octavo.protocol import limits
from octavo.protocol.conversion import as_integer
from octavo.protocol.errors import RequestError
from octavo.services.serving.json_encoding import Json
from octavo.services.serving.triton.models import ANY, EMPTY, VERSION, TritonModel
from octavo.services.serving.triton.tensors import Tensor, show_shape

_LOGITS = ("context_logits", "generation_logits")
# The converter writes LoRA weights in any of these, and a fourth column of `lora_config` is a flag for DoRA.
_LORA_TYPES, _LORA_WITH_DORA = ("FP16", "BF16", "FP32"), (-1, 4)
# Priority level 1 is the highest. With this one as the engine's 0, a request can go before the others or after them.
_DEFAULT_LEVEL = 2
_LOWEST_LEVEL = 2**63 - 1
_SEQUENCE = ("sequence_id", "sequence_start", "sequence_end")
# The request parameters that are accepted. Triton reserves a few names, and Octavo's models refuse the rest.
_ACCEPTED = {
    *("priority", "timeout", "binary_data_output", *_SEQUENCE),
    "triton_enable_empty_final_response",  # it asks to be told of the end, which the last reply always does
    "Streaming",  # TensorRT-LLM's own clients send it, and its models do not read it
    *("model", "model_name", "request_id", "user", "traceparent", "tracestate"),  # labels
}


@dataclass(frozen=True)
class InferRequest:
    """An inference request, from HTTP or gRPC. If it names no `outputs`, it wants them all."""

    model: TritonModel
    id: str
    tensors: list[Tensor]
    outputs: list[str]
    parameters: Mapping[str, object]

    def heading(self) -> Json:
        """The fields with which each of its responses begins."""
        return ({"id": self.id} if self.id else {}) | {"model_name": self.model.public_name, "model_version": VERSION}


def check_listed(inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
    """Refuses too many tensors, and a tensor's parameters that ask for shared memory or for classification."""
    if (count := max(len(inputs), len(outputs))) > limits.TRITON_TENSORS:
        raise RequestError(f"the request names {count} tensors, and the limit is {limits.TRITON_TENSORS}")
    for tensor in (*inputs, *outputs):
        for parameter in tensor.parameters:
            if parameter not in ("binary_data", "binary_data_size"):
                raise RequestError(f"the parameter '{parameter[:100]}' of '{tensor.name[:100]}' is not supported")


class Inputs:
    """A request's checked tensors, by `TensorSpec.key`. An empty one counts as absent, unless it is required."""

    def __init__(self, call: InferRequest) -> None:
        self.model = model = call.model
        self.priority, self.timeout_s = _read_schedule(call.parameters)
        self._values: dict[str, Sequence[Any]] = {}
        self.elements = _check_tensors(call)
        named = {tensor.name: tensor for tensor in call.tensors}
        self.tensors = {
            declared.key: named[name]
            for name, declared in model.inputs.items()
            if name in named and (named[name].count or name in model.required)
        }
        # A request that only stops another fills its other inputs with dummies.
        self.asks_to_stop = "stop" in self.tensors and any(self.all("stop"))
        self.batch = 1
        if not self.asks_to_stop:
            _check_required(model, named)
            self.batch = self._batch()
            for tensor in self.tensors.values():
                self._check_shape(tensor)
            for tensor in call.tensors:
                _check_unserved(tensor, model)
                self._check_synonym(tensor)

    def all(self, key: str) -> Sequence[Any]:
        if key not in self._values:
            self._values[key] = self.tensors[key].values() if key in self.tensors else ()
        return self._values[key]

    def row(self, key: str, place: int) -> Sequence[Any]:
        """One row's values, flattened. A single value stands for every row."""
        values = self.all(key)
        width = len(values) // self.batch
        return values[place * width : (place + 1) * width] if width else values

    def scalar(self, key: str, place: int, default: Any = None) -> Any:
        return self.row(key, place)[0] if key in self.tensors else default

    def _batch(self) -> int:
        prompt = self.tensors["prompt"]
        batch = prompt.shape[0] if len(prompt.shape) > (not self.model.takes_text) else 1
        if not 1 <= batch <= limits.TRITON_BATCH:
            bound = f"<= {limits.TRITON_BATCH}" if batch else ">= 1"
            raise RequestError(f"inference request batch-size must be {bound} for '{self.model.name}'")
        return batch

    def _check_synonym(self, tensor: Tensor) -> None:
        """An input that has two names may come under both, if they agree."""
        if tensor.count and (declared := self.model.inputs.get(tensor.name)):
            other = self.tensors[declared.key]
            if other is not tensor and list(other.values()) != list(tensor.values()):
                raise RequestError(f"inputs '{tensor.name}' and '{other.name}' are the same input, and they differ")

    def _check_shape(self, tensor: Tensor) -> None:
        _, key, dims = self.model.inputs[tensor.name]
        shape, model = list(tensor.shape), self.model.name
        if tensor.count == 1 and len(dims) == 1:
            return
        if dims == (1,) and shape == [self.batch]:
            return
        if len(shape) == len(dims) and self.batch == 1:
            shape.insert(0, 1)
        if not (_fits(shape[1:], dims) or (key == "lora_config" and _fits(shape[1:], _LORA_WITH_DORA))):
            shapes = f"Expected {show_shape([-1, *dims])}, got {show_shape(tensor.shape)}"
            note = "The first dimension is the batch, and -1 stands for any size"
            raise RequestError(f"unexpected shape for input '{tensor.name}' for model '{model}'. {shapes}. {note}")
        if shape[0] != self.batch:
            shapes = f"Expected {show_shape([self.batch, *dims])}, got {show_shape(tensor.shape)}"
            raise RequestError(f"input '{tensor.name}' batch size does not match other inputs for '{model}'. {shapes}")


def _fits(shape: list[int], dims: tuple[int, ...]) -> bool:
    return len(shape) == len(dims) and all(dim in (-1, size) for size, dim in zip(shape, dims, strict=True))


def _check_tensors(call: InferRequest) -> int:
    """Checks each tensor's name, type and size, and returns their number of elements besides LoRA weights."""
    model, seen, elements, size_bytes = call.model, set(), 0, 0
    if len(call.id) > limits.TRITON_ID_CHARS:
        raise RequestError(f"the id has {len(call.id)} characters, and the limit is {limits.TRITON_ID_CHARS}")
    for name in call.outputs:
        if name not in model.outputs:
            why = ": full logits are not supported. return_log_probs gives each token's score" * (name in _LOGITS)
            raise RequestError(f"unexpected inference output '{name[:100]}' for model '{model.name}'{why}")
    for tensor in call.tensors:
        name, declared = tensor.name, model.inputs.get(tensor.name)
        if not declared and name not in model.unserved:
            raise RequestError(f"unexpected inference input '{name[:100]}' for model '{model.name}'")
        if name in seen:
            raise RequestError(f"input '{name}' already exists in request")
        seen.add(name)
        is_lora = name == "lora_weights"
        if declared and tensor.datatype not in (_LORA_TYPES if is_lora else (declared.datatype,)):
            types = f"'{tensor.datatype[:40]}', but model '{model.name}' expects '{declared.datatype}'"
            raise RequestError(f"inference input '{name}' data-type is {types}")
        tensor.check(model.name)
        elements += 0 if is_lora else tensor.count
        size_bytes += 0 if is_lora else len(tensor.content)
        if elements > limits.TRITON_ELEMENTS or size_bytes > limits.BODY_BYTES:
            limit = f"{limits.TRITON_ELEMENTS} elements and {limits.BODY_BYTES} bytes besides lora_weights"
            raise RequestError(f"input '{name}' takes the request past its limit of {limit}")
    return elements


def _check_required(model: TritonModel, named: dict[str, Tensor]) -> None:
    if missing := [name for name in model.required if name not in named]:
        counts = f"expected at least {len(model.required)} inputs but got {len(named)} inputs for model '{model.name}'"
        names = f"Got input(s) {list(named)}, but missing required input(s) {missing}"
        raise RequestError(f"{counts}. {names}. Please provide all required input(s).")


def _check_unserved(tensor: Tensor, model: TritonModel) -> None:
    neutral = model.unserved.get(tensor.name, ANY)
    if neutral is not ANY and tensor.count and (neutral is EMPTY or set(tensor.values()) != {neutral}):
        advice = "Leave it out" if neutral is EMPTY else f"Leave it out, or send {neutral!r}"
        raise RequestError(f"input '{tensor.name}' asks for a feature that is not supported. {advice}")


def _read_schedule(parameters: Mapping[str, object]) -> tuple[int, float | None]:
    """Reads the priority and time limit. Unknown parameters are refused, since they may be meant to change output."""
    for name, value in parameters.items():
        if name in _SEQUENCE and value:
            raise RequestError("is not supported, since no state is kept between requests. Leave it out", name)
        declines_stream = name in ("stream", "streaming") and value is False
        if name not in _ACCEPTED and value not in (None, "") and not declines_stream:
            advice = "The model reads only the inputs that its metadata lists"
            raise RequestError(f"the parameter '{name[:100]}' is not supported. {advice}")
    level = _read_integer(parameters, "priority", _LOWEST_LEVEL, "a level") or _DEFAULT_LEVEL
    timeout_us = _read_integer(parameters, "timeout", int(limits.LONGEST_TIMEOUT_S * 1e6), "microseconds")
    return level - _DEFAULT_LEVEL, max(timeout_us / 1e6, limits.SHORTEST_TIMEOUT_S) if timeout_us else None


def _read_integer(parameters: Mapping[str, object], name: str, limit: int, meaning: str) -> int:
    if (value := as_integer(parameters.get(name))) is None:
        return 0
    if type(value) is not int or not 0 <= value <= limit:
        raise RequestError(f"must be {meaning}, as an integer from 0 to {limit}, not {value!r:.40}", name)
    return value

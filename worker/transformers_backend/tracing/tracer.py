"""Writes down the operators that a module runs, on tensors that have shapes and no values."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from octavo.worker.transformers_backend.graph import (
    POSITIONS,
    Constant,
    LayerOp,
    Node,
    UnsupportedModelError,
    Weight,
    aten,
    evaluate,
    leaves,
    map_leaves,
    walk,
)

_CPU = torch.device("cpu")
_RESHAPES = {"view", "reshape", "view_as", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze", "alias"}
_CASTS = {"to", "_to_copy", "type_as"}
_UNCHANGED = {"detach", "detach_", "contiguous", "lift_fresh", "dropout"}
_READS = {"item", "is_nonzero", "_local_scalar_dense", "equal", "allclose"}
_SCATTERS = {aten.slice.Tensor: aten.slice_scatter.default, aten.select.int: aten.select_scatter.default}
# A value that the class reads is computed from tensors of up to this size. A long context's mask would not fit.
_MOST_READ_VALUES = 1 << 26


class Traced(Tensor):
    """It claims to be on the CPU, so that the constants which a class makes for it have values."""

    tracer: "Tracer"
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, *_: Any) -> Any:
        raise NotImplementedError("the tracer takes every operator")

    def tolist(self) -> Any:
        return self.tracer.read(self).tolist()

    def contiguous(self, memory_format: Any = None) -> Tensor:
        """It may copy, so the result is not taken as a view."""
        return self.tracer.tensor(self.tracer.node(self))


@dataclass
class _Value:
    """What a tensor holds now. A view also notes the operation that made it, and what its base held at that time."""

    tensor: Tensor
    node: Node
    base: Tensor | None = None
    view: Node | None = None


@dataclass(frozen=True)
class _Shape:
    sizes: tuple[int, ...]
    dtype: torch.dtype


@functools.lru_cache(maxsize=4096)
def _result_shapes(op: Any, arguments: Any, types: Any) -> Any:
    """Operators are slow on the meta device, and layers repeat them. `types` tells 1 from 1.0 for the cache."""

    def example(one: Any) -> Any:
        return torch.empty(one.sizes, dtype=one.dtype, device="meta") if isinstance(one, _Shape) else one

    with _disable_current_modes():
        args, kwargs = map_leaves(example, arguments)
        result = op(*args, **{name: "meta" if name == "device" else one for name, one in kwargs})
    return map_leaves(lambda one: _Shape(tuple(one.shape), one.dtype) if isinstance(one, Tensor) else one, result)


class Tracer(TorchDispatchMode):
    """Use it in inference mode, where operators such as `linear` arrive whole.

    The graph has no strides and no writes in place: a write becomes a new value for that tensor and for its views.
    """

    def __init__(self, model: nn.Module, tokens: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.model, self.tokens, self.module = model, tokens, ""
        # Each may take over an operator of that name, or return None.
        self.handlers: dict[str, Callable[..., Tensor | None]] = {"index_put_": self._fill_by_mask}
        self._values: dict[int, _Value] = {}
        self._known: dict[object, Node] = {}
        self._names: dict[int, list[str]] = {}
        for name, tensor in model.state_dict(keep_vars=True).items():
            self._names.setdefault(id(tensor), []).append(name)
        self.positions = Node(POSITIONS, (), (tokens,), torch.int32)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if name in _UNCHANGED:
            return args[0]
        if name in _READS:
            return func(*map_leaves(lambda one: self.read(one) if isinstance(one, Tensor) else one, args), **kwargs)
        if name in self.handlers and (result := self.handlers[name](*args, **kwargs)) is not None:
            return result
        own_args, own_kwargs = map_leaves(
            lambda one: self.node(one) if isinstance(one, Tensor) else one, (args, kwargs)
        )
        if func._schema.is_mutable:
            functional = getattr(aten, name.replace("__i", "__") if name.endswith("__") else name.removesuffix("_"))
            self._write(args[0], self._cast(self.emit(functional, *own_args, **own_kwargs), args[0].dtype))
            return args[0]
        if name in _CASTS:
            dtypes = (getattr(one, "dtype", one) for one in leaves((args[1:], kwargs)))
            dtype = next((one for one in dtypes if isinstance(one, torch.dtype)), args[0].dtype)
            is_copy = name == "_to_copy" or kwargs.get("copy") or dtype != args[0].dtype
            return self.tensor(self._cast(own_args[0], dtype)) if is_copy else args[0]
        if not any(isinstance(one, Node) for one in leaves(own_args)) and "device" in func._schema.__str__():
            own_kwargs["device"] = None  # whoever runs the node fills it in
        else:
            own_kwargs.pop("device", None)
        result = self.emit(func, *own_args, **own_kwargs)
        if name in _RESHAPES and result.dtype == args[0].dtype:
            result = self.emit(aten.reshape.default, own_args[0], result.shape)
        is_copy = name in ("reshape", "flatten") and not self._is_contiguous(args[0])
        base = args[0] if func.is_view and not is_copy else None
        return map_leaves(lambda one: self.tensor(one, base) if isinstance(one, Node) else one, result)

    def emit(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        """The node of one of torch's operators, or a node for each of its results. A repeated call adds nothing."""
        arguments = (args, tuple(kwargs.items()))
        types = tuple(map(type, leaves(arguments)))
        shapes = map_leaves(lambda one: _Shape(one.shape, one.dtype) if isinstance(one, Node) else one, arguments)
        try:
            result = _result_shapes(op, shapes, types)
        except (NotImplementedError, RuntimeError) as error:
            if not any(word in str(error).lower() for word in ("meta", "data-independent", "output_size")):
                raise
            raise self._reads_values() from None
        if not isinstance(result, _Shape | tuple):  # such as a size
            return result
        shape, dtype = (result.sizes, result.dtype) if isinstance(result, _Shape) else ((), torch.bool)
        node = self._known.setdefault((op, arguments, types), Node(op, args, shape, dtype, kwargs, self.module))
        if isinstance(result, _Shape):
            return node
        picks = (
            Node(operator.getitem, (node, at), one.sizes, one.dtype, {}, self.module) for at, one in enumerate(result)
        )
        return [self._known.setdefault(pick.args, pick) for pick in picks]

    def layer(
        self, op: LayerOp, inputs: list[Tensor], shape: tuple[int, ...], dtype: torch.dtype, **more: Tensor
    ) -> Tensor:
        """Adds one of Octavo's layers. Its inputs and its result, which has that shape, must lie token by token."""
        args = tuple(
            self.emit(aten.reshape.default, self.node(x), (self.tokens, x.numel() // self.tokens)) for x in inputs
        )
        kwargs = {name: self.node(one) for name, one in more.items()}
        node = Node(op, args, (self.tokens, math.prod(shape) // self.tokens), dtype, kwargs, self.module)
        return self.tensor(self.emit(aten.reshape.default, node, shape))

    def tensor(self, node: Node, base: Tensor | None = None) -> Tensor:
        traced: Traced = Tensor._make_wrapper_subclass(Traced, node.shape, dtype=node.dtype, device=_CPU)
        traced.tracer = self
        self._values[id(traced)] = _Value(traced, node, base, node)
        return traced

    def node(self, tensor: Tensor) -> Node:
        """What the tensor holds now."""
        if id(tensor) not in self._values:
            name = self.weight_name(tensor)
            if not name and (tensor.is_meta or isinstance(tensor, Traced)):
                raise UnsupportedModelError(f"{self._where} uses a tensor that is neither a weight nor a buffer")
            node = Node(Weight(name) if name else Constant(tensor), (), tuple(tensor.shape), tensor.dtype)
            self._values[id(tensor)] = _Value(tensor, node)
        value = self._values[id(tensor)]
        if value.base is not None and value.view:
            base, is_piece = self.node(value.base), value.view.op is operator.getitem
            made = value.view.args[0] if is_piece else value.view
            if made.args[0] is not base:  # the base has been written to
                again = self.emit(made.op, base, *made.args[1:], **made.kwargs)
                value.node = value.view = again[value.view.args[1]] if is_piece else again
        return value.node

    def weight_name(self, tensor: Tensor) -> str | None:
        """Of a tied weight's names, the one in the module that is running."""
        names = self._names.get(id(tensor), [])
        return next((name for name in names if name.startswith(f"{self.module}.")), names[0] if names else None)

    def read(self, tensor: Tensor) -> Tensor:
        """The tensor's values, if they follow from the positions alone, as when a class checks the length."""
        with _disable_current_modes():
            for node in walk(output := self.node(tensor)):
                is_known = node.is_torch or isinstance(node.op, Constant) or node is self.positions
                if not is_known or math.prod(node.shape) > _MOST_READ_VALUES:
                    raise self._reads_values()
            values: Tensor = evaluate(output, {self.positions: torch.arange(self.tokens, dtype=torch.int32)})
            return values

    @contextlib.contextmanager
    def following_modules(self, run: Callable[..., Any]) -> Iterator[None]:
        """Sends each module's call through `run(module, forward, ...)`. Afterwards no state of the trace remains."""
        modules = dict(self.model.named_modules())
        states = [(one, dict(vars(one)), dict(one._buffers)) for one in modules.values()]

        def forward(name: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            outer, self.module = self.module, name
            try:
                return run(modules[name], original, *args, **kwargs)
            finally:
                self.module = outer

        for name, module in modules.items():
            module.forward = functools.wraps(module.forward)(functools.partial(forward, name, module.forward))
        try:
            yield
        finally:
            for module, attributes, buffers in states:
                module.__dict__ = attributes | {"_buffers": buffers}

    def _cast(self, node: Node, dtype: torch.dtype) -> Node:
        return node if node.dtype == dtype else self.emit(aten.to.dtype, node, dtype)

    def _fill_by_mask(self, x: Tensor, indices: Any, value: Tensor, accumulate: bool = False) -> Tensor | None:
        """`x[mask] = value` would wait for the device, to count the mask."""
        if not any(one is not None and one.dtype == torch.bool for one in indices):
            return None
        if len(indices) > 1 or value.ndim or accumulate:
            raise self._reads_values()
        shape = (*indices[0].shape, *[1] * (x.ndim - indices[0].ndim))
        mask = self.emit(aten.reshape.default, self.node(indices[0]), shape)
        self._write(x, self.emit(aten.where.self, mask, self._cast(self.node(value), x.dtype), self.node(x)))
        return x

    def _is_contiguous(self, tensor: Tensor) -> bool:
        value = self._values[id(tensor)]
        if value.base is None or not value.view:
            return True
        return value.view.op is aten.reshape.default and self._is_contiguous(value.base)

    def _write(self, tensor: Tensor, node: Node) -> None:
        self.node(tensor)
        value = self._values[id(tensor)]
        if value.base is None or not (view := value.view):
            value.node = node
        elif view.op in _SCATTERS:
            self._write(value.base, self.emit(_SCATTERS[view.op], view.args[0], node, *view.args[1:]))
        elif view.op is aten.reshape.default:
            self._write(value.base, self.emit(view.op, node, view.args[0].shape))
        elif view.op is aten.permute.default:
            back = sorted(range(len(node.shape)), key=lambda axis: view.args[1][axis] % len(node.shape))
            self._write(value.base, self.emit(view.op, node, tuple(back)))
        elif view.op is aten.transpose.int:
            self._write(value.base, self.emit(view.op, node, *view.args[1:]))
        else:
            raise UnsupportedModelError(f"{self._where} writes into a view that Octavo cannot follow")

    def _reads_values(self) -> UnsupportedModelError:
        return UnsupportedModelError(f"{self._where} decides what to compute from the values of its tensors")

    @property
    def _where(self) -> str:
        return self.module or "its forward"

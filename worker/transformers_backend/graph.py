"""A traced forward pass, as a graph of torch's operators and of Octavo's layers. No node changes its inputs."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from octavo.worker.kernels.interface import Activation
from octavo.worker.layers.rope import Rope
from octavo.worker.loader.sharding import Heads
from octavo.worker.loader.stored import StoredLinear

aten = torch.ops.aten


class UnsupportedModelError(Exception):
    """The back end cannot run this model. The message is a clause that says why."""


@dataclass(frozen=True)
class Tokens:
    """A size that is so many times the number of tokens in the batch."""

    factor: int = 1


TOKENS = Tokens()


@dataclass(frozen=True)
class Input:
    """A field of the batch."""

    name: str


TOKEN_IDS, POSITIONS = Input("token_ids"), Input("positions")


@dataclass(frozen=True)
class Weight:
    """A tensor of the checkpoint, by the class's name for it."""

    name: str


@dataclass(frozen=True, eq=False)
class Constant:
    """A tensor that the class computes from its config, such as RoPE's frequencies."""

    value: Tensor

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and torch.equal(self.value, other.value)


class LayerOp:
    """One of Octavo's layers, before it is loaded. It takes and gives [tokens, width]."""


@dataclass(frozen=True)
class EmbeddingOp(LayerOp):
    name: str
    rows: int


@dataclass(frozen=True)
class NormOp(LayerOp):
    """It normalises each run of `size` columns. Its gain is the weight plus `offset`, or 1 if it has no weight."""

    size: int
    eps: float
    is_centred: bool
    weight: str | None
    offset: float
    bias: str | None


@dataclass(frozen=True)
class LinearOp(LayerOp):
    """Those outputs of those layers, side by side. A second input is a residual, which it overwrites."""

    parts: tuple[tuple[StoredLinear, range], ...]
    # This rank's share of the inputs, if the ranks' products are to be summed.
    columns: range | None = None
    norm: NormOp | None = None
    activation: Activation | None = None
    gated: bool = False
    # The class runs this layer several times. It is loaded once, as one LoRA target, so it is never merged.
    is_reused: bool = False


@dataclass(frozen=True)
class AttentionOp(LayerOp):
    """Its inputs are the queries, keys and values, apart or side by side. Its keyword `sinks` is optional."""

    heads: Heads
    scale: float
    window: int
    chunked: bool
    softcap: float
    rope: Rope | None = None
    qk_norms: tuple[NormOp, NormOp] | None = None


@dataclass(frozen=True)
class ExpertsOp(LayerOp):
    """Its inputs are the tokens and their routes. The class's module takes tokens with `batch_dims` more dimensions."""

    name: str
    module: nn.Module
    batch_dims: int = 0


@dataclass(frozen=True)
class AddOp(LayerOp):
    """The sum of two inputs. If it is `in_place`, it overwrites the first."""

    in_place: bool = False


@dataclass(eq=False, repr=False)
class Node:
    """A value, and how it is computed. An operator with several results has no shape, and `getitem` nodes pick them."""

    op: Any
    args: tuple[Any, ...]
    shape: tuple[Any, ...]
    dtype: torch.dtype
    kwargs: dict[str, Any] = field(default_factory=dict)
    # The module that computed it, and that module's input if this is the result of a module with no others inside.
    module: str = ""
    module_input: "Node | None" = None

    @property
    def inputs(self) -> list["Node"]:
        return [one for one in leaves((self.args, self.kwargs)) if isinstance(one, Node)]

    @property
    def is_torch(self) -> bool:
        return callable(self.op)

    def become(self, other: "Node") -> None:
        """Replaces this value for all its users."""
        self.op, self.args, self.kwargs = other.op, other.args, other.kwargs


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from leaves(part)
    else:
        yield value


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Lists become tuples, which torch's operators also take."""
    if isinstance(value, list | tuple):
        return tuple([map_leaves(function, part) for part in value])
    if isinstance(value, dict):
        return {name: map_leaves(function, part) for name, part in value.items()}
    return function(value)


def walk(output: Node, stop: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """The nodes that `output` needs, each after its inputs. It does not look behind those at which it must `stop`."""
    done: dict[Node, None] = {}
    stack = [(output, False)]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            done[node] = None
        elif node not in done:
            stack.append((node, True))
            stack += [] if stop(node) else [(one, False) for one in reversed(node.inputs)]
    return list(done)


def find_users(nodes: Iterable[Node]) -> dict[Node, list[Node]]:
    users = defaultdict(list)
    for node in nodes:
        for one in node.inputs:
            users[one].append(node)
    return users


def depending_on(nodes: Iterable[Node], ops: Collection[Input]) -> set[Node]:
    """Those of the nodes, which are in order, that follow from any of these inputs."""
    found: set[Node] = set()
    for node in nodes:
        if (isinstance(node.op, Input) and node.op in ops) or not found.isdisjoint(node.inputs):
            found.add(node)
    return found


def call(node: Node, values: Mapping[Node, Any], tokens: int, device: torch.device) -> Any:
    """Runs one of torch's operators on the values of its inputs."""

    def fill(one: Any) -> Any:
        kind = type(one)
        return values[one] if kind is Node else one.factor * tokens if kind is Tokens else one

    args = map_leaves(fill, node.args)
    if not node.kwargs:
        return node.op(*args)
    return node.op(*args, **{name: device if name == "device" else fill(one) for name, one in node.kwargs.items()})


def evaluate(output: Node, given: Mapping[Node, Tensor], tokens: int = 0, *, widen: bool = False) -> Any:
    """Computes a value on the CPU from constants and `given`. With `widen`, float32 replaces the 16-bit types."""

    def wide(one: Any) -> Any:
        return torch.float32 if widen and one in (torch.float16, torch.bfloat16) else one

    values = dict(given)
    for node in walk(output, given.__contains__):
        if isinstance(node.op, Constant):
            values[node] = node.op.value.to(wide(node.dtype))
        elif node not in given:
            own = Node(node.op, map_leaves(wide, node.args), node.shape, node.dtype, map_leaves(wide, node.kwargs))
            values[node] = call(own, values, tokens, torch.device("cpu"))
    return values[output]


def describe(node: Node) -> str:
    """Names the operator and its module, for a message."""
    name = getattr(node.op, "__name__", type(node.op).__name__).partition(".")[0]
    return f"`{name}` in {node.module or 'its forward'}"

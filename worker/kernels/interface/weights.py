"""Linear layers and experts, in each layout that a matmul reads."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, cast

import torch
from torch import Tensor

from octavo.worker.kernels.interface.pointwise import Activation, Norm
from octavo.worker.kernels.interface.tensors import Float32s

# The later names are ggml's. Its Q4_0 and Q8_0 are int4 and int8.
PackedFormat = Literal[
    "int4", "int8", "fp8", "mxfp4", "nvfp4", "q4_1", "q5_0", "q5_1", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs"
]
# What the 4-bit codes of IQ4_NL and IQ4_XS stand for.
IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# The inputs that share a scale, in each format of 4-bit floats.
FP4_GROUPS: dict[str, int] = {"mxfp4": 32, "nvfp4": 16}
# Nibbles are 4-bit weights, four to a 16-bit word. In each run of inputs, the words' low bits hold the first quarter.
# A quarter has one scale, so groups of 32 make runs that are half as long.
NIBBLES, NIBBLE_RUN, NIBBLE_GROUPS = torch.int16, 256, (32, 64, 128)


@dataclass(frozen=True)
class Weights:
    """A row-major weight matrix: in the model's dtype, in FP8 with `scales`, or in nibbles with `groups`."""

    values: Tensor  # [outputs, inputs], or a quarter as many words
    scales: Tensor | None  # [outputs] in float32
    bias: Tensor | None
    # [groups, outputs, 2] in the model's 16-bit type: a scale, and the zero point plus 1 / eps of that type.
    groups: Tensor | None = None

    @property
    def group(self) -> int:
        """The inputs of nibbles that share a scale, or 0 for other weights."""
        return 0 if self.groups is None else 4 * self.values.shape[1] // len(self.groups)


@dataclass(frozen=True)
class Packed:
    """A quantised matrix. A weight is (code - zero) * scale - min, with those of its `group` of inputs."""

    # [outputs, inputs * bits / 32] in int32, the first input in the lowest bits. Of 5 or 6 bits, it holds the low 4.
    codes: Tensor
    # [groups, outputs]. Those of 4-bit floats are bytes: e4m3 in NVFP4, and powers of two (e8m0) in MXFP4.
    scales: Tensor
    # [groups, outputs] in uint8, or one number for all. None where the codes are floats (e4m3 or e2m1) or `levels`.
    zeros: Tensor | int | None
    bits: int
    group: int
    # [outputs] in float32: NVFP4's second scale. Each of the layers that a matrix merges has its own.
    row_scales: Tensor | None = None
    # [outputs, inputs * (bits - 4) / 32, rounded up] in int32: the rest of 5-bit and 6-bit codes, in the same order.
    high_bits: Tensor | None = None
    mins: Tensor | None = None  # [groups, outputs]
    # [super-groups, outputs] in float16. With these, `scales` and `mins` are int8 multiples of them.
    super_scales: Tensor | None = None
    super_mins: Tensor | None = None
    # The codes index `IQ4_LEVELS`.
    levels: bool = False

    @property
    def format(self) -> PackedFormat:
        if self.levels:
            return "iq4_nl" if self.super_scales is None else "iq4_xs"
        if self.zeros is None:
            return "fp8" if self.bits == 8 else "mxfp4" if self.row_scales is None else "nvfp4"
        variant = "k" if self.super_scales is not None else "0" if self.mins is None else "1"
        is_plain = variant == "0" and self.high_bits is None
        return cast(PackedFormat, f"int{self.bits}" if is_plain else f"q{self.bits}_{variant}")

    @property
    def inputs(self) -> int:
        return len(self.scales) * self.group

    @property
    def super_group(self) -> int:
        """The inputs that share a super-scale, if any: 256, or a smaller power of two where a rank's share cuts one."""
        return 0 if self.super_scales is None else self.inputs // len(self.super_scales)

    @property
    def size_bytes(self) -> int:
        return sum(part.nbytes for part in vars(self).values() if isinstance(part, Tensor))


@dataclass(frozen=True)
class Panels:
    """Weights in the order in which the CPU's matmul reads them. `cpu/source/tiles.h` and `codes.h` describe it."""

    format: int  # a `columns.Format`
    outputs: int
    words: Tensor  # [panels, bytes]
    # The rest is for quantised weights. These are as in `Packed`, and scales in INT8 are multiples of super-scales.
    group: int = 0
    super_group: int = 0
    scale_format: int = 0
    # Whether the matmul rounds its inputs to 8 bits, for integer dot products.
    int8_inputs: bool = False
    # Where each part begins in a super-block, or 0 if there is none. The scales come first.
    codes_at: int = 0
    mins_at: int = 0
    super_scales_at: int = 0
    super_mins_at: int = 0
    # With no zeros, the middle code is zero, or code 0 if there are mins.
    zeros_at: int = 0
    # This one is counted from the start of a panel.
    row_scales_at: int = 0


@dataclass(frozen=True)
class Routing:
    """How a router's logits choose and weigh a token's experts. Scores are their softmax, or else their sigmoids."""

    top_k: int
    sigmoid: bool = False
    # The chosen scores are divided by their sum plus `eps`, and then multiplied by `scale` in any case.
    renormalize: bool = True
    eps: float = 1e-20
    scale: float = 1.0
    # Only experts in the `top_groups` best of the groups may be chosen. A group counts as its two best scores.
    groups: int = 1
    top_groups: int = 1
    # [experts] each. The first is added to the scores only for choosing, and the second multiplies the weights.
    correction_bias: Float32s | None = None
    expert_scales: Float32s | None = None
    # A group counts as its one best score instead.
    groups_by_best: bool = False


@dataclass(frozen=True)
class ClampedSwiGLU:
    """gpt-oss's activation: gate * sigmoid(alpha * gate) * (up + 1), once gate <= limit and |up| <= limit."""

    alpha: float
    limit: float


# One projection of all the experts, stacked by rows. In panels each expert starts a new one, and `outputs` is its own.
Stacked = Tensor | Packed | Panels


@dataclass(frozen=True)
class Experts:
    """This rank's shard of each expert's MLP."""

    count: int
    up: Stacked  # [experts * inner, width]. If `gated`, each expert has as many rows again for its gate, first
    down: Stacked  # [experts * width, inner]
    activation: Activation | ClampedSwiGLU
    gated: bool = True
    # One for each row.
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None


# (x, weights, norm, activation, gated, residual): a fused linear layer. It returns None for sizes it leaves to torch.
MultiplyFew = Callable[[Tensor, Weights, Norm | None, Activation | None, bool, Tensor | None], Tensor | None]

"""The data that kernels take, and the set of kernels that makes a back end."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# An array on the host.
Ints = NDArray[np.int32]
# Tensors, with the type in which the CPU's kernels take them. On a GPU, weights are in the model's type instead.
Float32s = Annotated[Tensor, torch.float32]
Int32s = Annotated[Tensor, torch.int32]
Int64s = Annotated[Tensor, torch.int64]
Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2"]
PackedFormat = Literal["int4", "int8", "fp8", "mxfp4", "nvfp4"]
GateActivation = Activation | Literal["sigmoid", "identity"]

PAGE_TOKENS = 16
# The most keys that attention copies out of the pages at once. Start-up reserves memory for them.
MOST_GATHERED_KEYS = 1 << 17
# The most float32 scores, or partial sums, that a kernel of latent or sparse attention holds at once.
MOST_SCORES = 1 << 26
# The lengths to which cuDNN's rows are padded.
CUDNN_LENGTHS = range(1024, 8193, 512)
FP8, FP8_MAX = torch.float8_e4m3fn, 448.0
# The inputs that share a scale, in each format of 4-bit floats.
FP4_GROUPS: dict[PackedFormat, int] = {"mxfp4": 32, "nvfp4": 16}
# Nibbles are 4-bit weights, four to a 16-bit word. In each run of inputs, the words' low bits hold the first quarter.
NIBBLES, NIBBLE_RUN, NIBBLE_GROUP = torch.int16, 256, 128


@dataclass(frozen=True)
class Norm:
    """RMSNorm without a bias, LayerNorm with one. An RMSNorm's weight may be float32 whatever the model's type."""

    weight: Float32s
    bias: Float32s | None
    eps: float


@dataclass(frozen=True)
class GatedNorm:
    """An RMSNorm of each `group` of neighbouring channels, which comes before a gate or else after it."""

    weight: Float32s  # [channels]
    group: int
    eps: float
    before_gate: bool


@dataclass(frozen=True)
class LatentShape:
    """In MLA a token keeps `rank` values, from which each head's key and value follow, and then a rotated key."""

    rank: int
    rope_dim: int
    value_dim: int


@dataclass(frozen=True)
class AttentionParams:
    """What one layer's attention computes, for this rank's heads."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    # When false, a query sees every key: an encoder, or cross-attention.
    causal: bool = True
    # A query sees itself and the `window - 1` keys before it. 0 is no window.
    window: int = 0
    softcap: float = 0.0
    # [heads, 2 * reach + 1] in float32, added by key position minus query position, clamped to the reach.
    bias: Float32s | None = None
    # [heads] in float32: the score of one more key, whose value is zero.
    sinks: Float32s | None = None
    # Which of a sequence's page tables it uses. There is one for each KV cache group.
    page_table: int = 0
    # Each head's values are RMS-normalised before they are stored, with the QK norms' eps and no gain.
    norms_values: bool = False
    # Set for MLA, whose cache is [tokens held, 1, 1, rank + rope_dim].
    latent: LatentShape | None = None
    # Chunked attention: the window does not slide, but starts anew at each multiple of its size.
    chunked: bool = False

    @property
    def plain(self) -> bool:
        """Whether, apart from its window, this is the ordinary causal attention that every library supports."""
        return self.causal and not self.softcap and self.bias is None and self.sinks is None and not self.latent


@dataclass(frozen=True)
class HeadTransform:
    """What is done to each head of a query or key: a norm of its first values, and then RoPE from `rope_start` on."""

    dim: int
    norm: Norm | None = None
    # Negative for no RoPE.
    rope_start: int = -1
    # RoPE mixes neighbours, and not each value of the first half with one of the second.
    interleaved: bool = False


@dataclass(frozen=True)
class KeyBudget:
    """Sparse attention sees `tokens` keys, chosen in groups of neighbours, and also the group that is unfinished."""

    tokens: int
    group: int = 1

    @property
    def width(self) -> int:
        return self.tokens + self.group - 1


@dataclass(frozen=True)
class Weights:
    """A row-major weight matrix: in the model's dtype, in FP8 with `scales`, or in nibbles with `groups`."""

    values: Tensor  # [outputs, inputs], or a quarter as many words
    scales: Tensor | None  # [outputs] in float32
    bias: Tensor | None
    # [groups, outputs, 2] in the model's 16-bit type: a scale, and the zero point plus 1 / eps of that type.
    groups: Tensor | None = None


@dataclass(frozen=True)
class Packed:
    """A quantised matrix. A weight is (code - zero) * scale, with a zero and a scale for each `group` of inputs."""

    codes: Tensor  # [outputs, inputs * bits / 32] in int32, the first input in the lowest bits
    # [groups, outputs]. Those of 4-bit floats are bytes: e4m3 in NVFP4, and powers of two (e8m0) in MXFP4.
    scales: Tensor
    zeros: Tensor | None  # [groups, outputs] in uint8. None where the codes are floats: e4m3 or e2m1
    bits: int
    group: int
    # [outputs] in float32: NVFP4's second scale. Each of the layers that a matrix merges has its own.
    row_scales: Tensor | None = None

    @property
    def format(self) -> PackedFormat:
        if self.zeros is not None:
            return "int4" if self.bits == 4 else "int8"
        return "fp8" if self.bits == 8 else "mxfp4" if self.row_scales is None else "nvfp4"

    @property
    def size_bytes(self) -> int:
        return sum(part.nbytes for part in (self.codes, self.scales, self.zeros, self.row_scales) if part is not None)


@dataclass(frozen=True)
class Panels:
    """Weights in the order in which the CPU's matmul reads them. `cpu/source/tiles.h` describes it."""

    format: int  # a `columns.Format`
    outputs: int
    words: Tensor  # [panels, words, a panel's outputs]
    # [panels, groups, a panel's outputs]. A weight is its code times the first, plus the second.
    scales: Tensor | None = None
    offsets: Float32s | None = None
    group: int = 0
    scale_format: int = 0
    # [panels, 1, a panel's outputs]. They multiply the products.
    row_scales: Float32s | None = None

    @property
    def size_bytes(self) -> int:
        return sum(part.nbytes for part in (self.words, self.scales, self.offsets, self.row_scales) if part is not None)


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


@dataclass(frozen=True)
class UpProjection:
    """MLA's `kv_b_proj`, as a matrix for each head. On a CPU each is in panels."""

    keys: Tensor | list[Panels]  # [heads, rank, head_dim - rope_dim]
    values: Tensor | list[Panels]  # [heads, value_dim, rank]


@dataclass(frozen=True)
class CacheIndirection:
    """For each position of a beam, the slot whose pages hold its KV. Beams reorder this table, and copy no KV."""

    starts: Int32s  # [slots], the position below which a slot uses its own pages
    slots: Int32s  # [slots, max_length]


@dataclass(frozen=True)
class SlotTables:
    """Sequence state on the device, with a row for each slot. The last slot is scratch space for padding rows."""

    tokens: Int32s  # [slots, max_length]
    lengths: Int32s  # [slots], positions that have KV
    prefill_ends: Int32s  # [slots], the length from which a slot's logits are sampled
    pages: Int32s  # [page tables, slots, most pages]
    page_tokens: int
    indirection: CacheIndirection


@dataclass(frozen=True)
class Rows:
    """One step's sequences, a row each. Their queries lie end to end in the flat batch, decoding rows first."""

    slots: Int32s  # [rows]
    query_starts: Int32s  # [rows + 1]
    decode_rows: int
    # On the host, for planning launches: each row's queries, and a bound on its keys that is exact in prefill.
    counts: Ints
    length_bounds: Ints


@dataclass(frozen=True)
class PageTables:
    """Where attention finds each slot's keys. Cross-attention passes the encoder's lengths and pages."""

    lengths: Int32s
    pages: Int32s
    page_tokens: int
    indirection: CacheIndirection | None = None


@dataclass(frozen=True)
class Inputs:
    """For each token of the flat batch: its id, its position, and the row of the KV cache that takes its KV."""

    token_ids: Tensor
    positions: Tensor
    slot_mapping: Tensor  # [page tables, tokens] in int64


@dataclass(frozen=True)
class StateTables:
    """Each slot's recurrent states. One is numbered by its slot times the number of `StateRole`s, plus its role."""

    pages: Int32s  # [states, the pages of a state]
    positions: Int32s  # [slots, roles], negative where the slot has no such state


@dataclass(frozen=True)
class StatePlan:
    """Which recurrent states a step's rows read and write. `columns.py` describes a move."""

    rows: Rows
    pages: Int32s  # as in `StateTables`
    moves: Int32s  # [rows, MOVE_COLUMNS]
    # How many tokens the decoding rows have, if some are draft tokens, and otherwise 0.
    draft_tokens: int = 0


@dataclass(frozen=True)
class StateMemory:
    """Where one layer keeps its part of each recurrent state: in the state's pages from the `first_page`-th on.

    Value i of state s is pages[StateTables.pages[s, first_page + i // floats], i % floats].
    """

    pages: Float32s  # [the pool's pages, floats]
    first_page: int


@dataclass(frozen=True)
class ConvParams:
    weight: Float32s  # [kernel size, channels], the oldest input's first
    bias: Float32s | None
    activation: Activation | None


@dataclass(frozen=True)
class ScanParams:
    """A linear attention layer, for this rank's heads. Each key head serves a run of neighbouring heads.

    For each token, step = clamp(softplus(gate + step_bias)), and the state S is first multiplied by
    exp(step * decay_rate). Mamba2 then adds step * k v^T, and gives S^T q + skip * v. The delta rule has a second gate
    b for each head, before the others. It scales k to length 1 and q to key_dim^-1/2, adds
    sigmoid(b) * k (v - S^T k)^T, and gives S^T q.
    """

    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    delta_rule: bool
    # Each is [heads]. The rates are negative.
    decay_rates: Float32s
    step_bias: Float32s
    skip: Float32s | None = None
    least_step: float = 0.0
    most_step: float = math.inf


@dataclass(frozen=True)
class SamplingTables:
    """Each slot's sampling parameters on the device. `columns.py` names the columns of the first two tables."""

    floats: Float32s  # [slots, FLOAT_COLUMNS]
    ints: Int32s  # [slots, INT_COLUMNS]
    bias_ids: Int32s  # [slots, most biases]
    bias_values: Float32s
    # Bad words, stop sequences and biased sequences: their ids end to end, and where each starts.
    token_seqs: Int32s
    token_seq_starts: Int32s
    token_seq_biases: Float32s  # [slots, most biased sequences]
    # Shaped as `SlotTables.tokens`. For a model without an encoder it is that table, whose rows start with the prompt.
    encoder_tokens: Int32s
    # [slots, vocab]: twice a token's count in the output, plus one if the prompt has it. Penalised slots only.
    seen: Int32s


@dataclass(frozen=True)
class BeamTables:
    widths: Int32s  # [slots], the request's number of beams, or 0 for a slot that is not a beam
    places: Int32s  # [slots], its index among the request's beams
    logprobs: Float32s  # [slots]


# The most tokens in one tile of a `LoraMapping`.
TILE_TOKENS = 16


@dataclass(frozen=True)
class LoraTables:
    """The adapters on the device. A slot holds one's tensors: A as [rank, inputs], and scaled B as [rank, outputs]."""

    weights: Float32s  # [slots, most values]
    places: Int32s  # [slots, targets, PLACE_COLUMNS], with a rank of 0 where the adapter leaves the target alone
    most_rank: int


@dataclass(frozen=True)
class LoraTargets:
    """The LoRA targets that one matrix merges. They are numbered from `first`, and `bounds` splits its outputs."""

    first: int
    bounds: tuple[int, ...]


@dataclass(frozen=True)
class LoraMapping:
    """Which LoRA slot each token uses."""

    # On the host, with -1 for none. A graph's kernels do not read it.
    slots: Ints
    # The tokens that have an adapter, sorted by it, and [tiles, 3]: slot, first place in that order, and count.
    order: Tensor
    tiles: Tensor


# (a layer's inputs, its outputs, its targets) adapts the outputs in place. An embedding's inputs are token ids.
ApplyLora = Callable[[Tensor, Tensor, LoraTargets], None]
# (queries [tokens, heads, dim], one layer's cache [tokens held, 2, kv_heads, dim], params) -> [tokens, heads, dim]
Attend = Callable[[Tensor, Tensor, AttentionParams], Tensor]
PlanAttention = Callable[[Rows, PageTables], Attend]
# (x, weights, norm, activation, gated, residual): a fused linear layer. It returns None for sizes it leaves to torch.
MultiplyFew = Callable[[Tensor, Weights, Norm | None, Activation | None, bool, Tensor | None], Tensor | None]


@dataclass(frozen=True)
class Kernels:
    """One back end. The docstrings in `reference/` say what each kernel does."""

    advance: Callable[[SlotTables, Rows], Inputs]
    record: Callable[[SlotTables, Tensor, Tensor], None]
    embed: Callable[[Tensor, Tensor, torch.dtype, int | None], Tensor]
    normalize: Callable[[Tensor, Norm], Tensor]
    add_normalized: Callable[[Tensor, Tensor, Norm, Tensor | None], Tensor]
    rescale: Callable[[Tensor, float, float], Tensor]
    activate: Callable[[Tensor, Activation, bool], Tensor]
    gate: Callable[[Tensor, Tensor, GateActivation, GatedNorm | None], Tensor]
    rotate_and_store: Callable[
        [Tensor, AttentionParams, Tensor | None, tuple[Norm, Norm] | None, Tensor, Tensor], Tensor
    ]
    plan_attention: PlanAttention
    plan_states: Callable[[SlotTables, StateTables, Rows, Tensor | None], StatePlan]
    keep_draft_inputs: Callable[[Tensor, Tensor, StatePlan], None]
    convolve: Callable[[Tensor, ConvParams, StateMemory, StatePlan], Tensor]
    scan: Callable[[Tensor, Tensor, ScanParams, StateMemory, StatePlan], Tensor]
    store_latents: Callable[[Tensor, Tensor, HeadTransform, HeadTransform, Tensor, Tensor, Tensor, int], Tensor]
    # These four take what the same back end's `plan_attention` returned.
    attend_latent: Callable[[Attend, Tensor, Tensor, AttentionParams, UpProjection, Tensor | None], Tensor]
    pool_keys: Callable[[Attend, Tensor, Tensor, AttentionParams, HeadTransform, Tensor, int], None]
    select_keys: Callable[[Attend, Tensor, Tensor | None, Tensor, AttentionParams, KeyBudget], Tensor | None]
    attend_selected: Callable[[Attend, Tensor, Tensor, AttentionParams, Tensor], Tensor]
    multiply_packed: Callable[[Tensor, Packed, Tensor | None], Tensor]
    multiply_scaled: Callable[[Tensor, Weights], Tensor]
    unpack_nibbles: Callable[[Weights], Tensor]
    plan_adapters: Callable[[LoraTables, LoraMapping], ApplyLora]
    route: Callable[[Tensor, Routing], Tensor]
    mix_experts: Callable[[Tensor, Tensor, Experts, Tensor | None, Tensor | None, Tensor | None], Tensor]
    select: Callable[[Tensor, Tensor, SlotTables, SamplingTables, Tensor], None]
    prepare_beams: Callable[[Tensor, Tensor, SlotTables, SamplingTables, BeamTables], None]
    pick_beams: Callable[[Tensor, Tensor, SlotTables, SamplingTables, BeamTables, Tensor], None]
    reorder_beams: Callable[[Tensor, SlotTables, BeamTables, Tensor], None]
    # Calls a function of tensors, whose result is shaped like the first. A CPU's recorder takes it as one operation.
    run_in_torch: Callable[..., Tensor] = operator.call
    # Only some back ends have the rest.
    multiply_few: MultiplyFew | None = None
    # Attention for graphs: it works for any rows within the given bounds, and ignores tokens that belong to no row.
    plan_padded_attention: PlanAttention | None = None
    # (x, weights, the order in which they take the inputs, bias, a tensor to add to)
    multiply_panels: Callable[[Tensor, Panels, Tensor | None, Tensor | None, Tensor | None], Tensor] | None = None

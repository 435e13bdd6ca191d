"""What `doctor`, `bench` and `tune` ask of `python -m octavo.worker.doctor`, and its answers, in JSON lines."""

import msgspec

from octavo.protocol.config.settings import Settings, Trial
from octavo.protocol.config.tuning import Shape, Target, TileSizes, Tuning

# How the back ends of a card's default checks begin.
TRITON, GRAPHS = "Triton", "CUDA graphs"


class _Line(msgspec.Struct, tag_field="kind", tag=str.lower):
    pass


class Examine(_Line):
    """Asks for `Versions`, then each `Device` with its `Check`s."""

    device: str
    dtype: str


class Measure(_Line):
    """Asks for the `Rates` of a deployment's devices, then its model's `Costs`."""

    settings: Settings
    # As its workers reported it.
    weight_bytes: int


class Versions(_Line):
    # None for a package that is not installed.
    versions: dict[str, str | None]


class Device(_Line):
    device: str
    name: str
    memory_bytes: int
    # What a worker would use for each job.
    back_ends: dict[str, str]


class Trying(_Line):
    """Comes before each `Check`, so that one which kills the process can be named."""

    device: str
    back_end: str
    case: str


class Check(_Line):
    device: str
    back_end: str
    case: str
    # The worst row's distance from the reference's, as a share of its size. None if there is no number to give.
    error: float | None
    most_error: float | None
    fault: str | None


class Fault(_Line):
    reason: str


class Rates(_Line):
    """Summed over one replica's devices."""

    device: str
    bytes_per_s: float
    matmul_flops_per_s: float
    attention_flops_per_s: float


class AttentionCosts(msgspec.Struct):
    """Summed over the layers that attend alike."""

    # For each token that is kept.
    kv_bytes: int
    # For each pair of a query and a key.
    pair_flops: int
    window: int = 0


class Costs(_Line):
    """What a model must read and multiply. A count of weights is of those that one token meets."""

    # What a step reads whatever its size, and what it reads if it uses every expert.
    dense_bytes: int
    expert_bytes: int
    # The share of the experts that one token uses.
    expert_share: float
    prompt_weights: int
    decode_weights: int
    attention: list[AttentionCosts]
    # For each pair of an encoder's tokens. 0 for a model without one.
    encoder_pair_flops: int = 0
    # One sequence's recurrent state, which each decode step reads and writes.
    state_bytes: int = 0


class Attempt(msgspec.Struct):
    shape: Shape
    tokens: int
    # None is the default tile.
    tile: TileSizes | None


class Candidate(msgspec.Struct):
    """Tiles that share their compiled code, each on a layer and a size of step. One fault rules them all out."""

    name: str
    attempts: list[Attempt]


class TimeModel(_Line):
    """Asks for the `ModelTimes` of a model, once it has passed the start-up checks."""

    settings: Settings
    tuning: Tuning


class ModelTimes(_Line):
    target: Target
    # Why each trial could have no effect, or None if it could have one.
    obstacles: dict[Trial, str | None]
    step_ms: dict[str, float]
    # For the layers that it ran.
    candidates: list[Candidate]


class TimeTiles(_Line):
    """Asks for `TileTimes` for each candidate in turn. The answers may stop after a fault."""

    settings: Settings
    dtype: str
    overlap: bool
    # A file that is locked while timing, so that processes take turns on the card.
    lock: str
    candidates: list[Candidate]


class TileTimes(_Line):
    # For each attempt.
    microseconds: list[float]
    fault: str = ""


Question = Examine | Measure | TimeModel | TimeTiles
Answer = Versions | Device | Trying | Check | Fault | Rates | Costs | ModelTimes | TileTimes

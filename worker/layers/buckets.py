"""T5's relative positions: which learned bias each distance from a query to a key takes."""

import math

import torch
from torch import Tensor


def distance_buckets(count: int, reach: int, causal: bool) -> Tensor:
    """For key position minus query position from `-reach` to `reach`. All beyond share the outermost buckets."""
    distances = torch.arange(-reach, reach + 1)
    if causal:
        return _one_way((-distances).clamp(min=0), count, reach)
    return _one_way(distances.abs(), count // 2, reach) + (distances > 0) * (count // 2)


def _one_way(spans: Tensor, count: int, reach: int) -> Tensor:
    """Half of the buckets hold one distance each, and the others widen logarithmically."""
    exact = count // 2
    shares = (spans.clamp(min=exact) / exact).log() / math.log(reach / exact)
    return torch.where(spans < exact, spans, (exact + (shares * (count - exact)).long()).clamp(max=count - 1))

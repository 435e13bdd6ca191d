"""Puts the workers' rows in order, and applies what each request may choose: length, normalising and activation."""

import numpy as np
from numpy.typing import NDArray

from octavo.protocol.messages.pooling import PoolingOptions, ScoreActivation
from octavo.protocol.pooling.config import PoolingConfig

# Rows leave in parts of about this size.
_PART_BYTES = 1 << 18
# As in `torch.nn.functional.normalize`, so that a vector of zeros stays one.
_LEAST_NORM = 1e-12


class Rows:
    def __init__(self, config: PoolingConfig, options: PoolingOptions, pooled_width: int, count: int) -> None:
        self.width = min(options.dimensions or config.dimensions or pooled_width, pooled_width)
        self._normalizes = config.normalizes if options.normalize is None else options.normalize
        # A folder's own `truncate_dim` comes after its Normalize module, and so leaves vectors shorter than 1.
        self._normalized_width = self.width if options.dimensions or options.normalize else pooled_width
        activations: dict[bool | None, ScoreActivation] = {None: config.activation, True: config.probabilities}
        self._activation = activations.get(options.use_activation, "identity")
        self._pooled_width, self._count, self._next = pooled_width, count, 0
        self._early: dict[int, bytes] = {}
        self._in_order = bytearray()

    @property
    def done(self) -> bool:
        return self._next == self._count

    def add(self, index: int, row: bytes) -> bytes:
        """Returns the next part of the answer, or nothing if none is due."""
        self._early[index] = row
        while self._next in self._early:
            self._in_order += self._early.pop(self._next)
            self._next += 1
        if len(self._in_order) < _PART_BYTES and not self.done:
            return b""
        rows, self._in_order = np.frombuffer(self._in_order, np.float32).reshape(-1, self._pooled_width), bytearray()
        if self._normalizes:
            norms = np.linalg.norm(rows[:, : self._normalized_width], axis=1, keepdims=True)
            rows = rows / np.maximum(norms, _LEAST_NORM)
        return _activate(rows[:, : self.width], self._activation).astype("<f4").tobytes()


def _activate(logits: NDArray[np.float32], activation: ScoreActivation) -> NDArray[np.float32]:
    if activation == "sigmoid":
        logits = np.exp(-np.logaddexp(0, -logits))
    elif activation == "softmax":
        logits = np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
    return np.tanh(logits) if activation == "tanh" else logits

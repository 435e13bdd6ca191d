"""Images in a pipeline. Only the first stage has the vision tower, but every stage's attention must place them."""

import numpy as np
import torch
from torch import Tensor

from octavo.protocol.messages.images import ImageWork
from octavo.worker.device import download, upload
from octavo.worker.distributed import StageRanks
from octavo.worker.loader.checkpoint import RandomWeights
from octavo.worker.vision.encoder import ImageEncoder

_FAULT_BYTES = 400


class NoWeights(RandomWeights):
    """Gives tensors that have only a shape, from which a later stage builds a tower that it never runs."""

    def view(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return torch.empty(shape, device="meta")


class ImageFollower(ImageEncoder):
    """Gives a later stage the positions and the spans of a step's images. Its embeddings have no columns."""

    def _try(self, work: ImageWork) -> None:
        self.embeddings[work.key] = self._batch.upload(np.empty((work.tokens, 0), np.float32))


def pass_faults(ranks: StageRanks, keys: list[bytes], faults: dict[bytes, str]) -> Tensor:
    """Takes the first stage's faults to the last, which replies. Returns what `read_faults` reads."""
    texts = b"".join(faults.get(key, "").encode(errors="replace")[:_FAULT_BYTES].ljust(_FAULT_BYTES) for key in keys)
    ranks.relay(values := upload(np.frombuffer(texts, np.uint8).reshape(len(keys), -1), ranks.device))
    return download(values)


def read_faults(keys: list[bytes], values: Tensor) -> dict[bytes, str]:
    texts = (row.tobytes().decode(errors="replace").rstrip() for row in values.numpy())
    return {key: text for key, text in zip(keys, texts, strict=True) if text}

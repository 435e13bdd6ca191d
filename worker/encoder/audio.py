"""Windows of sound as an encoder's input."""

import math

import numpy as np
import torch
from torch import Tensor

from octavo.protocol.messages.steps import EncoderInput
from octavo.worker.device import upload
from octavo.worker.layers import Batch
from octavo.worker.models.base import Model, SpeechModel


def embed_windows(model: SpeechModel, windows: list[EncoderInput], batch: Batch) -> Tensor:
    """The encoder's first activations, end to end. They mix neighbouring frames, so no graph records this."""
    _, frames_per_position, mel_bins = model.window_shape
    embedded = []
    for window in windows:
        frames = np.frombuffer(window.tokens, np.float32).reshape(window.length * frames_per_position, mel_bins)
        embedded.append(model.embed_encoder_input(upload(frames, batch.positions.device).to(batch.dtype), batch))
    return embedded[0] if len(embedded) == 1 else torch.cat(embedded)


def dummy_input(model: Model, token_ids: bytes) -> bytes:
    """An encoder input of as many positions, for warming up: these tokens, or features that follow from them."""
    if not isinstance(model, SpeechModel):
        return token_ids
    waves = np.outer(np.frombuffer(token_ids, np.int32), np.arange(math.prod(model.window_shape[1:])))
    return bytes(np.sin(waves, dtype=np.float32))

"""The GPU dry run of a vision tower: images of several sizes, within the memory that start-up set aside for them."""

import weakref
from unittest import mock

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from octavo.protocol.messages.images import Array, PromptImage

# In tokens. A tiled image has that many rows of tiles, up to two.
_SIDES = (55, 1)


class PeakMemory(TorchDispatchMode):
    """Counts the bytes of the device's tensors that are made while it is active, and are alive at once."""

    def __init__(self):
        super().__init__()
        self.peak_bytes, self._alive = 0, weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        for storage in _storages(result) - _storages((arguments, keywords)):
            self._alive[storage] = storage.nbytes()
        self.peak_bytes = max(self.peak_bytes, sum(self._alive.values()))
        return result


def _storages(tree):
    return {one.untyped_storage() for one in tree_leaves(tree) if isinstance(one, torch.Tensor) and one.is_meta}


def _blank_inputs(model_type, vision, tower, side):
    """As the family's processor leaves a square image. Returns its number of tokens too."""
    merge, patch = round(tower.patches_per_token**0.5), vision["patch_size"]
    if tower.tile_patches:
        tiles, size = (1 if model_type == "gemma3" else min(side, 2) ** 2), vision["image_size"]
        shape = (1, 3, size, size) if model_type == "gemma3" else (1, tiles, 3, size, size)
        return tiles * tower.tile_patches // merge**2, {"pixel_values": np.zeros(shape, np.float32)}
    patches = (side := min(side, 16) if model_type.startswith("gemma") else side) * merge
    if model_type == "mistral3":
        shape, layout = (1, 3, patches * patch, patches * patch), {"image_sizes": np.array([[patches * patch] * 2])}
    elif model_type.startswith("qwen"):
        shape, layout = (patches**2, 6 * patch**2), {"image_grid_thw": np.array([[1, patches, patches]])}
    else:
        width = 3 * (3 * patch // merge) ** 2
        shape, layout = (1, patches**2, width), {"image_position_ids": np.indices([patches] * 2).reshape(2, -1).T[None]}
    return side**2, {"pixel_values": np.zeros(shape, np.float32)} | layout


def serve_images(engine, stored, set_aside_bytes):
    encoder, memory, outcomes = engine.runner.executor.images, PeakMemory(), []
    tower, apply = encoder.tower, encoder.apply
    for side in _SIDES:
        tokens, inputs = _blank_inputs(stored["model_type"], stored["vision_config"], tower, side)
        arrays = {name: Array(one.dtype.name, one.shape, one.tobytes()) for name, one in inputs.items()}
        prompt, images = [1, *[tower.token_id] * tokens, 1], [PromptImage(bytes([side]), 1, tokens, arrays)]
        outcomes += [engine.submit(prompt, 2, seqs=2, images=images, adapter=one) for one in (None, "a")]

    def measured(step):
        with memory:
            return apply(step)

    def fused_attention(queries, *_, **__):
        """The meta device would make the scores, which a card's kernels never hold."""
        return torch.empty_like(queries)

    with (
        mock.patch.object(encoder, "apply", measured),
        mock.patch.object(torch.nn.functional, "scaled_dot_product_attention", fused_attention),
    ):
        engine.finish()
    assert all(one.endings == [None] for one in outcomes), [one.endings for one in outcomes]
    assert 0 < memory.peak_bytes <= set_aside_bytes, f"the tower took {memory.peak_bytes} bytes of {set_aside_bytes}"

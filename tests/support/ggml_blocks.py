"""Random blocks of each of ggml's types, and what the `gguf` library reads in them."""

import gguf
import torch

from octavo.worker.quantization import random_codes
from octavo.worker.quantization.ggml import BLOCK_TYPES


def random_blocks(type_name, rows, inputs):
    """[rows, bytes], and their weights."""
    blocks = random_codes.random_blocks(
        BLOCK_TYPES[type_name], rows, inputs, lambda *shape: torch.randint(256, shape, dtype=torch.uint8)
    )
    return blocks, torch.from_numpy(gguf.dequantize(blocks.numpy(), gguf.GGMLQuantizationType[type_name]))

"""Random blocks of each of ggml's types, and what the `gguf` library reads in them."""

import gguf
import torch

from octavo.worker.quantization.ggml import BLOCK_TYPES


def random_blocks(type_name, rows, inputs):
    """[rows, bytes], and their weights. All bits are random but the scales', which keep the weights near 0.1."""
    kind = gguf.GGMLQuantizationType[type_name]
    block_inputs, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = torch.randint(256, (rows, inputs // block_inputs, block_bytes), dtype=torch.uint8)
    sizes = BLOCK_TYPES[type_name].fields
    size = 0.2 / (128 if "IQ" in type_name else 1 << BLOCK_TYPES[type_name].bits) / (32 if "multiples" in sizes else 1)
    for name, field in zip(sizes, blocks.split(list(sizes.values()), dim=2), strict=True):
        if type_name == "MXFP4" and name == "scale":
            field.copy_(field % 8 + 116)
        elif name in ("scale", "min"):
            field.copy_(
                (torch.randn(*field.shape[:2], 1) * size * (8 if name == "min" else 1)).half().view(torch.uint8)
            )
    return blocks.flatten(1), torch.from_numpy(gguf.dequantize(blocks.flatten(1).numpy(), kind))

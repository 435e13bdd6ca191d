"""Writes and reads GGUF files with the `gguf` library."""

import gguf
import numpy as np

LLAMA_METADATA = {"general.architecture": "llama", "llama.block_count": 1, "llama.context_length": 64}
LLAMA_METADATA |= {"llama.embedding_length": 32, "llama.feed_forward_length": 32, "llama.attention.head_count": 2}
LLAMA_METADATA |= {"llama.attention.layer_norm_rms_epsilon": 1e-5}


def llama_tensors():
    """Those of the smallest model, which `LLAMA_METADATA` describes."""
    layers = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    shapes = dict.fromkeys(("token_embd", *(f"blk.0.{name}" for name in layers)), (32, 32))
    shapes |= dict.fromkeys(("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"), (32,))
    return {f"{name}.weight": np.ones(shape, np.float32) for name, shape in shapes.items()}


def write_gguf(path, metadata, tensors, **options):
    """`tensors` are arrays of floats, or pairs of blocks and their type's name."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if key != "general.architecture" and value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        data, type_name = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=type_name and gguf.GGMLQuantizationType[type_name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


def read_gguf(path):
    """The metadata and the tensors of a file of floats, as the `gguf` library reads them."""
    reader = gguf.GGUFReader(path)
    metadata = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    return metadata, {tensor.name: tensor.data for tensor in reader.tensors}

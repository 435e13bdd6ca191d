"""A tiny checkpoint of each family that GGUF files may hold, and copies of such files in other types."""

import tempfile
import zlib
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from support.ggml_blocks import random_blocks
from support.gguf_files import read_gguf, write_gguf
from support.hybrids import HYBRIDS
from support.models import CHAT_TEMPLATE, make_model
from support.multimodal import FULL, GEMMA4_EXPERTS, GEMMA4_SMALL, SIZES, SLIDING
from support.observing import VOCAB

_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 500.0}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 500.0}
_LONG_ROPE = {"rope_type": "longrope", "short_factor": [1 + at / 8 for at in range(12)], "rope_theta": 500.0}
_LONG_ROPE |= {"long_factor": [2 + at / 2 for at in range(12)], "partial_rotary_factor": 0.75}
_QWEN_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_DELTA_NET = {"linear_value_head_dim": 32}
_NEMOTRON = HYBRIDS["nemotron_h"] | {"mamba_head_dim": 32, "head_dim": 32}
# llama.cpp expects the last two layers that hold KV to be one with a window and then one without.
_GEMMA4_SMALL = GEMMA4_SMALL | {"layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL]}
_GEMMA4_SMALL |= {"hidden_size_per_layer_input": 32}
# A file cannot say that Gemma scales its queries by anything but their size, nor that a router does not normalise.
_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32}
FAMILIES = {
    "llama 3": ("llama", {"rope_parameters": _LLAMA3 | {"original_max_position_embeddings": 32}}),
    "llama, tied, with biases": ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "mixtral": ("mixtral", {}),
    "ministral 3": ("mistral3", {"text_config": SIZES["mistral3"]["text_config"], "tie_word_embeddings": False}),
    "qwen2": ("qwen2", {"rope_parameters": _YARN}),
    "qwen2 moe": ("qwen2_moe", _QWEN_EXPERTS | {"shared_expert_intermediate_size": 64}),
    "qwen3": ("qwen3", {}),
    "qwen3 moe": ("qwen3_moe", _QWEN_EXPERTS | {"norm_topk_prob": True}),
    "qwen3 vl": ("qwen3_vl", {}),
    "gemma2": ("gemma2", _GEMMA),
    "gemma3": ("gemma3_text", _GEMMA | {"num_hidden_layers": 6, "sliding_window_pattern": 6}),
    "gemma4 with per-layer embeddings": ("gemma4_text", _GEMMA4_SMALL),
    "gemma4 with experts": ("gemma4_text", GEMMA4_EXPERTS | {"moe_intermediate_size": 32}),
    "phi3": ("phi3", {"num_attention_heads": 3, "num_key_value_heads": 1, "rope_parameters": _LONG_ROPE}
             | {"original_max_position_embeddings": 256}),
    "gpt-oss": ("gpt_oss", {"swiglu_limit": 7.0}),
    "qwen3.5": ("qwen3_5_text", HYBRIDS["qwen3_5_text"] | _DELTA_NET),
    "qwen3.5 moe": ("qwen3_5_moe_text", HYBRIDS["qwen3_next"] | _DELTA_NET | {"mlp_only_layers": []}),
    "qwen3-next": ("qwen3_next", HYBRIDS["qwen3_next"] | {"mlp_only_layers": [], "norm_topk_prob": True}),
    "nemotron-h": ("nemotron_h", _NEMOTRON | {"hybrid_override_pattern": "M-*-M"}),
    "nemotron 3": ("nemotron_h", _NEMOTRON | {"hybrid_override_pattern": "ME*EM", "moe_latent_size": 64}),
    "granite 4": ("granitemoehybrid", HYBRIDS["granitemoehybrid"]),
    "granite 4, dense without Mamba": (
        "granitemoehybrid",
        HYBRIDS["granitemoehybrid"]
        | {"layer_types": ["attention"] * 3, "num_local_experts": 0, "num_experts_per_tok": 0}
        | {"position_embedding_type": "rope", "intermediate_size": 48},
    ),
    "lfm2": ("lfm2", HYBRIDS["lfm2"] | {"conv_bias": False}),
    "lfm2 moe": ("lfm2_moe", HYBRIDS["lfm2_moe"] | {"routed_scaling_factor": 1.0}),
}  # fmt: skip


def save_original(folder, model_type, round_for_q8=True, spread=0.15, **overrides):
    """With `round_for_q8`, each row of a matrix has one magnitude, which Q8_0 and F16 both hold exactly."""
    model, generator = make_model(model_type, spread, **overrides), torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        if name.endswith("expert_bias"):
            tensor.normal_(0, 0.3, generator=generator)
        elif tensor.ndim > 1 and round_for_q8:
            rows = () if "gpt_oss" in model_type and "experts" in name else tensor.shape[:-1]  # those are transposed
            tensor.sign_().mul_(127 / 2 ** torch.randint(10, 12, (*rows, 1), generator=generator))
    model.save_pretrained(folder)
    _save_tokenizer(folder)
    return str(folder)


def _save_tokenizer(folder):
    """The converter wants a token for every row of the embedding, and llama.cpp wants merges."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = [("a", char) for char in alphabet[: VOCAB - len(alphabet) - 1]]
    vocab = {token: place for place, token in enumerate([*alphabet, *map("".join, merges), "<|endoftext|>"])}
    backend = Tokenizer(models.BPE(vocab, merges))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>")
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.save_pretrained(folder)


def with_random_blocks(path, types):
    """Two copies of a file: one with random blocks in the tensors that `types` names, and one with their weights."""
    metadata, unpacked = read_gguf(path)
    packed = dict(unpacked)
    for name, data in unpacked.items():
        if type_name := types.get(name.split(".")[-2]):
            torch.manual_seed(zlib.crc32(name.encode()))
            blocks, weights = random_blocks(type_name, data.size // data.shape[-1], data.shape[-1])
            packed[name] = blocks.view(*data.shape[:-1], -1).numpy(), type_name
            unpacked[name] = weights.view(data.shape).numpy()
    folders = [Path(tempfile.mkdtemp(dir=Path(path).parent)) for _ in range(2)]
    return [write_gguf(at / "model.gguf", metadata, own) for at, own in zip(folders, (packed, unpacked), strict=True)]

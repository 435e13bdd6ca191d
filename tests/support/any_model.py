"""A tiny random model of any `model_type`, made by shrinking whichever of the usual sizes its config has."""

import copy
import dataclasses

import torch
import transformers

from octavo.worker.transformers_backend.tracing.classes import model_class
from support.observing import VOCAB

_SIZES = {
    VOCAB: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    64: "hidden_size d_model n_embd n_embed emb_dim embed_dim word_embed_proj_dim embedding_size "
    "input_embedding_size adapter_out_dim adapter_input_size",
    48: "intermediate_size ffn_dim ffn_hidden_size decoder_ffn_dim encoder_ffn_dim n_inner dff intermediate_size_mlp "
    "dense_intermediate_size prefix_dense_intermediate_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank",
    20: "sliding_window attention_chunk_size floor_scale",
    16: "head_dim v_head_dim kv_channels hidden_size_per_layer_input global_head_dim swa_head_dim",
    8: "num_experts num_local_experts n_routed_experts moe_num_experts qk_rope_head_dim qk_nope_head_dim rotary_dim",
    4: "num_hidden_layers num_layers n_layer n_layers decoder_layers num_attention_heads n_head n_heads num_heads "
    "decoder_attention_heads encoder_attention_heads",
    2: "num_key_value_heads num_experts_per_tok moe_k moe_topk top_k_experts n_group zero_expert_num",
    1: "n_shared_experts pad_token_id bos_token_id topk_group first_k_dense_replace encoder_layers depth",
    512: "max_position_embeddings n_positions",
}
_SHRUNK = {name: size for size, names in _SIZES.items() for name in names.split()}
# What some configs need besides.
_WINDOWS = {"layer_types": ["sliding_attention", "full_attention"] * 2}
_CONVOLUTIONS = {"layer_types": ["conv", "full_attention"] * 2}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
_INDEXER = {f"indexer_{name}": 16 for name in ("head_dim", "budget", "compress_ratio")}
_ASSISTANT = {"num_hidden_layers": 4, "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0} | _WINDOWS
_SPECIAL = {
    "cohere_compass_text": {"rope_parameters": {"full_attention": _MROPE}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8}},
    "dory": {"n_input_layers": 1, "n_output_layers": 1},
    "dots3_note": {"vision_config": {"adapter_out_dim": 64}},
    "emu3": {"vocabulary_map": {}},
    "gemma3n_text": _WINDOWS | {"num_kv_shared_layers": 2},
    "gemma4_assistant": {"text_config": _ASSISTANT},
    "gemma4_unified_assistant": {"text_config": _ASSISTANT},
    "glm4v_text": {"rope_parameters": _MROPE},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2": _CONVOLUTIONS,
    "lfm2_moe": _CONVOLUTIONS,
    "mamba2": {"num_heads": 8},
    "qwen4_exp_text": _INDEXER | {"indexer_n_heads": 2, "indexer_kv_heads": 1},
    "reformer": {"axial_pos_embds": False},
    "qwen2_5_vl_text": {"rope_parameters": _MROPE},
    "qwen2_vl_text": {"rope_parameters": _MROPE},
    "unlimited_ocr_text": {"num_key_value_heads": 4},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 12},
    "zamba2": {"num_hidden_layers": 54},
    "zaya": {"num_experts_per_tok": 1},
}


def _tiny_fields(config):
    names = {field.name for field in dataclasses.fields(config)}
    fields = {name: _SHRUNK[name] for name in names & _SHRUNK.keys()}
    if "kv_lora_rank" in names:
        fields |= {"num_key_value_heads": 4} | ({"head_dim": 8} if "head_dim" in names else {})
    if "is_decoder" in names:
        fields["is_decoder"] = True
    for name in config.sub_configs:
        if (inner := getattr(config, name, None)) is not None:
            fields[name] = _tiny_fields(inner) | ({"model_type": inner.model_type} if inner.model_type else {})
    return fields | _SPECIAL.get(config.model_type, {})


def tiny_config(model_type, **fields):
    special = copy.deepcopy(_SPECIAL.get(model_type, {}))
    default = transformers.AutoConfig.for_model(model_type, **special if "text_config" in special else {})
    return transformers.AutoConfig.for_model(model_type, **copy.deepcopy(_tiny_fields(default) | fields))


def random_model(config):
    """Every weight counts: no gain is 1, and no bias or gate is 0."""
    chosen, config = model_class(config)
    torch.manual_seed(0)
    model = chosen._from_config(config, dtype=torch.float32, attn_implementation="eager").eval()
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.normal_(1.0 if tensor.ndim == 1 and name.endswith("weight") else 0.0, 0.12)
    return model


def save_tiny(folder, model_type, **fields):
    """Saves a model that has no EOS, so that its beams run to their limit."""
    model = random_model(tiny_config(model_type, **fields))
    model.generation_config.eos_token_id = None
    model.save_pretrained(folder)
    return str(folder)

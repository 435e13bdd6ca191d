"""Tiny sizes of Gemma 4, Mistral 3 and Qwen3-VL, nested as they are published."""

from support.observing import VOCAB

_TEXT = {"vocab_size": VOCAB, "hidden_size": 96, "intermediate_size": 112, "num_hidden_layers": 2, "head_dim": 24}
_TEXT |= {"num_attention_heads": 6, "num_key_value_heads": 2, "max_position_embeddings": 512}
_TEXT |= {"bos_token_id": None, "eos_token_id": None, "pad_token_id": 0}
_TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
SLIDING, FULL = "sliding_attention", "full_attention"

_GEMMA4 = _TEXT | {"sliding_window": 20, "global_head_dim": 48, "final_logit_softcapping": 5.0}
_GEMMA4 |= {"vocab_size_per_layer_input": VOCAB, "hidden_size_per_layer_input": 0}
# As in E2B: its full layers are twice as wide as the others, and its last layers hold no KV.
GEMMA4_SMALL = _GEMMA4 | {"hidden_size_per_layer_input": 12, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
GEMMA4_SMALL |= {"num_hidden_layers": 5, "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL]}
# As in 31B: its full layers are half as wide as the others.
GEMMA4_DENSE = _GEMMA4 | {"attention_k_eq_v": True, "num_key_value_heads": 4, "num_global_key_value_heads": 1}
GEMMA4_DENSE |= {"num_attention_heads": 4, "num_hidden_layers": 3, "layer_types": [FULL, SLIDING, FULL]}
GEMMA4_DENSE |= {"use_bidirectional_attention": "vision"}
GEMMA4_EXPERTS = GEMMA4_DENSE | {"enable_moe_block": True, "num_experts": 7, "top_k_experts": 3}
GEMMA4_EXPERTS |= {"moe_intermediate_size": 40}

_YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 32.0, "original_max_position_embeddings": 16}
_YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}
_MINISTRAL3 = _TEXT | {"model_type": "ministral3", "rope_parameters": _YARN}

_M_ROPE = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [4, 4, 4], "mrope_interleaved": True}
_QWEN3_VL = _TEXT | {"rope_parameters": _M_ROPE}
_QWEN3_VL_MOE = _QWEN3_VL | {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
_QWEN_TOWER = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 96}
_QWEN_TOWER |= {"patch_size": 2, "num_position_embeddings": 4, "deepstack_visual_indexes": [0]}

SIZES = {
    "gemma4": {
        "text_config": GEMMA4_SMALL,
        "vision_config": _TOWER | {"num_key_value_heads": 1, "head_dim": 8, "position_embedding_size": 4},
    },
    "gemma4_unified": {"text_config": GEMMA4_DENSE, "vision_config": None, "audio_config": None},
    "mistral3": {"text_config": _MINISTRAL3, "vision_config": _TOWER | {"model_type": "pixtral", "head_dim": 8}},
    "qwen3_vl": {"text_config": _QWEN3_VL, "vision_config": _QWEN_TOWER, "tie_word_embeddings": True},
    "qwen3_vl_moe": {"text_config": _QWEN3_VL_MOE, "vision_config": _QWEN_TOWER},
}
VARIANTS = {
    "gemma4 with per-layer embeddings and shared KV": ("gemma4", {}),
    "gemma4 with experts": ("gemma4", {"text_config": GEMMA4_EXPERTS}),
    "gemma4 unified": ("gemma4_unified", {}),
    "ministral3": ("mistral3", {}),
    "qwen3 vl": ("qwen3_vl", {}),
    "qwen3 vl moe": ("qwen3_vl_moe", {}),
}

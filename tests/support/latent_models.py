"""Sizes of tiny models with latent or sparse attention. The tests' prompts are longer than the indexers' budgets."""

from support.observing import VOCAB

_DECODER = {"vocab_size": VOCAB, "hidden_size": 96, "intermediate_size": 128, "num_hidden_layers": 2}
_DECODER |= {"max_position_embeddings": 128, "eos_token_id": None, "pad_token_id": None, "bos_token_id": None}
_MLA = _DECODER | {"num_attention_heads": 3, "num_key_value_heads": 3, "q_lora_rank": 64, "kv_lora_rank": 32}
_MLA |= {"qk_nope_head_dim": 24, "qk_rope_head_dim": 8, "v_head_dim": 32, "first_k_dense_replace": 1}
_MLA |= {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "n_group": 4, "topk_group": 2}
_YARN = {
    "rope_type": "yarn",
    "factor": 4.0,
    "original_max_position_embeddings": 32,
    "mscale": 0.7,
    "mscale_all_dim": 1.2,
}
_V3 = _MLA | {"rope_parameters": _YARN}
# With few heads, many keys would tie with a score of zero.
_INDEXER = {"index_topk": 12, "index_n_heads": 20, "index_head_dim": 16}
_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "patch_size": 8}
_MISTRAL4 = _MLA | {"rope_parameters": _YARN | {"llama_4_scaling_beta": 0.5}}
_QWEN4 = _DECODER | {
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "hc_count": 3,
    "hc_lowrank": 16,
}
_QWEN4 |= {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
_QWEN4 |= {"indexer_budget": 12, "indexer_compress_ratio": 3, "indexer_n_heads": 20, "indexer_head_dim": 16}
_QWEN4 |= {"layer_types": ["linear_attention", "full_attention"], "indexer_kv_heads": 1}
_QWEN4 |= {"rope_parameters": {"partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1], "rope_theta": 500.0}}
_QWEN4_MOE = _QWEN4 | {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_QWEN4_MOE |= {"shared_expert_intermediate_size": 32, "output_gate_type": "sigmoid", "ple_layer_ids": [1]}
_QWEN4_MOE |= {"ngram_vocab_size_base": 50, "heads_per_ngram": 2, "split_ngram_parts": 4, "eos_token_id": 7}
_QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "num_position_embeddings": 4}

LATENT_SIZES = {
    "deepseek_v2": _V3 | {"q_lora_rank": None, "topk_method": "group_limited_greedy", "num_experts_per_tok": 3},
    "deepseek_v3": _V3,
    "deepseek_v32": _V3 | _INDEXER,
    "glm4_moe_lite": _MLA | {"rope_interleave": False, "attention_bias": True, "rms_norm_eps": 0.01},
    "glm_moe_dsa": _MLA | _INDEXER | {"num_hidden_layers": 3, "index_topk_pattern": "FSF"},
    "kimi_k25": {"text_config": _V3 | {"model_type": "kimi_k2"}, "vision_config": _VISION, "projection_hidden_size": 8},
    "mistral4": _MISTRAL4,
    "qwen4_text": _QWEN4,
    "qwen4_moe_text": _QWEN4_MOE,
    "qwen4": {"text_config": _QWEN4, "vision_config": _QWEN_VISION},
    "qwen4_moe": {"text_config": _QWEN4_MOE, "vision_config": _QWEN_VISION},
}
LATENT_VARIANTS = {name: (name, {}) for name in LATENT_SIZES if not name.endswith("_text")}

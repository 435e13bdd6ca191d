"""The published dimensions of a model of each recent family, and the KV cache that they imply."""

from typing import NamedTuple

_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_SIZES += ("num_key_value_heads", "head_dim", "max_position_embeddings")
_KINDS = {"S": "sliding_attention", "F": "full_attention", "L": "linear_attention", "C": "conv"}
_KINDS |= {"M": "mamba", "A": "attention"}


class Published(NamedTuple):
    config: dict
    # The values that all the layers without a window, and all those with one, keep for a token.
    kv: int
    window_kv: int = 0
    # The float32 values of a sequence's recurrent state.
    state: int = 0
    # The tests give it a dry run if this is set. Compiling is slow, so it matches only kernels that are new in kind.
    compiled: str | None = None


def _config(model_type, *sizes, layers="", wrapper=None, quantization=None, vision=None, **more):
    """`sizes` are in the order of `_SIZES`, and `layers` has a letter of `_KINDS` for each."""
    config = {"model_type": model_type} | {key: size for key, size in zip(_SIZES, sizes, strict=True) if size} | more
    config |= {"layer_types": [_KINDS[letter] for letter in layers]} if layers else {}
    config = {"model_type": wrapper, "text_config": config} if wrapper else config
    config |= {"vision_config": vision} if vision else {}
    return config | ({"quantization_config": quantization} if quantization else {})


def _gemma4(*sizes, wrapper="gemma4", **more):
    usual = {"final_logit_softcapping": 30.0, "global_head_dim": 512, "sliding_window": 1024}
    usual |= {"hidden_size_per_layer_input": 0, "attention_k_eq_v": "num_global_key_value_heads" in more}
    usual |= {"use_bidirectional_attention": "vision" if usual["attention_k_eq_v"] else None}
    return _config(f"{wrapper}_text", 262144, *sizes, wrapper=wrapper, **usual | more)


_BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
_RECURRENT_KERNELS = "_plan_states|_convolve_.*|_scan_.*|_prepare_chunks|_gate"
_PER_LAYER = {"hidden_size_per_layer_input": 256, "sliding_window": 512}
_GEMMA4_TOWER = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
_GEMMA4_TOWER |= {"num_key_value_heads": 16, "head_dim": 72, "patch_size": 16, "standardize": True}
# Their other sizes are the defaults.
_CLIPPING_TOWER = {"patch_size": 16, "num_hidden_layers": 16, "use_clipped_linears": True}
_QWEN_TOWER = {"patch_size": 16, "depth": 27}
_DEEPSTACK_TOWER = _QWEN_TOWER | {"deepstack_visual_indexes": [8, 16, 24]}
_DELTA_NET = {"linear_num_key_heads": 16, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
_YARN = {"type": "yarn", "original_max_position_embeddings": 4096, "mscale": 1.0, "mscale_all_dim": 1.0}
_BY_32 = {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}}
_INT4 = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"group_0": _BY_32}}

PUBLISHED = {
    "Gemma 4 E2B": Published(
        _gemma4(1536, 6144, 35, 8, 1, 256, 131072, layers="SSSSF" * 7, **_PER_LAYER, num_kv_shared_layers=20,
                use_double_wide_mlp=True, vision=_CLIPPING_TOWER),
        kv=3 * 2 * 512, window_kv=12 * 2 * 256, compiled="_attend|_rotate_and_store|_rescale",
    ),
    "Gemma 4 E4B": Published(
        _gemma4(2560, 10240, 42, 8, 2, 256, 131072, layers="SSSSSF" * 7, **_PER_LAYER, num_kv_shared_layers=18),
        kv=4 * 2 * 2 * 512, window_kv=20 * 2 * 2 * 256,
    ),
    "Gemma 4 12B": Published(
        _gemma4(3840, 15360, 48, 16, 8, 256, 262144, layers="SSSSSF" * 8, wrapper="gemma4_unified",
                num_global_key_value_heads=1, vision={"patch_size": 16}),
        kv=8 * 2 * 512, window_kv=40 * 2 * 8 * 256,
    ),
    "Gemma 4 26B-A4B": Published(
        _gemma4(2816, 2112, 30, 16, 8, 256, 262144, layers="SSSSSF" * 5, num_global_key_value_heads=2,
                enable_moe_block=True, num_experts=128, top_k_experts=8, moe_intermediate_size=704,
                vision=_GEMMA4_TOWER),
        # Its 5 and 25 layers fill no groups of one size, which leaves 1 and 2 places spare.
        kv=(5 + 1) * 2 * 2 * 512, window_kv=(25 + 2) * 2 * 8 * 256, compiled="",
    ),
    "Gemma 4 31B": Published(
        _gemma4(5376, 21504, 60, 32, 16, 256, 262144, layers="SSSSSF" * 10, num_global_key_value_heads=4),
        kv=10 * 2 * 4 * 512, window_kv=50 * 2 * 16 * 256,
    ),
    "Ministral 3 8B": Published(
        _config("ministral3", 131072, 4096, 14336, 34, 32, 8, 128, 262144, wrapper="mistral3",
                quantization={"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}),
        kv=34 * 2 * 8 * 128, compiled="_rotate_and_store",
    ),
    "Qwen3-VL 8B": Published(
        _config("qwen3_vl_text", 151936, 4096, 12288, 36, 32, 8, 128, 262144, wrapper="qwen3_vl",
                vision=_DEEPSTACK_TOWER),
        kv=36 * 2 * 8 * 128,
    ),
    "Qwen3-VL 30B-A3B": Published(
        _config("qwen3_vl_moe_text", 151936, 2048, 6144, 48, 32, 4, 128, 262144, wrapper="qwen3_vl_moe",
                num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768, vision=_DEEPSTACK_TOWER),
        kv=48 * 2 * 4 * 128,
    ),
    "Qwen3.5 27B": Published(
        _config("qwen3_5_text", 248320, 5120, 17408, 64, 24, 4, 256, 262144, layers="LLLF" * 16, wrapper="qwen3_5",
                **_DELTA_NET, linear_num_value_heads=48, vision=_QWEN_TOWER),
        kv=16 * 2 * 4 * 256, state=48 * (48 * 128 * 128 + 3 * (2 * 16 + 48) * 128), compiled=_RECURRENT_KERNELS,
    ),
    "Qwen3.5 35B-A3B": Published(
        _config("qwen3_5_moe_text", 248320, 2048, None, 40, 16, 2, 256, 262144, layers="LLLF" * 10,
                wrapper="qwen3_5_moe", **_DELTA_NET, linear_num_value_heads=32, num_experts=256, num_experts_per_tok=8,
                moe_intermediate_size=512, shared_expert_intermediate_size=512),
        kv=10 * 2 * 2 * 256, state=30 * (32 * 128 * 128 + 3 * (2 * 16 + 32) * 128),
    ),
    "Qwen3-Next 80B-A3B": Published(
        _config("qwen3_next", 151936, 2048, 5120, 48, 16, 2, 256, 262144, full_attention_interval=4, **_DELTA_NET,
                linear_num_value_heads=32, num_experts=512, num_experts_per_tok=10, moe_intermediate_size=512,
                shared_expert_intermediate_size=512),
        kv=12 * 2 * 2 * 256, state=36 * (32 * 128 * 128 + 3 * (2 * 16 + 32) * 128),
    ),
    "Nemotron 3 Nano": Published(
        _config("nemotron_h", 131072, 2688, 1856, 52, 32, 2, 128, 262144,
                hybrid_override_pattern="MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME", mamba_num_heads=64,
                mamba_head_dim=64, ssm_state_size=128, n_groups=8, n_routed_experts=128, num_experts_per_tok=6,
                moe_intermediate_size=1856, moe_shared_expert_intermediate_size=3712,
                quantization={"quant_method": "modelopt", "quant_algo": "NVFP4"}),
        kv=6 * 2 * 2 * 128, state=23 * (64 * 64 * 128 + 3 * (64 * 64 + 2 * 8 * 128)), compiled=_RECURRENT_KERNELS,
    ),
    "Granite 4 H Tiny": Published(
        _config("granitemoehybrid", 100352, 1536, 512, 40, 12, 4, None, 131072, layers="MMMMMAMMMM" * 4,
                mamba_n_heads=48, mamba_d_state=128, num_local_experts=64, num_experts_per_tok=6,
                embedding_multiplier=12, residual_multiplier=0.22, logits_scaling=6, tie_word_embeddings=True),
        kv=4 * 2 * 4 * 128, state=36 * (48 * 64 * 128 + 3 * (48 * 64 + 2 * 128)),
    ),
    "LFM2.5 1.2B": Published(
        _config("lfm2", 65536, 2048, 12288, 16, 32, 8, None, 128000, layers="CCFCCFCCFCFCFCFC"),
        kv=6 * 2 * 8 * 64, state=10 * 2 * 2048,
    ),
    "LFM2 8B-A1B": Published(
        _config("lfm2_moe", 65536, 2048, 7168, 24, 32, 8, None, 128000, layers="CCF" + "CCCF" * 4 + "CCFCC",
                num_dense_layers=2, num_experts=32, num_experts_per_tok=4, moe_intermediate_size=1792),
        kv=6 * 2 * 8 * 64, state=18 * 2 * 2048,
    ),
    "gpt-oss 20B": Published(
        _config("gpt_oss", 201088, 2880, 2880, 24, 64, 8, 64, 131072, layers="SF" * 12, num_local_experts=32,
                sliding_window=128,
                quantization={"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}),
        kv=12 * 2 * 8 * 64, window_kv=12 * 2 * 8 * 64, compiled="_multiply",
    ),
    "GLM-4.5 Air": Published(
        _config("glm4_moe", 151552, 4096, 10944, 46, 96, 8, 128, 131072, attention_bias=True, first_k_dense_replace=1),
        kv=46 * 2 * 8 * 128, compiled="_route",
    ),
    "MiniMax M2.5": Published(
        _config("minimax_m2", 200064, 3072, 1536, 62, 48, 8, 128, 196608, num_local_experts=256, num_experts_per_tok=8,
                rotary_dim=64, quantization=_BLOCK_FP8),
        kv=62 * 2 * 8 * 128,
    ),
    "DeepSeek V2 Lite": Published(
        _config("deepseek_v2", 102400, 2048, 10944, 27, 16, 16, None, 163840, first_k_dense_replace=1, q_lora_rank=None,
                moe_intermediate_size=1408, num_experts_per_tok=6, rope_scaling=_YARN | {"factor": 40}),
        kv=27 * (512 + 64),
    ),
    "DeepSeek V3": Published(
        _config("deepseek_v3", 129280, 7168, 18432, 61, 128, 128, None, 163840, first_k_dense_replace=3,
                rope_scaling=_YARN | {"factor": 40}, quantization=_BLOCK_FP8),
        kv=61 * (512 + 64),
    ),
    "DeepSeek V3.2": Published(
        _config("deepseek_v32", 129280, 7168, 18432, 61, 128, 128, None, 163840, first_k_dense_replace=3,
                rope_scaling=_YARN | {"factor": 40}, quantization=_BLOCK_FP8),
        kv=61 * (512 + 64 + 128),
    ),
    "Kimi K2.5": Published(
        _config("kimi_k2", 163840, 7168, 18432, 61, 64, 64, None, 262144, wrapper="kimi_k25", first_k_dense_replace=1,
                n_routed_experts=384, n_group=1, topk_group=1, rope_scaling=_YARN | {"factor": 64}, quantization=_INT4),
        kv=61 * (512 + 64),
    ),
    "GLM-4.7-Flash": Published(
        _config("glm4_moe_lite", 154880, 2048, 10240, 47, 20, 20, None, 202752, first_k_dense_replace=1),
        kv=47 * (512 + 64),
    ),
    "GLM-5.2": Published(
        _config("glm_moe_dsa", 154880, 6144, 12288, 78, 64, 64, None, 1048576, first_k_dense_replace=3,
                indexer_types=["full"] * 2 + ["full", "shared", "shared", "shared"] * 19),
        kv=78 * (512 + 64) + 21 * 128, compiled="_attend_latent|_attend_selected|_score_keys|_list_best|_store_latents",
    ),
    "Mistral Small 4": Published(
        _config("mistral4", 131072, 4096, 12288, 36, 32, 32, 128, 1048576, wrapper="mistral3",
                quantization={"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}),
        kv=36 * (256 + 64),
    ),
    "Qwen3.8-Flash-Next": Published(
        _config("qwen4_exp_text", 248320, 2560, None, 48, 24, 2, 256, 262144, layers="LLLF" * 12, wrapper="qwen4_exp",
                **_DELTA_NET, linear_num_value_heads=48, moe_intermediate_size=640, shared_expert_intermediate_size=640,
                indexer_head_dim=128, output_gate_type="sigmoid", partial_rotary_factor=0.25, ple_layer_ids=[2],
                eos_token_id=248044),
        # The scans fill attention's part of a state's pages. The convolutions leave most of the indexers' part spare.
        kv=12 * (2 * 2 * 256 + 128), state=36 * 48 * 128 * 128 * (1024 + 128) // 1024,
        compiled="_attend_selected|_pool_keys",
    ),
}  # fmt: skip

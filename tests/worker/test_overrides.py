"""`--hf-overrides` accepts just the keys that can change a family's model."""

import msgspec
import pytest
import torch

from octavo.protocol.errors import StartupError
from octavo.worker.loader.checkpoint import RandomWeights
from octavo.worker.loader.layouts import Layout
from octavo.worker.loader.loader import Loader
from octavo.worker.loader.matrices import DenseMatrix
from octavo.worker.loader.sharding import Shard
from octavo.worker.models.config import FAMILIES
from octavo.worker.startup.model_config import read_model_config, read_with_overrides

CPU = torch.device("cpu")
SMALL = dict.fromkeys(["vocab_size", "hidden_size", "n_embd", "d_model", "d_kv", "head_dim"], 40)
SMALL |= dict.fromkeys(["intermediate_size", "moe_intermediate_size", "d_ff", "encoder_ffn_dim", "decoder_ffn_dim"], 8)
SMALL |= dict.fromkeys(["num_hidden_layers", "n_layer", "num_layers", "encoder_layers", "decoder_layers"], 2)
SMALL |= dict.fromkeys(["num_attention_heads", "num_key_value_heads", "n_head", "num_heads"], 2)
SMALL |= dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads", "num_experts_per_tok"], 2)
SMALL |= {"num_local_experts": 2}
# Settings without which some others do nothing.
SMALL |= {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1, "sliding_window_pattern": 2}
SMALL |= {"mlp_only_layers": [1]}
_GEMMA4 = {"num_hidden_layers": 3, "layer_types": ["sliding_attention", *["full_attention"] * 3]}
_GEMMA4 |= {"num_kv_shared_layers": 1, "attention_k_eq_v": True, "global_head_dim": 8}
_GEMMA4 |= {"hidden_size_per_layer_input": 2, "vocab_size_per_layer_input": 40}
_GEMMA4 |= {"enable_moe_block": True, "num_experts": 2, "top_k_experts": 2}
# Some families need more settings, and more values to try.
OWN = dict.fromkeys(["gemma4_text", "gemma4_unified_text"], (_GEMMA4, [0, 50, {}, ["full_attention"] * 3]))
_SHARED = {"first_k_dense_replace": 1, "n_routed_experts": 8, "n_group": 2, "topk_group": 1}
_LATENT = _SHARED | dict.fromkeys(["q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim"], 4)
_LATENT |= {"v_head_dim": 4, "index_head_dim": 8, "index_n_heads": 2}
_LISTS = [2, 16, ["sparse"] * 2, ["full"] * 2, ["full", "shared"]]
OWN |= dict.fromkeys(["deepseek_v3", "deepseek_v32", "glm4_moe_lite", "mistral4", "glm4_moe"], (_LATENT, _LISTS))
OWN["deepseek_v2"] = _LATENT | {"topk_method": "group_limited_greedy"}, [2, "greedy"]
OWN["glm_moe_dsa"] = _LATENT | {"index_topk_freq": 2, "index_skip_topk_offset": 1}, _LISTS
_DELTA_NET = {"full_attention_interval": 2, "linear_key_head_dim": 4, "linear_value_head_dim": 4}
_DELTA_NET |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "num_experts": 2}
_DELTA_NET |= {"shared_expert_intermediate_size": 8, "hc_lowrank": 4, "indexer_n_heads": 2, "indexer_head_dim": 40}
_NGRAMS = {"ple_layer_ids": [1], "eos_token_id": 2, "ngram_vocab_size_base": 9, "heads_per_ngram": 2}
OWN |= dict.fromkeys(["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "qwen4_text"], (_DELTA_NET, ["sigmoid", 48]))
OWN["qwen4_moe_text"] = _DELTA_NET | _NGRAMS, ["sigmoid", [2], 2, 48]
_MAMBA = {"hybrid_override_pattern": "M*-E", "mamba_num_heads": 4, "mamba_head_dim": 4, "n_groups": 2}
_MAMBA |= {"ssm_state_size": 4, "moe_shared_expert_intermediate_size": 8, "n_group": 2}
OWN["nemotron_h"] = _MAMBA, ["M*", [0.1, 0.2], 2]
_GRANITE = {"layer_types": ["mamba", "attention", "mamba"], "mamba_n_heads": 4, "mamba_d_state": 4}
_GRANITE |= {"shared_intermediate_size": 8, "position_embedding_type": "rope"}
OWN["granitemoehybrid"] = _GRANITE, [[0.1, 0.2], 3]
_LFM2 = {"full_attn_idxs": [1], "block_multiple_of": 2, "num_dense_layers": 1, "num_experts": 2}
OWN |= dict.fromkeys(["lfm2", "lfm2_moe"], (_LFM2, []))
OWN["qwen2_moe"] = {}, [0]  # only its even layers have windows
ROPE = {"rope_type": "linear", "factor": 2.0}
VALUES = [True, False, 4, 20, 1, 0.5, "relu", "silu", [0], ["full_attention"] * 2, ROPE, {"full_attention": ROPE}]
# Keys that allow only one value, or that must equal another.
ONLY_CHECKED = {"use_bidirectional_attention", "encoder_attention_heads", "decoder_attention_heads"}
ONLY_CHECKED |= {"partial_rotary_factor", "attn_logit_softcapping", "moe_layer_freq", "scoring_func", "topk_method"}
ONLY_CHECKED |= {"use_qk_norm", "qk_norm_type", "use_routing_bias", "attn_output_gate", "indexer_kv_heads"}
ONLY_CHECKED |= {"mamba_hidden_act"}
# The same, in some families only.
OWN_CHECKED = {name: {"hidden_act"} for name in OWN if name.startswith(("qwen3", "qwen4", "granite"))}
OWN_CHECKED["deepseek_v2"] = {"norm_topk_prob"}
# These say which of a checkpoint's tensors to skip, and random weights have none.
SKIPPING = {"num_nextn_predict_layers", "num_mtp_modules"}


def contents(thing):
    if isinstance(thing, torch.Tensor):
        return thing.shape, thing.numpy().tobytes()
    if isinstance(thing, list | tuple):
        return [contents(part) for part in thing]
    return (type(thing), contents(list(vars(thing).values()))) if hasattr(thing, "__dict__") else thing


def built(config):
    """All that the model holds, or None if the configuration is refused."""
    loader = Loader(RandomWeights(CPU, torch.float32), Shard(), Layout(CPU, torch.float32), None)
    loader.layout.floats = lambda parts, _, bias: DenseMatrix(torch.cat(parts), bias)  # its weights can be read back
    try:
        model_config = read_model_config(config)
        return model_config.context, contents(model_config.load(loader))
    except StartupError:
        return None


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_key_is_accepted_only_if_it_can_change_the_model(model_type):
    settings, values = OWN.get(model_type, ({}, []))
    config = SMALL | settings | {"model_type": model_type}
    plain, accepted = built(config), read_model_config(config).keys_read
    assert plain
    checked = ONLY_CHECKED | OWN_CHECKED.get(model_type, set())
    for key in (accepted | {field.name for field in msgspec.structs.fields(FAMILIES[model_type])}) - SKIPPING:
        models = (built(config | {key: value}) for value in VALUES + values)
        changes = any(model != plain and (model or key in checked) for model in models)
        assert changes == (key in accepted), key


def test_an_inherited_key_is_refused_by_name():
    with pytest.raises(StartupError, match="'rms_norm_eps' would have no effect on a starcoder2 model"):
        read_with_overrides(SMALL | {"model_type": "starcoder2"}, {"rms_norm_eps": 0.1})

"""Tiny random checkpoints of families that mix recurrent layers with attention."""

from support.models import make_model, save_tokenizer

_DELTA_NET = {"linear_num_key_heads": 3, "linear_num_value_heads": 6, "linear_key_head_dim": 16}
_DELTA_NET |= {"linear_value_head_dim": 24, "head_dim": 32, "num_hidden_layers": 3}
_DELTA_NET |= {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
HYBRIDS = {"qwen3_5_text": _DELTA_NET}


def save_hybrid(folder, model_type="qwen3_5_text", **overrides):
    """Its states decay slowly, so that a fault in one shows for many tokens."""
    model = make_model(model_type, **HYBRIDS[model_type] | overrides)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data.mul_(6).sub_(3)
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return str(folder)

"""Files that llama.cpp's converter wrote must compute what `transformers` does with the original."""

import os

import numpy as np
import pytest
import torch

from octavo.protocol.errors import StartupError
from octavo.worker.graphs.cpu_plan import Plan
from octavo.worker.loader.matrices import ConcatenatedMatrix
from support.adapters import KINDS, peft_tokens, save_adapter
from support.engine import Engine
from support.gguf_files import LLAMA_METADATA, llama_tensors, write_gguf
from support.gguf_models import FAMILIES, save_original, with_random_blocks
from support.llama_cpp import convert, llama_cpp_source
from support.observing import observe, observe_on_ranks, random_ids
from support.parity import assert_matches_reference

EXACT = {"dtype": "float32", "step_tokens": 48, "max_length": 128, "max_sequences": 8}
FUSED = {"fuse_qkv": True, "fuse_gate_up_exps": True}
# Value heads are half as wide as a block of 256, so putting them back in order cuts each block.
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 64}
WIDE |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_value_head_dim": 128}
WIDE |= {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
MIXED_TYPES = {"attn_q": "Q4_K", "attn_k": "Q5_0", "attn_v": "Q6_K", "attn_output": "IQ4_XS", "ssm_out": "Q5_K"}
MIXED_TYPES |= {"attn_qkv_gate": "Q4_K", "ffn_gate": "IQ4_NL", "ffn_up": "Q4_0", "ffn_down": "Q6_K"}
MIXED_TYPES |= {"token_embd": "Q5_1", "output": "Q6_K"}


def converted(source, folder, family, file_type="MOSTLY_Q8_0", sizes=None, **options):
    model_type, overrides = FAMILIES[family]
    original = save_original(folder / "original", model_type, **overrides | (sizes or {}))
    return original, convert(source, original, folder / "model.gguf", file_type, **options)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *(pytest.param(family, {}, id=family) for family in FAMILIES),
        *(pytest.param(one, FUSED, id=f"{one}, fused") for one in ("llama, tied, with biases", "qwen3.5 moe")),
        pytest.param("llama 3", {"file_type": "MOSTLY_BF16"}, id="llama 3, in BF16"),
    ],
)
def test_a_converted_model_computes_what_its_original_does(family, options, tmp_path):
    original, path = converted(llama_cpp_source(), tmp_path, family, **options)
    assert_matches_reference(Engine.of(path, **EXACT), original, lengths=(40, 5), new_tokens=3, width=2)


def test_mixed_types_stay_packed_and_run_without_torch_on_one_rank_and_on_two(tmp_path, monkeypatch):
    def scores(observed):
        return torch.tensor([score for one in observed["greedy"] for score in one["prompt_scores"] + one["top"][-1]])

    _, path = converted(llama_cpp_source(), tmp_path, "qwen3.5", "ALL_F32", WIDE)
    (packed, unpacked), in_torch = with_random_blocks(path, MIXED_TYPES), []
    monkeypatch.setattr(Plan, "add_torch", in_torch.append)
    engine, floats = (Engine.of(one, **EXACT) for one in (packed, unpacked))
    expected = scores(observe(floats))
    torch.testing.assert_close(scores(observe(engine)), expected, atol=1e-3, rtol=0)
    assert isinstance(engine.runner.executor.model.layers[2].gate_qkv_proj.matrix, ConcatenatedMatrix)
    assert engine.weight_bytes < floats.weight_bytes / 3
    assert not in_torch
    [on_two] = observe_on_ranks([os.path.dirname(packed)], 2).values()
    torch.testing.assert_close(scores(on_two), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("family", "options"),
    [("llama 3", KINDS["dora"]), ("phi3", KINDS["rank 5, all linear"]), ("qwen3-next", KINDS["dora"])],
)
def test_an_adapter_of_the_original_fits(family, options, tmp_path):
    (original, path), prompt = converted(llama_cpp_source(), tmp_path, family), random_ids(20)
    options = options | {"target_modules": ["in_proj_qkvz", "out_proj"]} if family == "qwen3-next" else options
    engine, adapter = Engine.of(path, lora_slots=1, **EXACT), save_adapter(original, tmp_path / "adapter", **options)
    tokens = engine.generate(prompt, 6, adapter=engine.store(adapter)).tokens
    assert tokens == peft_tokens(original, adapter, prompt, 6) != engine.generate(prompt, 6).tokens


def test_the_layers_of_a_draft_head_are_left_out(tmp_path):
    metadata = LLAMA_METADATA | {"llama.block_count": 2, "llama.nextn_predict_layers": 1}
    tensors = llama_tensors() | {"blk.1.nextn.eh_proj.weight": (np.zeros((2, 66), np.uint8), "IQ2_XXS")}
    assert len(Engine.of(write_gguf(tmp_path / "m.gguf", metadata, tensors)).generate([1], 2).tokens) == 2


def test_experts_and_their_gates_in_different_types_are_refused(tmp_path):
    tensors = llama_tensors() | {
        f"blk.0.ffn_{name}_exps.weight": (np.zeros((2, 32, size_bytes), np.uint8), kind)
        for name, size_bytes, kind in (("gate", 18, "Q4_0"), ("up", 34, "Q8_0"))
    }
    metadata = LLAMA_METADATA | {"llama.expert_count": 2, "llama.expert_used_count": 1}
    with pytest.raises(StartupError, match="is in Q8_0 and its gates are in Q4_0"):
        Engine.of(write_gguf(tmp_path / "m.gguf", metadata, tensors))


@pytest.mark.parametrize(
    ("tensors", "settings", "cause"),
    [
        ({"output.weight": (np.zeros((2, 66), np.uint8), "IQ2_XXS")}, {}, "output.weight of m.gguf is in IQ2_XXS"),
        ({"v.blk.0.attn_q.weight": np.ones(8, np.float32)}, {}, "v.blk.0.attn_q.weight of m.gguf has no place"),
        ({"blk.0.attn_q_norm.weight": np.ones(8, np.float32)}, {}, "no place for 1 tensors.*q_norm"),
        ({"output_norm.weight": (np.zeros(34, np.uint8), "Q8_0")}, {}, "is quantised, and only matrices may be"),
        ({"blk.0.attn_q.weight": np.ones((7, 32), np.float32)}, {}, "layer 0 of m.gguf does not fit its metadata"),
        ({"blk.0.ffn_up.weight": np.ones((7, 32), np.float32)}, {}, r"up_proj.weight has shape \[7, 32\]"),
        ({"output.weight": (np.zeros((32, 34), np.uint8), "Q8_0")}, {"quantize": "int8"}, "needs floats"),
        ({"blk.0.post_attention_norm.weight": np.ones(32, np.float32)}, {}, "two tensors that would both be"),
        ({}, {"model_impl": "transformers"}, "cannot read GGUF files"),
    ],
)
def test_what_cannot_be_loaded_is_refused_by_name(tensors, settings, cause, tmp_path):
    with pytest.raises(StartupError, match=cause):
        Engine.of(write_gguf(tmp_path / "m.gguf", LLAMA_METADATA, llama_tensors() | tensors), **settings)

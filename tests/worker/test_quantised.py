"""Quantised checkpoints, packed by their own libraries, against `transformers` on the weights that they stand for."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from compressed_tensors import transform
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Quantize

from octavo.protocol.errors import StartupError
from octavo.worker.kernels.cpu.library import runnable_builds
from octavo.worker.loader.checkpoint import RandomWeights
from octavo.worker.loader.layouts import Layout
from octavo.worker.loader.loader import Loader
from octavo.worker.loader.sharding import Shard
from octavo.worker.quantization.formats import read_quantization_config
from octavo.worker.startup.model_config import read_model_config
from support.compressed import save_both, save_compressed
from support.engine import Engine
from support.models import make_model, random_ids, reference_logprobs
from support.observing import observe, observe_on_ranks
from support.parity import assert_matches_reference, assert_observed_as_in_reference
from support.quantised import PACKED, SIZES, linears, packed_tensors, save_packed, save_pair

GROUPED = {"strategy": "group", "group_size": 32}
COMPRESSED = {
    "w4a16": ("pack-quantized", {"num_bits": 4, **GROUPED}),
    "w4a16 with zero points": ("pack-quantized", {"num_bits": 4, "symmetric": False, **GROUPED}),
    "w8a16 by channel": ("pack-quantized", {"num_bits": 8, "strategy": "channel"}),
    "int8": ("int-quantized", {"num_bits": 8, "strategy": "channel"}),
    "fp8 by tensor": ("float-quantized", {"type": "float", "strategy": "tensor"}),
    "fp8 by channel": ("float-quantized", {"type": "float", "strategy": "channel"}),
    "fp8 by short blocks": ("float-quantized", {"type": "float", "strategy": "block", "block_structure": [64, 64]}),
}
LAYOUTS = [*PACKED, *COMPRESSED, "block fp8", "w4a16 experts", "w4a16 t5", "block fp8 MLA"]


def save_block_fp8(folder):
    config, model = transformers.FineGrainedFP8Config(weight_block_size=(16, 32)), make_model(**SIZES)
    weights = {f"{name}.weight": one.weight.data for name, one in linears(model).items()}
    tensors = Fp8Quantize(SimpleNamespace(quantization_config=config)).convert(weights)
    quantised, floats = save_pair(folder, model, tensors, config.to_dict())
    unpacking = transformers.FineGrainedFP8Config(weight_block_size=(16, 32), dequantize=True)
    restored = transformers.AutoModelForCausalLM.from_pretrained(
        quantised, quantization_config=unpacking, dtype="float32"
    )
    model.load_state_dict(restored.state_dict())
    model.save_pretrained(floats)
    return quantised, floats


def save_sparse_mla_in_block_fp8(folder):
    """As DeepSeek publishes it: `kv_a_proj_with_mqa` ends in a short block, and `weights_proj` stays in floats."""
    model, tensors, restored = make_model("deepseek_v32"), {}, {}
    model.save_pretrained(folder)
    for name, weight in load_file(Path(folder, "model.safetensors")).items():
        if name.endswith(("proj.weight", "mqa.weight", "wk.weight", "wq_b.weight")) and "weights_proj" not in name:
            scales = (
                torch.rand(-(-len(weight) // 16), weight.shape[1] // 32, generator=torch.manual_seed(0)) / 99 + 0.003
            )
            factors = scales.repeat_interleave(16, dim=0)[: len(weight)].repeat_interleave(32, dim=1)
            tensors |= {name: (weight / factors).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
            restored[name] = tensors[name].float() * factors
    return save_both(folder, model, tensors, restored, {"quant_method": "fp8", "weight_block_size": [16, 32]})


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    def folder():
        return tmp_path_factory.mktemp("quantised")

    made = {layout: save_packed(folder(), layout) for layout in PACKED}
    made |= {name: save_compressed(folder(), make_model("qwen2", **SIZES), *how) for name, how in COMPRESSED.items()}
    made["w4a16 experts"] = save_compressed(
        folder(), make_model("qwen3_moe", moe_intermediate_size=64, head_dim=16), *COMPRESSED["w4a16"]
    )
    made["w4a16 t5"] = save_compressed(folder(), make_model("t5", d_model=64, d_ff=96), *COMPRESSED["w4a16"])
    return made | {"block fp8": save_block_fp8(folder()), "block fp8 MLA": save_sparse_mla_in_block_fp8(folder())}


@pytest.fixture(scope="module")
def on_two_ranks(pairs):
    return observe_on_ranks([quantised for quantised, _ in pairs.values()], 2)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.slow
def test_logits_and_beams_match(layout, ranks, pairs, on_two_ranks, caplog):
    quantised, floats = pairs[layout]
    observed = on_two_ranks[quantised] if ranks == 2 else observe(Engine.of(quantised, step_tokens=24, max_length=128))
    assert_observed_as_in_reference(observed, floats)
    assert "no place" not in caplog.text


@pytest.mark.parametrize("layout", ["awq", "gptq8-act-order", "w4a16 experts"])
def test_by_default_inputs_are_rounded_and_the_scores_stay_close(layout, pairs):
    (quantised, floats), prompt = pairs[layout], random_ids(60)
    scores = Engine.of(quantised, dtype="auto").generate(prompt, 1, score_prompt=True).prompt_scores
    errors = (torch.tensor(scores) - reference_logprobs(str(floats), prompt)[range(59), prompt[1:]]).abs()
    assert errors.median() < 0.06
    assert errors.median() > 0.001 or runnable_builds() == ["portable"]


def changed(folder, target, tensors=None, **config):
    copy = shutil.copytree(folder, target / "copy")
    stored = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(
        json.dumps(stored | {"quantization_config": stored["quantization_config"] | config})
    )
    merged = load_file(Path(folder, "model.safetensors")) | (tensors or {})
    save_file({name: one for name, one in merged.items() if one is not None}, copy / "model.safetensors")
    return copy


def test_awqs_scales_on_an_ungated_activation_divide_it(tmp_path):
    """AutoAWQ multiplies the next layer's columns by them, whether or not it goes on to quantise that layer."""
    model, name, scales = make_model("starcoder2"), "model.layers.1.mlp", torch.linspace(0.3, 3, 112)
    down = model.get_submodule(f"{name}.c_proj").weight.data
    tensors = {f"{name}.act.scales": scales, f"{name}.c_proj.weight": down * scales}
    quantised, floats = save_pair(tmp_path, model, tensors, PACKED["awq"] | {"zero_point": False})
    assert_matches_reference(Engine.of(quantised), floats)


@pytest.mark.parametrize("location", ["weight_input", "input"])
def test_a_rotation_is_served_only_if_it_is_fused_into_the_weights(location, tmp_path):
    places = [transform.TransformArgs(targets="re:.*down_proj", location=location)]
    scheme = transform.TransformScheme(type="hadamard", apply=places, head_dim=16)
    transform.apply_transform_config(
        model := make_model(), config := transform.TransformConfig(config_groups={"R": scheme})
    )
    stored = {"quant_method": "compressed-tensors", "format": "int-quantized", "config_groups": {}}
    quantised, floats = save_pair(tmp_path, model, {}, stored | {"transform_config": config.model_dump(mode="json")})
    if location == "input":
        with pytest.raises(StartupError, match="transform_config that is not fused"):
            Engine.of(quantised)
    else:
        assert_matches_reference(Engine.of(quantised), floats)


def test_gptqs_second_version_stores_its_zero_points_as_they_are(pairs, tmp_path):
    """GPTQModel converts between the two by adding this to each word."""
    zeros = {name: one + 0x11111111 for name, one in packed_tensors("gptq4").items() if name.endswith("qzeros")}
    copy = changed(pairs["gptq4"][0], tmp_path, zeros, checkpoint_format="gptq_v2")
    assert_matches_reference(Engine.of(copy), pairs["gptq4"][1])


@pytest.mark.parametrize(
    ("part", "tensor", "cause"),
    [
        ("scales", None, "no tensor .*up_proj.scales"),
        ("qweight", torch.zeros(9, 160, dtype=torch.int32), r"up_proj.qweight has shape \[9, 160\]"),
        ("g_idx", torch.full((96,), 3, dtype=torch.int32), "up_proj.g_idx names groups other than the layer's 3"),
        ("hadamard", torch.ones(96), "no place for 1 tensors .*up_proj.hadamard"),
        ("bias", torch.ones(160), "up_proj.bias is not zero"),
    ],
)
def test_a_missing_or_wrong_tensor_is_named(part, tensor, cause, pairs, tmp_path):
    with pytest.raises(StartupError, match=cause):
        Engine.of(changed(pairs["gptq4"][0], tmp_path, {f"model.layers.1.mlp.up_proj.{part}": tensor}))


@pytest.mark.parametrize(("config", "most_bytes_a_weight"), [(PACKED["awq"], 0.57), ({"quant_method": "fp8"}, 1.04)])
def test_weights_stay_packed(config, most_bytes_a_weight, tmp_path):
    model = make_model(hidden_size=384, intermediate_size=512, num_key_value_heads=6)
    model.config.save_pretrained(tmp_path)
    overrides = {"quantization_config": config | {"group_size": 128}}
    plain, packed = (Engine.of(tmp_path, random_weights=True, hf_overrides=one) for one in ({}, overrides))
    weights = sum(linear.weight.numel() for linear in linears(model).values())
    assert 0.5 <= (packed.weight_bytes - plain.weight_bytes) / weights + 4 <= most_bytes_a_weight
    assert len(packed.generate(random_ids(9), 3).tokens) == 3


def test_the_8b_shape_in_awq_allocates_under_six_and_a_half_gigabytes(monkeypatch):
    """Loaded as for a card, on the device that has shapes and no memory."""
    monkeypatch.setattr(RandomWeights, "view", lambda _, name, shape: torch.empty(shape, device="meta"))
    config = json.loads((Path(__file__).parents[2] / "benchmarks/shapes/llama-3.1-8b/config.json").read_text())
    quant_config = read_quantization_config({"quantization_config": PACKED["awq"] | {"group_size": 128}})
    source = RandomWeights(torch.device("cpu"), torch.bfloat16)
    read_model_config(config).load(
        loader := Loader(source, Shard(), Layout(torch.device("meta"), torch.bfloat16), quant_config)
    )
    assert loader.layout.placed_bytes == pytest.approx(5.76e9, abs=0.01e9)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (
            {"quant_method": "bitsandbytes", "load_in_4bit": True},
            "with bitsandbytes, which is not supported. These are: AWQ",
        ),
        ({"load_in_8bit": True}, "with bitsandbytes"),
        ({"quant_method": "awq", "bits": 4, "version": "gemv"}, "awq in the gemv layout"),
        ({"quant_method": "gptq", "bits": 4, "rotation": "hadamard"}, "hadamard rotation"),
        ({"quant_method": "gptq", "bits": 4, "adapter": {"name": "lora", "rank": 32}}, "gptq with an adapter"),
        ({"quant_method": "fp8", "weight_scale_semantics": "inverse"}, "inverse weight_scale_semantics"),
        ({"quant_method": "gptq", "bits": 3}, "3-bit gptq"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "gptq in the marlin layout"),
        ({"quant_method": "gptq", "bits": "four"}, "quantization_config: bits"),
        ({"quant_method": "compressed-tensors", "config_groups": {}, "format": "mxfp6-pack-quantized"}, "mxfp6"),
    ],
)
def test_another_layout_is_refused_by_name_before_the_weights_are_needed(config, cause, tmp_path):
    make_model().config.save_pretrained(tmp_path)
    with pytest.raises(StartupError, match=cause):
        Engine.of(tmp_path, hf_overrides={"quantization_config": config})

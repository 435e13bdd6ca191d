"""FP4, ModelOpt's exports and quantised experts, against `transformers` on the weights that they stand for."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from octavo.protocol.errors import StartupError
from octavo.worker.layers.gated_delta_net import GatedDeltaNet
from octavo.worker.loader.checkpoint import Checkpoint
from octavo.worker.loader.stored import StoredLinear
from octavo.worker.quantization.formats import format_of, read_quantization_config
from support.compressed import save_both, save_compressed
from support.engine import Engine
from support.hybrids import HYBRIDS
from support.modelopt_exports import EXPORTS, save_export
from support.models import make_model, random_ids
from support.observing import observe_on_ranks
from support.parity import assert_matches_reference, assert_observed_as_in_reference

MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
MICROSCALED = {"type": "float", "strategy": "group", "group_size": 32, "scale_dtype": torch.uint8}
COMPRESSED = {
    "nvfp4-pack-quantized": {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16},
    "mxfp4-pack-quantized": {"num_bits": 4, **MICROSCALED},
    "mxfp8-quantized": {"num_bits": 8, **MICROSCALED},
}
# Two ranks cut its experts in the middle of a group of 32.
QWEN = {"moe_intermediate_size": 96, "intermediate_size": 64, "head_dim": 16, "mlp_only_layers": [0], "num_experts": 4}
NEMOTRON = {"moe_intermediate_size": 48, "moe_shared_expert_intermediate_size": 32, "moe_latent_size": 32}
EXPERTS = "model.layers.3.mlp.experts"
STATIC = {"weight_block_size": None, "activation_scheme": "static"}
# A family, whether its experts are stacked, and its quantization_config.
FP8 = {
    "block fp8 as MiniMax M2 has it": ("minimax_m2", False, {"weight_block_size": [16, 32], "fmt": "float8_e4m3fn"}),
    "block fp8 with powers of two": ("qwen3_moe", False, {"weight_block_size": [32, 32], "scale_fmt": "ue8m0"}),
    "block fp8, stacked": ("qwen3_moe", True, {"weight_block_size": [32, 32]}),
    "block fp8 as DeepSeek V3 has it": ("deepseek_v3", False, {"weight_block_size": [8, 32]}),
    "block fp8 as Qwen3-Next has it": ("qwen3_next", False, {"weight_block_size": [16, 16]}),
    "static fp8 as Mistral has it": ("qwen3_moe", True, STATIC),
}
LAYOUTS = ["gpt-oss", "int4 as Kimi K2 has it", "nvfp4 in Nemotron", *EXPORTS, *COMPRESSED, *FP8]


def save_gpt_oss(folder):
    """Any bytes are valid blocks, so they are random, and `transformers` says which weights they stand for."""
    model, pick, tensors, restored = make_model("gpt_oss"), torch.Generator().manual_seed(0), {}, {}
    for name, weight in model.named_parameters():
        if name.endswith("_proj"):
            shape = (len(weight), weight.shape[2], weight.shape[1] // 32)
            blocks = torch.randint(256, (*shape, 16), generator=pick, dtype=torch.uint8)
            scales = torch.randint(121, 124, shape, generator=pick, dtype=torch.uint8)
            tensors |= {name: None, f"{name}_blocks": blocks, f"{name}_scales": scales}
            restored[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).detach()
    return save_both(folder, model, tensors, restored, MXFP4)


def save_fp8(folder, model_type, is_stacked, options):
    model = make_model(model_type, **(HYBRIDS | {"qwen3_moe": QWEN}).get(model_type, {}))
    model.save_pretrained(folder, save_original_format=not is_stacked)
    quantizer = SimpleNamespace(quantization_config=transformers.FineGrainedFP8Config(**options))
    tensors, restored = {}, {}
    for name, weight in load_file(Path(folder, "model.safetensors")).items():
        if ("_proj" in name or ".experts." in name) and "in_proj_ba" not in name:
            packed = Fp8Quantize(quantizer).convert({name: weight})
            (_, codes), (scale_name, scales) = packed.items()
            restored[name] = Fp8Dequantize(quantizer)._dequantize_one(codes, scales, torch.float32)
            if options == STATIC:
                packed[scale_name] = scales if scales.ndim == 3 else scales.reshape(())
                packed[name.removesuffix("weight") + "_" * (scales.ndim == 3) + "activation_scale"] = torch.ones(())
            tensors |= packed
    config = quantizer.quantization_config.to_dict() | options
    return save_both(folder, model, tensors, restored, config, save_original_format=not is_stacked)


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    def folder():
        return tmp_path_factory.mktemp("precision")

    made = {
        name: save_compressed(folder(), make_model("qwen3_moe", **QWEN), name, how) for name, how in COMPRESSED.items()
    }
    int4, nvfp4 = {"num_bits": 4, "strategy": "group", "group_size": 32}, "nvfp4-pack-quantized"
    made["int4 as Kimi K2 has it"] = save_compressed(folder(), make_model("deepseek_v3"), "pack-quantized", int4)
    nemotron = make_model("nemotron_h", **HYBRIDS["nemotron_h"] | NEMOTRON)
    made["nvfp4 in Nemotron"] = save_compressed(folder(), nemotron, nvfp4, COMPRESSED[nvfp4])
    made |= {name: save_fp8(folder(), *how) for name, how in FP8.items()}
    return made | {name: save_export(folder(), name) for name in EXPORTS} | {"gpt-oss": save_gpt_oss(folder())}


@pytest.fixture(scope="module")
def on_two_ranks(pairs):
    return observe_on_ranks([quantised for quantised, _ in pairs.values()], 2)


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_logits_and_beams_match_on_one_rank_and_on_two(layout, pairs, on_two_ranks, caplog):
    quantised, floats = pairs[layout]
    assert_observed_as_in_reference(on_two_ranks[quantised], floats)
    for kernels in ("torch", "auto"):
        assert_matches_reference(Engine.of(quantised, step_tokens=24, max_length=128, cpu_kernels=kernels), floats)
    assert "no place" not in caplog.text


@pytest.mark.parametrize("kernels", ["torch", "auto"])
@pytest.mark.parametrize(
    ("config", "bits"), [(MXFP4, 4.25), (NVFP4 | {"ignore": ["*.self_attn.*"]}, 4.5)], ids=["mxfp4", "nvfp4"]
)
def test_experts_stay_packed(config, bits, kernels, tmp_path):
    make_model("mixtral", hidden_size=768, intermediate_size=512).config.save_pretrained(tmp_path)
    plain, packed = (
        Engine.of(tmp_path, random_weights=True, cpu_kernels=kernels, hf_overrides={"quantization_config": one})
        for one in (None, config)
    )
    weights = 2 * 5 * 3 * 768 * 512
    assert 8 * (packed.weight_bytes - plain.weight_bytes) / weights + 32 == pytest.approx(bits, abs=0.09)
    assert len(packed.generate(random_ids(9), 3).tokens) == 3


def test_stacked_fp8_may_be_transposed_as_qwen3_vl_has_it(tmp_path):
    quantizer = SimpleNamespace(quantization_config=transformers.FineGrainedFP8Config(weight_block_size=(16, 16)))
    tensors = Fp8Quantize(quantizer).convert({"up": torch.randn(3, 32, 48, generator=torch.Generator().manual_seed(0))})
    save_file(tensors, path := tmp_path / "model.safetensors")
    config = read_quantization_config({"quantization_config": quantizer.quantization_config.to_dict()})
    stored = StoredLinear("up", 32, 48, transposed=True, stacked=(1, 3))
    codes = stored.read(Checkpoint("stacked", [path]), config, torch.device("cpu"), range(8, 40), range(8, 32))
    assert torch.equal(codes.weights(), Fp8Dequantize(quantizer)._dequantize_one(*tensors.values())[1].T[8:40, 8:])


def test_random_weights_take_each_layers_format_from_the_config(pairs):
    stored = json.loads(Path(pairs["modelopt-mixed"][0], "config.json").read_text())
    stored["quantization_config"]["ignore"] += ["mtp.layers.0*", "re:.*1.self_attn.v_proj"]
    layers = {"0.mlp.up_proj": "mxfp4", "1.mlp.experts.3.down_proj": "nvfp4", "1.self_attn.k_proj": "fp8"}
    layers |= {"0.self_attn.k_proj": None, "1.self_attn.v_proj": None, "10.mlp.up_proj": None}
    assert {name: format_of(f"model.layers.{name}", read_quantization_config(stored)) for name in layers} == layers


@pytest.mark.parametrize(
    ("layout", "name", "tensor", "cause"),
    [
        ("modelopt-mixed", "experts.1.up_proj.weight_scale_2", None, "no tensor .*up_proj.weight_scale_2"),
        ("modelopt-mixed", "experts.1.up_proj.weight_scale", torch.ones(48, 4), "float32, which no FP4 format has"),
        ("modelopt-mixed", "experts.1.up_proj.pre_quant_scale", torch.ones(64), "no place .*pre_quant_scale"),
        ("gpt-oss", "experts.down_proj_scales", torch.ones(6, 96, 5).byte(), r"_scales has shape \[6, 96, 5\]"),
        ("gpt-oss", "experts.down_proj_blocks", torch.ones(5, 96, 3, 16).byte(), r"_blocks has shape \[5, 96, 3, 16\]"),
    ],
    ids=range(5),
)
def test_a_missing_or_wrong_tensor_is_named(layout, name, tensor, cause, pairs, tmp_path):
    folder = shutil.copytree(pairs[layout][0], tmp_path / "copy")
    tensors = load_file(Path(pairs[layout][0], "model.safetensors")) | {f"model.layers.1.mlp.{name}": tensor}
    save_file({name: one for name, one in tensors.items() if one is not None}, folder / "model.safetensors")
    with pytest.raises(StartupError, match=cause):
        Engine.of(folder)


@pytest.mark.parametrize("rest", [[f"{EXPERTS}.1.up_proj"], [f"{EXPERTS}*"], ["re:model.layers.3.*"]], ids=str)
def test_all_of_a_layers_experts_may_be_left_unquantised(rest):
    given = NVFP4 | {"ignore": [f"{EXPERTS}.0.up_proj", *rest]}
    config = read_quantization_config({"num_experts": 2, "quantization_config": given})
    assert (format_of(f"{EXPERTS}.1.up_proj", config), format_of("model.layers.2.mlp", config)) == (None, "nvfp4")


def test_a_delta_nets_input_layer_is_two_matrices_where_only_its_gates_are_floats(pairs):
    layers = Engine.of(pairs["block fp8 as Qwen3-Next has it"][0], max_length=128).runner.executor.model
    assert [len(layer.in_proj.matrix.parts) for layer in layers.find(GatedDeltaNet)] == [2, 2]


def mixed(*algorithms):
    layers = {
        f"model.layers.0.mlp.experts.{index}.up_proj": {"quant_algo": one} for index, one in enumerate(algorithms)
    }
    return NVFP4 | {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


def compressed(**weights):
    scheme = {"weights": COMPRESSED["nvfp4-pack-quantized"] | weights}
    return {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized", "config_groups": {"": scheme}}


@pytest.mark.parametrize(
    ("model_type", "config", "cause"),
    [
        ("llama", NVFP4 | {"quant_algo": "W4A8_AWQ"}, "ModelOpt's W4A8_AWQ, which is not supported"),
        ("llama", {"quant_algo": "NVFP4_SVD"}, "ModelOpt's NVFP4_SVD"),
        ("llama", NVFP4 | {"group_size": 64}, "NVFP4 in groups of 64"),
        ("llama", NVFP4 | {"quant_algo": "MIXED_PRECISION", "quantized_layers": [1]}, "quantized_layers"),
        ("qwen3_moe", mixed("FP8", "NVFP4_AWQ"), "ModelOpt's NVFP4_AWQ"),
        ("qwen3_moe", mixed("FP8", "NVFP4"), "several formats within layers.0.mlp.experts"),
        ("qwen3_moe", mixed("FP8", "FP8"), "modelopt in only some of layers.0.mlp.experts"),
        ("qwen3_moe", compressed() | {"ignore": [f"{EXPERTS}.7.down_proj"]}, f"only some of {EXPERTS}"),
        ("qwen3_moe", NVFP4 | {"exclude_modules": [f"{EXPERTS}.0"]}, f"only some of {EXPERTS}"),
        ("llama", compressed(symmetric=False), "float4 with zero points"),
        ("llama", compressed(group_size=64), "group size 64"),
        ("llama", {"quant_method": "fp8", "expert_dtype": "fp4"}, "fp8 with experts in fp4"),
    ],
)
def test_what_cannot_run_is_refused_by_name_before_the_weights_are_needed(model_type, config, cause, tmp_path):
    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    with pytest.raises(StartupError, match=cause):
        Engine.of(tmp_path, hf_overrides={"quantization_config": config})
    if "quant_algo" in config:
        (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": config}))
        with pytest.raises(StartupError, match=cause):
            Engine.of(tmp_path)

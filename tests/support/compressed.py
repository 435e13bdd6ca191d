"""Tiny checkpoints that compressed-tensors packs, each beside a float checkpoint of the weights that it stands for."""

from pathlib import Path

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from safetensors.torch import load_file, save_file

from support.quantised import save_pair


def weights_of(model, folder):
    """The weights as they are saved, which for experts is not as they are held in memory."""
    model.save_pretrained(folder)
    saved = load_file(Path(folder, "model.safetensors"))
    wanted = (
        name
        for name in saved
        if name.endswith(("proj.weight", ".q.weight", ".o.weight", ".wo.weight", "w1.weight", "w2.weight", "w3.weight"))
    )
    return {name.removesuffix(".weight"): saved[name].clone() for name in wanted if "0.self_attn.k_proj" not in name}


def save_both(folder, model, tensors, restored, config, **options):
    quantised, floats = save_pair(folder, model, tensors, config, **options)
    kept = {name: one.clone() for name, one in load_file(Path(floats, "model.safetensors")).items()}
    save_file(kept | restored, Path(floats, "model.safetensors"))
    return quantised, floats


def save_compressed(folder, model, format_name, arguments):
    """The library both packs the weights and says what they come back as. One layer is left out, as `ignore` does."""
    scheme, tensors, restored = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**arguments)), {}, {}
    compressor = BaseCompressor.get_value_from_registry(format_name)
    top, pick = (
        {"int": 2 ** (scheme.weights.num_bits - 1), "float": 448 if scheme.weights.num_bits == 8 else 6}[
            scheme.weights.type
        ],
        torch.Generator().manual_seed(0),
    )
    for name, weight in weights_of(model, folder).items():
        rows, columns = weight.shape
        shapes = {
            "tensor": (1,),
            "channel": (rows, 1),
            "group": (rows, columns // 32),
            "tensor_group": (rows, columns // 16),
            "block": (-(-rows // 64), -(-columns // 64)),
        }
        scale = (0.4 + torch.rand(shapes[scheme.weights.strategy], generator=pick) / 4) / top
        given = {"weight": weight, "weight_scale": scale}
        if scheme.weights.scale_dtype == torch.uint8:
            given["weight_scale"] = (scale.log2() + torch.rand(scale.shape, generator=pick)).floor().exp2()
        if scheme.weights.strategy == "tensor_group":  # a power of two, since the library unpacks to bfloat16
            second = 2.0 ** torch.randint(9, 12, (1,), generator=pick)
            given |= {"weight_scale": (scale * second).to(torch.float8_e4m3fn).float(), "weight_global_scale": second}
            given["input_global_scale"] = torch.ones(1)
        if not scheme.weights.symmetric:
            given["weight_zero_point"] = torch.randint(-3, 4, scale.shape, generator=pick, dtype=torch.int8)
        packed = compressor.compress(given, scheme)
        tensors |= {f"{name}.{part}": one for part, one in packed.items()}
        restored[f"{name}.weight"] = compressor.decompress(packed, scheme)["weight"].float().contiguous()
    config = QuantizationConfig(config_groups={"group_0": scheme}, format=format_name, quantization_status="compressed")
    return save_both(folder, model, tensors, restored, config.model_dump(mode="json"))

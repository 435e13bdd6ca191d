"""Tiny quantised checkpoints, each beside a float checkpoint of the weights that it stands for.

AutoAWQ and AutoGPTQ do not install beside today's `transformers`, so what they packed is kept in `packed/`. To make it
again, unzip the wheels of autoawq 0.2.7.post3 and auto-gptq 0.7.1 into FOLDER, and from `tests/` run
`python -m support.quantised FOLDER`.
"""

import importlib
import json
import sys
import types
import zlib
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from support.models import make_model, save_tokenizer

GROUP = 32
SIZES = {"intermediate_size": 160}
PACKED = {
    "awq": {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "GEMM", "zero_point": True},
    "gptq4": {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "desc_act": False, "sym": False},
    "gptq4-act-order": {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "desc_act": True, "sym": False},
    "gptq8-act-order": {"quant_method": "gptq", "bits": 8, "group_size": GROUP, "desc_act": True, "sym": False},
}


def linears(model):
    return {name: one for name, one in model.named_modules() if isinstance(one, torch.nn.Linear) and name != "lm_head"}


def _on_grid(layout):
    """A model whose weights are exactly (code - zero) * scale, with each layer's scales, zeros and groups."""
    model, config, grids = make_model(**SIZES), PACKED[layout], {}
    for name, linear in linears(model).items():
        pick, levels = np.random.RandomState(zlib.crc32(name.encode())), 1 << config["bits"]
        shape = (linear.out_features, linear.in_features // GROUP)
        # Few enough bits that every weight is exact in float16, which is what the libraries pack.
        scales = torch.tensor(pick.randint(2, 8, shape) / (8 * levels), dtype=torch.float32)
        zeros = torch.tensor(pick.randint(levels // 4, 3 * levels // 4, shape), dtype=torch.float32)
        groups = torch.arange(linear.in_features) // GROUP
        if config.get("desc_act"):  # one order for layers with the same input, as GPTQ finds, except in the last block
            groups = groups[(pick if ".1." in name else np.random.RandomState(0)).permutation(len(groups))]
        codes = torch.tensor(pick.randint(0, levels, linear.weight.shape))
        linear.weight.data = (codes - zeros[:, groups]) * scales[:, groups]
        grids[name] = scales, zeros, groups
    return model, grids


def save_pair(folder, model, tensors, config, **options):
    """`tensors` replace the weights of their layers, or remove them if None. Returns the two folders, floats last."""
    quantised, floats = Path(folder, "quantised"), Path(folder, "floats")
    for path in (quantised, floats):
        model.save_pretrained(path, **options)
        save_tokenizer(path)
    replaced = {f"{name.rpartition('.')[0]}.weight" for name in tensors}
    kept = {name: one.clone() for name, one in load_file(floats / "model.safetensors").items() if name not in replaced}
    save_file(
        {name: one.contiguous() for name, one in (kept | tensors).items() if one is not None},
        quantised / "model.safetensors",
    )
    stored = json.loads((floats / "config.json").read_text())
    (quantised / "config.json").write_text(json.dumps(stored | {"quantization_config": config}))
    return str(quantised), str(floats)


def packed_tensors(layout):
    return {
        name: one.clone()
        for name, one in load_file(Path(__file__).with_name("packed") / f"{layout}.safetensors").items()
    }


def save_packed(folder, layout):
    return save_pair(folder, _on_grid(layout)[0], packed_tensors(layout), PACKED[layout])


def _pack_with_the_libraries(unzipped):
    for package in ("awq", "awq.modules", "awq.modules.linear", "awq.utils", "auto_gptq", "auto_gptq.nn_modules"):
        sys.modules[package] = types.ModuleType(package)  # their own __init__ files import every model
        sys.modules[package].__path__ = [str(Path(unzipped, *package.split(".")))]
    awq = importlib.import_module("awq.modules.linear.gemm").WQLinear_GEMM
    gptq = importlib.import_module("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear
    for layout, config in PACKED.items():
        (model, grids), tensors = _on_grid(layout), {}
        for name, linear in linears(model.half()).items():
            scales, zeros, groups = grids[name]
            if layout == "awq":
                layer = awq.from_linear(linear, 4, GROUP, scales=scales.T, zeros=zeros.T)
            else:
                layer = gptq(config["bits"], GROUP, linear.in_features, linear.out_features, bias=True)
                layer.pack(linear, scales, zeros, groups.int())
            tensors |= {f"{name}.{part}": one.contiguous() for part, one in layer.state_dict().items()}
        save_file(tensors, Path(__file__).with_name("packed") / f"{layout}.safetensors")


if __name__ == "__main__":
    _pack_with_the_libraries(sys.argv[1])

"""Tiny checkpoints that ModelOpt exported, each beside a float checkpoint of the weights that it stands for.

ModelOpt is too heavy to install for tests, so its exports are kept in `packed/`. To make them again, install
nvidia-modelopt 0.49.0, and from `tests/` run `python -m support.modelopt_exports`.
"""

import json
import re
import shutil
import tempfile
import zlib
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from support.models import make_model, random_ids, save_tokenizer

_PACKED = Path(__file__).with_name("packed")
_SMALL = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "head_dim": 16}
_MODELS = {
    "modelopt-fp8": ("llama", _SMALL | {"num_hidden_layers": 1}),
    "modelopt-mixed": ("qwen3_moe", _SMALL | {"num_experts": 4, "moe_intermediate_size": 48, "mlp_only_layers": [0]}),
    "modelopt-stacked": (
        "gpt_oss",
        _SMALL | {"intermediate_size": 32, "num_local_experts": 4, "num_experts_per_tok": 2},
    ),
}
# By the end of a layer's name. The first that matches counts, and other layers stay floats.
_FORMATS = {
    "modelopt-stacked": {r"0\.mlp\.experts\.[\w.]+_proj": "nvfp4", r"1\.mlp\.experts\.[\w.]+_proj": "fp8"},
    "modelopt-fp8": {"_proj": "fp8"},
    "modelopt-mixed": {
        r"experts\.\d\.\w+|lm_head|0\.self_attn\.[qv]_proj": "nvfp4",
        r"0\.mlp\.(gate|up)_proj": "mxfp4",
        r"0\.mlp\.down_proj": "mxfp8",
        r"0\.self_attn\.o_proj": "fp8 by channel",
        r"1\.self_attn\.o_proj": "fp8 by block",
        r"1\.self_attn\.[qkv]_proj": "fp8",
    },
}
EXPORTS = list(_MODELS)
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
# The outputs and inputs that share a scale. 0 is all of them.
_BLOCKS = {"nvfp4": (1, 16), "mxfp4": (1, 32), "mxfp8": (1, 32), "fp8": (0, 0), "fp8 by channel": (1, 0)}
_BLOCKS |= {"fp8 by block": (32, 32)}


def _format_of(export, name):
    return next((kind for ending, kind in _FORMATS[export].items() if re.search(f"({ending})$", name)), None)


def _on_grid(name, kind, shape):
    """Weights that the format holds exactly. Each block has the largest code, from which ModelOpt finds its scale."""
    # ModelOpt gives one second scale to the layers that a server merges, so those must have the same range.
    pick, merged = np.random.RandomState(zlib.crc32(name.encode())), re.sub(r"([qkv]|gate|up)_proj", "", name)
    rows, columns = (block or size for block, size in zip(_BLOCKS[kind], shape, strict=True))
    signs, grid = torch.tensor(pick.choice([-1.0, 1.0], shape)).float(), (shape[0] // rows, shape[1] // columns)
    if "fp4" in kind:
        codes, top = _E2M1[pick.randint(8, size=shape)], 6
    else:
        codes, top = torch.tensor(pick.randint(200, size=shape)).float().to(torch.float8_e4m3fn).float(), 448
    codes[::rows, ::columns] = top
    if kind == "nvfp4":
        scales = torch.tensor(pick.choice([160.0, 208.0, 288.0, 352.0], grid)).float()
        scales[0, 0] = 448
        scales *= 2.0 ** -(12 + zlib.crc32(merged.encode()) % 2)
    else:
        scales = torch.tensor(2.0 ** -pick.randint(2, size=grid)).float() / (16 if "fp4" in kind else 512)
    return signs * codes * scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)


def _save_floats(folder, export):
    kind, sizes = _MODELS[export]
    make_model(kind, **sizes).save_pretrained(folder)
    save_tokenizer(folder)
    tensors = {name: one.clone() for name, one in load_file(folder / "model.safetensors").items()}
    for name, one in tensors.items():
        if kind := _format_of(export, layer := name.removesuffix(".weight")):
            rows = one.mT if one.ndim == 3 else one  # gpt-oss stacks its experts as [experts, inputs, outputs]
            rows.copy_(_on_grid(layer, kind, rows.flatten(0, -2).shape).view(rows.shape))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return tensors


def save_export(folder, export):
    """Returns the quantised folder and the float one. Some have only hf_quant_config.json, as old exports do."""
    quantised, floats = Path(folder, "quantised"), Path(folder, "floats")
    tensors = _save_floats(floats, export) | load_file(_PACKED / f"{export}.safetensors")
    shutil.copytree(floats, quantised)
    save_file(tensors, quantised / "model.safetensors")
    for name, content in json.loads((_PACKED / f"{export}.json").read_text()).items():
        path = quantised / name
        path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | content))
    return str(quantised), str(floats)


def _recipe(export, model):
    dynamic = {"type": "dynamic"}
    weights = {
        "nvfp4": {"num_bits": (2, 1), "block_sizes": {-1: 16, "scale_bits": (4, 3)} | dynamic},
        "mxfp4": {"num_bits": (2, 1), "block_sizes": {-1: 32, "scale_bits": (8, 0)} | dynamic},
        "mxfp8": {"num_bits": (4, 3), "block_sizes": {-1: 32, "scale_bits": (8, 0)} | dynamic},
        "fp8": {"num_bits": (4, 3), "axis": None},
        "fp8 by channel": {"num_bits": (4, 3), "axis": 0},
        "fp8 by block": {"num_bits": (4, 3), "block_sizes": {-1: 32, -2: 32}},
    }
    rules = [{"quantizer_name": "*", "enable": False}]
    for name, _ in model.named_modules():
        if kind := _format_of(export, f"{name}.0.up_proj" if name.endswith("experts") else name):
            rules.append({"quantizer_name": f"{name}.*weight_quantizer*", "cfg": weights[kind]})
            if kind in ("fp8", "fp8 by channel"):
                rules.append({"quantizer_name": f"{name}.input_quantizer", "cfg": weights["fp8"]})
    if export == "modelopt-fp8":
        rules.append({"quantizer_name": "*[kv]_bmm_quantizer", "cfg": weights["fp8"]})
    return {"quant_cfg": rules, "algorithm": "max"}


def _export_with_modelopt(export, folder):
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization import quantize

    floats = _save_floats(folder / "floats", export)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "floats")
    quantize(model, _recipe(export, model), lambda own: own(torch.tensor([random_ids(200)])))
    export_hf_checkpoint(model, export_dir=folder)
    saved = load_file(folder / "model.safetensors")
    assert floats.keys() <= saved.keys()
    changed = {name: one for name, one in saved.items() if name not in floats or one.dtype != torch.float32}
    save_file(changed, _PACKED / f"{export}.safetensors")
    files = {"hf_quant_config.json": json.loads((folder / "hf_quant_config.json").read_text())}
    if export == "modelopt-mixed":
        config = json.loads((folder / "config.json").read_text())
        files = {"config.json": {"quantization_config": config["quantization_config"]}}
    (_PACKED / f"{export}.json").write_text(json.dumps(files) + "\n")


if __name__ == "__main__":
    for one in EXPORTS:
        with tempfile.TemporaryDirectory() as temporary:
            _export_with_modelopt(one, Path(temporary))

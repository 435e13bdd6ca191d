"""What a benchmark can add to a model: random adapters, and a quantised layout for random weights."""

import random
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any

import numpy as np

from octavo import AsyncClient
from octavo.protocol.errors import OctavoError
from octavo.services.bench.workloads import Request
from octavo.services.serving.models import model_info

_GGML_TYPES = ("q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs")
_LAYOUTS = {
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 128},
    "gptq8": {"quant_method": "gptq", "bits": 8, "group_size": 128},
    "fp8": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "mxfp4": {"quant_method": "mxfp4"},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    **{name: {"quant_method": "gguf", "types": [name.upper()]} for name in _GGML_TYPES},
}
_MAX_SLOTS = 32


@dataclass(frozen=True)
class Variation:
    adapters: int = 0
    adapter_rank: int | None = None
    # The target modules, separated by commas. By default, every linear layer.
    adapter_layers: str | None = None
    random_layout: str | None = None

    @property
    def rank(self) -> int:
        return self.adapter_rank or 16

    def settings(self, given: dict[str, Any]) -> dict[str, Any]:
        if not self.adapters and (self.adapter_rank or self.adapter_layers):
            raise OctavoError("--adapter-rank and --adapter-layers need --adapters")
        if self.adapters:
            given = {"lora_slots": min(self.adapters, _MAX_SLOTS), "max_lora_rank": self.rank} | given
        if self.random_layout is None:
            return given
        if self.random_layout not in _LAYOUTS or not given.get("random_weights"):
            raise OctavoError(f"--random-layout is one of {', '.join(_LAYOUTS)}, and needs --random-weights")
        overrides = given.get("hf_overrides", {}) | {"quantization_config": _LAYOUTS[self.random_layout]}
        return given | {"hf_overrides": overrides}

    async def load_adapters(self, client: AsyncClient) -> list[str]:
        """Loads the random adapters, and returns the names of all adapters, including those of --lora."""
        shapes = (await model_info(client.name)).layer_shapes
        kinds = {name.rpartition(".")[2] for name in shapes}
        wanted = set(self.adapter_layers.split(",")) if self.adapter_layers else kinds
        if unknown := sorted(wanted - kinds):
            raise OctavoError(f"--adapter-layers: the model has no {unknown[0]!r}. It has: {', '.join(sorted(kinds))}")
        noise, tensors = np.random.default_rng(0), {}
        for name, (inputs, outputs) in shapes.items() if self.adapters else ():
            if name.rpartition(".")[2] in wanted:
                for part, shape in (("A", (self.rank, inputs)), ("B", (outputs, self.rank))):
                    tensors[f"{name}.lora_{part}.weight"] = (noise.standard_normal(shape) / 100).astype(np.float16)
        for number in range(self.adapters):  # each has its own scaling, and so its own weights on the device
            config = {"r": self.rank, "lora_alpha": self.rank * (1 + number / self.adapters)}
            await client.load_adapter(f"random-{number}", (config, tensors))
        return await client.adapters()


def with_adapters(requests: list[Request], names: list[str], seed: int) -> list[Request]:
    """Gives each request a random adapter, using as many different ones as possible."""
    drawn = random.Random(seed).sample(names, min(len(names), len(requests)))
    return [replace(request, adapter=name) for request, name in zip(requests, cycle(drawn))] if names else requests

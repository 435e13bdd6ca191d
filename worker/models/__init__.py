"""The model families. The class is chosen from config.json, never from a name or a path."""

from typing import Any

from octavo.protocol.errors import StartupError
from octavo.worker.models import gpt2, llama
from octavo.worker.models.family import Family

FAMILIES: dict[str, type[Family]] = {
    "gpt2": gpt2.Gpt2,
    "gpt_bigcode": gpt2.GptBigCode,
    "llama": llama.Llama,
    "qwen2": llama.Qwen2,
    "qwen3": llama.Qwen3,
}


def read_family(config: dict[str, Any]) -> Family:
    """Refuses what cannot run, before any weights are fetched."""
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise StartupError(f"model_type {model_type!r} is not supported. These are: {', '.join(FAMILIES)}")
    if quantization := config.get("quantization_config"):
        method = quantization.get("quant_method") if isinstance(quantization, dict) else quantization
        raise StartupError(f"the checkpoint is quantised ({method}), which is not supported")
    architectures = config.get("architectures")
    for architecture in map(str, architectures if isinstance(architectures, list) else [architectures]):
        if "For" in architecture and not architecture.endswith("ForCausalLM"):
            raise StartupError(f"the checkpoint is a {architecture}, which does not generate text")
    return FAMILIES[model_type].read(config)

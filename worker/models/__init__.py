"""The model families. The class is chosen from config.json, never from a name or a path."""

from typing import Any

from octavo.protocol.errors import StartupError
from octavo.worker.models import bart, gemma, gpt2, llama, moe, neox, phi3, qwen, starcoder2, t5
from octavo.worker.models.family import Family

FAMILIES: dict[str, type[Family]] = {
    "bart": bart.Bart,
    "gemma2": gemma.Gemma2,
    "gemma3": gemma.Gemma3WithVision,
    "gemma3_text": gemma.Gemma3,
    "gpt2": gpt2.Gpt2,
    "gpt_bigcode": gpt2.GptBigCode,
    "gpt_neox": neox.GptNeox,
    "llama": llama.Llama,
    "mistral": llama.Mistral,
    "mixtral": moe.Mixtral,
    "mt5": t5.Mt5,
    "phi3": phi3.Phi3,
    "qwen2": qwen.Qwen2,
    "qwen3": qwen.Qwen3,
    "qwen3_moe": moe.Qwen3Moe,
    "starcoder2": starcoder2.Starcoder2,
    "t5": t5.T5,
}


def read_family(config: dict[str, Any]) -> Family:
    """Refuses what cannot run, before any weights are fetched."""
    model_type = config.get("model_type")
    family = FAMILIES.get(str(model_type))
    generators = (family.generator,) if family else ("ForCausalLM", "ForConditionalGeneration")
    architectures = config.get("architectures")
    for architecture in map(str, architectures if isinstance(architectures, list) else [architectures]):
        if "For" in architecture and not architecture.endswith(generators):
            raise _refusal(model_type, f"the checkpoint is a {architecture}, which does not generate text")
    if family:
        return family.read(config)
    from octavo.worker.borrowed.family import Borrowed  # it imports `transformers`, which takes seconds
    from octavo.worker.borrowed.survey import UnfitError

    try:
        return Borrowed.read(config)
    except UnfitError as error:
        raise _refusal(model_type, str(error)) from None


def _refusal(model_type: object, cause: str) -> StartupError:
    return StartupError(
        f"this {model_type!r} model is not supported: {cause}. These are: {', '.join(FAMILIES)}; and other decoders "
        "whose `transformers` class mixes tokens only through its attention interface"
    )

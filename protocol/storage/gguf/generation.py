"""Writes the generation_config.json that a GGUF file's metadata amounts to."""

from typing import Any

from octavo.protocol.storage.gguf.model import GGUFModel

# A file keeps only one of a model's several stop tokens, so llama.cpp knows the others by their text.
END_TOKENS = frozenset(
    {
        *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"),
        *("<|return|>", "<|call|>", "<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"),
        "<\uff5cend\u2581of\u2581sentence\uff5c>",
    }
)
# By their names after `general.sampling.`.
_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def token_id(model: GGUFModel, role: str) -> int | None:
    """The id of the token in a role such as `bos`. A SentencePiece vocabulary need not name its usual three."""
    is_sentencepiece = model.get("tokenizer.ggml.model", str, None) == "llama"
    usual = {"unknown": 0, "bos": 1, "eos": 2}.get(role) if is_sentencepiece else None
    found: int | None = model.get(f"tokenizer.ggml.{role}_token_id", int, usual)
    return found


def generation_config(model: GGUFModel) -> dict[str, Any]:
    tokens = model.get("tokenizer.ggml.tokens", list[str], [])
    ends = {token: place for place, token in enumerate(tokens) if token in END_TOKENS}
    if "<|return|>" in ends:  # in gpt-oss, this one ends a message and the turn goes on
        ends.pop("<|end|>", None)
    named = (token_id(model, role) for role in ("eos", "eot", "eom"))
    end_ids = [one for one in dict.fromkeys([*named, *ends.values()]) if one in range(len(tokens))]
    config = {name: model.get(f"general.sampling.{key}", int | float, None) for key, name in _SAMPLING_KEYS.items()}
    config["top_k"] = config["top_k"] if (config["top_k"] or 0) > 0 else None
    config["suppress_tokens"] = model.get("tokenizer.ggml.suppress_tokens", list[int], None)
    return {"eos_token_id": end_ids} | {name: value for name, value in config.items() if value is not None}

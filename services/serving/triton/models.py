"""The models that clients call: their tensors, and what the metadata routes say of them."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from octavo.protocol import limits
from octavo.protocol.errors import UnknownModelError
from octavo.services.serving.json_encoding import Json
from octavo.services.serving.models import OCTAVO_VERSION, ModelRegistry, ServedModel, generates

VERSION = "1"


class TensorSpec(NamedTuple):
    """A declared tensor. `key` is its name across models, and in `Options`. `dims` leaves out the batch."""

    datatype: str
    key: str = ""
    dims: tuple[int, ...] = (1,)


@dataclass(frozen=True)
class TritonModel:
    name: str
    # The first input is the prompt.
    inputs: dict[str, TensorSpec]
    required: tuple[str, ...]
    outputs: dict[str, TensorSpec]
    # Inputs that upstream declares and Octavo does not serve, each with the value that makes it a no-op.
    unserved: dict[str, object]
    # What the request called it, if that names a base model too.
    alias: str = ""

    @property
    def public_name(self) -> str:
        return self.alias or self.name

    @property
    def takes_text(self) -> bool:
        return "text_input" in self.inputs

    @property
    def is_fastertransformer(self) -> bool:
        return self.name == "fastertransformer"


# EMPTY allows only an empty tensor. ANY allows any value, since it only tunes what another input would switch on.
EMPTY, ANY = object(), object()

_LIST, _WORDS = (-1,), (2, -1)
_EVERY_MODEL = {
    "temperature": TensorSpec("FP32", "temperature"),
    "repetition_penalty": TensorSpec("FP32", "repetition_penalty"),
    "random_seed": TensorSpec("UINT64", "seed"),
}
_WORD_LISTS = {
    "stop_words_list": TensorSpec("INT32", "stop_token_sequences", _WORDS),
    "bad_words_list": TensorSpec("INT32", "bad_words_ids", _WORDS),
}
_TENSORRT = _EVERY_MODEL | {
    "end_id": TensorSpec("INT32", "stop_token_ids"),
    "pad_id": TensorSpec("INT32", "pad_id"),
    "beam_width": TensorSpec("INT32", "num_beams"),
    "num_return_sequences": TensorSpec("INT32", "num_return_sequences"),
    "presence_penalty": TensorSpec("FP32", "presence_penalty"),
    "frequency_penalty": TensorSpec("FP32", "frequency_penalty"),
    "min_length": TensorSpec("INT32", "min_new_tokens"),
    # TensorRT-LLM 0.20's names for `min_length` and `random_seed`.
    "min_tokens": TensorSpec("INT32", "min_new_tokens"),
    "seed": TensorSpec("UINT64", "seed"),
    "return_log_probs": TensorSpec("BOOL", "logprobs"),
    "exclude_input_in_output": TensorSpec("BOOL", "exclude_input"),
    "lora_task_id": TensorSpec("UINT64", "adapter"),
    "lora_weights": TensorSpec("FP16", "weights", (-1, -1)),
    "lora_config": TensorSpec("INT32", "lora_config", (-1, 3)),
}
_ID_INPUTS = {
    "input_ids": TensorSpec("INT32", "prompt", _LIST),
    "input_lengths": TensorSpec("INT32", "prompt_tokens"),
    "request_output_len": TensorSpec("INT32", "max_new_tokens"),
    "runtime_top_k": TensorSpec("INT32", "top_k"),
    "runtime_top_p": TensorSpec("FP32", "top_p"),
    "len_penalty": TensorSpec("FP32", "length_penalty"),
    "early_stopping": TensorSpec("BOOL", "early_stopping"),
    "embedding_bias": TensorSpec("FP32", "logit_bias", _LIST),
    "decoder_input_ids": TensorSpec("INT32", "decoder_start_token_id", _LIST),
    "streaming": TensorSpec("BOOL", "stream"),
    "stop": TensorSpec("BOOL", "stop"),
}
_TEXT_INPUTS = {
    "text_input": TensorSpec("BYTES", "prompt"),
    "max_tokens": TensorSpec("INT32", "max_new_tokens"),
    "top_k": TensorSpec("INT32", "top_k"),
    "top_p": TensorSpec("FP32", "top_p"),
    "length_penalty": TensorSpec("FP32", "length_penalty"),
    "stop_words": TensorSpec("BYTES", "stop_token_sequences", _LIST),
    "bad_words": TensorSpec("BYTES", "bad_words_ids", _LIST),
    "embedding_bias_words": TensorSpec("BYTES", "logit_bias", _LIST),
    "embedding_bias_weights": TensorSpec("FP32", "bias_weights", _LIST),
    "stream": TensorSpec("BOOL", "stream"),
}
_FASTER_INPUTS = {
    "input_ids": TensorSpec("UINT32", "prompt", _LIST),
    "sequence_length": TensorSpec("UINT32", "prompt_tokens"),
    "max_output_len": TensorSpec("UINT32", "max_new_tokens"),
    "beam_width": TensorSpec("UINT32", "num_beams"),
    "runtime_top_k": TensorSpec("UINT32", "top_k"),
    "runtime_top_p": TensorSpec("FP32", "top_p"),
    "len_penalty": TensorSpec("FP32", "length_penalty"),
    "is_return_log_probs": TensorSpec("BOOL", "logprobs"),
    "start_id": TensorSpec("UINT32", "decoder_start_token_id"),
    "end_id": TensorSpec("UINT32", "stop_token_ids"),
}

_IDS = {"output_ids": TensorSpec("INT32", dims=(-1, -1)), "sequence_length": TensorSpec("INT32", dims=_LIST)}
SCORES = {"cum_log_probs": TensorSpec("FP32", dims=_LIST), "output_log_probs": TensorSpec("FP32", dims=(-1, -1))}
_PLACES = {"batch_index": TensorSpec("INT32"), "sequence_index": TensorSpec("INT32")}

_TENSORRT_UNSERVED: dict[str, object] = {
    **dict.fromkeys(("return_context_logits", "return_generation_logits", "return_perf_metrics"), False),
    **dict.fromkeys(("return_num_input_tokens", "return_num_output_tokens", "return_kv_cache_reuse_stats"), False),
    **dict.fromkeys(("beam_search_diversity_rate", "prompt_vocab_size", "num_draft_tokens", "use_draft_logits"), 0),
    **dict.fromkeys(("prompt_table_extra_id", "prompt_table_extra_ids", "skip_cross_attn_blocks"), 0),
    **dict.fromkeys(("guided_decoding_guide", "guided_decoding_guide_type", "decoder_text_input"), ""),
    **dict.fromkeys(("runtime_top_p_min", "runtime_top_p_reset_ids", "draft_acceptance_threshold"), ANY),
    **dict.fromkeys(("draft_input_ids", "draft_logits", "prompt_embedding_table", "context_phase_params"), EMPTY),
    **dict.fromkeys(("encoder_input_features", "encoder_output_lengths", "cross_attention_mask"), EMPTY),
    **dict.fromkeys(("mrope_rotary_cos_sin", "mrope_position_deltas", "video_bytes_input"), EMPTY),
    **{f"image_{form}input": EMPTY for form in ("", "bytes_", "url_")},
    **{f"lookahead_{part}_size": EMPTY for part in ("window", "ngram", "verification_set")},
    **{f"retention_token_range_{part}": EMPTY for part in ("starts", "ends", "priorities", "durations_ms")},
    **{f"retention_decode_{part}": EMPTY for part in ("priority", "duration_ms")},
    "runtime_top_p_decay": 1,
    "decoder_input_lengths": 1,
}
_FASTER_UNSERVED: dict[str, object] = {
    "beam_search_diversity_rate": 0,
    "request_prompt_lengths": 0,
    "top_p_decay": 1,
    "top_p_min": ANY,
    "top_p_reset_ids": ANY,
    **dict.fromkeys(("ia3_tasks", "prompt_learning_task_name_ids", "request_prompt_embedding"), EMPTY),
}


def _text_model(name: str) -> TritonModel:
    outputs = {"text_output": TensorSpec("BYTES", dims=_LIST)} | SCORES | _PLACES
    return TritonModel(name, _TEXT_INPUTS | _TENSORRT, ("text_input", "max_tokens"), outputs, _TENSORRT_UNSERVED)


_MODELS = [
    TritonModel(
        "tensorrt_llm",
        _ID_INPUTS | _TENSORRT | _WORD_LISTS,
        ("input_ids", "input_lengths", "request_output_len"),
        _IDS | SCORES | _PLACES,
        _TENSORRT_UNSERVED,
    ),
    _text_model("ensemble"),
    _text_model("tensorrt_llm_bls"),
    TritonModel(
        "fastertransformer",
        _FASTER_INPUTS | _EVERY_MODEL | _WORD_LISTS,
        ("input_ids", "sequence_length", "max_output_len"),
        _IDS | SCORES,
        _FASTER_UNSERVED,
    ),
]
_NAMES = {model.name for model in _MODELS}


def _available(served: ServedModel) -> list[TritonModel]:
    has_encoder = (info := served.last_info) and info.has_encoder
    return [model for model in _MODELS if has_encoder or not model.is_fastertransformer]


def _split(registry: ModelRegistry, name: str) -> tuple[ServedModel | None, str]:
    """The base model that a name gives, and Triton's model. `BASE:tensorrt_llm` gives both, and `BASE` its ensemble."""
    if name in _NAMES:
        return None, name
    if served := registry.get(name):
        return served, "ensemble"
    return registry.split(name) or (None, name)


def _names(registry: ModelRegistry, served: ServedModel) -> list[str]:
    """All the names by which clients can call a base model."""
    kinds = [model.name for model in _available(served)]
    plain = kinds if served is registry.first_with() else []
    if registry.is_single:
        return plain
    if not served.may(generates):
        return []
    return [*plain, served.name, *(f"{served.name}:{kind}" for kind in kinds)]


@contextlib.asynccontextmanager
async def use_model(registry: ModelRegistry, name: str, version: str) -> AsyncIterator[tuple[ServedModel, TritonModel]]:
    """Finds what a request names, and keeps the base model loaded during the block."""

    def refusal(why: str = "") -> UnknownModelError:
        names = ", ".join(name for served in registry.models for name in _names(registry, served))
        return UnknownModelError(f"{unknown} is not found. {why}The models are {names}")

    (named, kind), unknown = _split(registry, name), f"Request for unknown model: '{name[:200]}'"
    if kind not in _NAMES:
        raise refusal()
    if version not in ("", VERSION):
        raise UnknownModelError(f"{unknown} version {version[:20]} is not found")
    async with registry.use(named.name if named else None) as (served, _):
        served.connection.require_serving()
        if (model := next((one for one in _available(served) if one.name == kind), None)) is None:
            raise refusal("It needs an encoder-decoder such as T5, and this checkpoint is a decoder. ")
        yield served, replace(model, alias=name) if named else model


async def is_model_ready(registry: ModelRegistry, name: str, version: str) -> bool:
    named, kind = _split(registry, name)
    if version not in ("", VERSION) or not registry.models:
        return False
    served = named or registry.first_with()
    return any(model.name == kind for model in _available(served)) and await served.is_healthy()


async def repository_index(registry: ModelRegistry, only_ready: bool) -> list[Json]:
    models = registry.models
    return [
        {"name": name, "version": VERSION, "state": "READY" if ready else "UNAVAILABLE"}
        for served, ready in zip(models, await asyncio.gather(*(one.is_healthy() for one in models)), strict=True)
        if ready or not only_ready
        for name in _names(registry, served)
    ]


def server_metadata() -> Json:
    extensions = ["binary_tensor_data", "model_configuration", "parameters", "schedule_policy"]
    return {"name": "octavo", "version": OCTAVO_VERSION, "extensions": extensions}


def model_metadata(model: TritonModel) -> Json:
    def describe(tensors: dict[str, TensorSpec]) -> list[Json]:
        return [{"name": name, "datatype": one.datatype, "shape": [-1, *one.dims]} for name, one in tensors.items()]

    tensors = {"inputs": describe(model.inputs), "outputs": describe(model.outputs)}
    return {"name": model.public_name, "versions": [VERSION], "platform": "octavo", **tensors}


def model_config(model: TritonModel) -> Json:
    def describe(name: str, one: TensorSpec) -> Json:
        return {"name": name, "data_type": f"TYPE_{one.datatype.replace('BYTES', 'STRING')}", "dims": list(one.dims)}

    return {
        "name": model.public_name,
        "platform": "octavo",
        "backend": "octavo",
        "max_batch_size": limits.TRITON_BATCH,
        "input": [describe(name, one) | {"optional": name not in model.required} for name, one in model.inputs.items()],
        "output": [describe(name, one) for name, one in model.outputs.items()],
        "model_transaction_policy": {"decoupled": not model.is_fastertransformer},
    }

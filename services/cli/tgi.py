"""`octavo tgi`: from the flags and variables of `text-generation-launcher` to Octavo's settings."""

import argparse
import json
import os
import re
import subprocess
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from octavo.protocol import limits
from octavo.protocol.config.nested import with_text_defaults
from octavo.protocol.config.settings import TgiSettings
from octavo.protocol.errors import StartupError
from octavo.protocol.storage.model_files import ModelFiles


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0"):
        raise ValueError(text)
    return text.lower() in ("true", "1")


# Each flag's type, its default, and the setting that takes its value unchanged, if there is one.
_FLAGS: dict[str, tuple[Callable[[str], Any], Any, str | None]] = {
    "model-id": (str, None, "model"),
    "revision": (str, None, "revision"),
    "dtype": (str, None, "dtype"),
    "num-shard": (int, None, "tensor_parallel"),
    "sharded": (_boolean, None, None),
    "cuda-memory-fraction": (float, None, "memory_fraction"),
    "hostname": (str, "0.0.0.0", "host"),
    "port": (int, 3000, "port"),
    "api-key": (str, None, "api_key"),
    "max-total-tokens": (int, None, "max_length"),
    "max-input-length": (int, None, "max_prompt_tokens"),
    "max-input-tokens": (int, None, "max_prompt_tokens"),
    "max-batch-prefill-tokens": (int, None, "step_tokens"),
    "max-batch-total-tokens": (int, None, "kv_cache_tokens"),
    "max-batch-size": (int, None, "max_sequences"),
    "validation-workers": (int, None, "tokenizers"),
    "graceful-termination-timeout": (float, 90, "drain_timeout_s"),
    "max-concurrent-requests": (int, 128, None),
    "max-best-of": (int, 2, None),
    "max-stop-sequences": (int, 4, None),
    "max-top-n-tokens": (int, 5, None),
    "payload-limit": (int, 2_000_000, None),
    **dict.fromkeys(("quantize", "kv-cache-dtype", "rope-scaling", "lora-adapters"), (str, None, None)),
    **dict.fromkeys(("tokenizer-config-path", "huggingface-hub-cache", "weights-cache-override"), (str, None, None)),
    "otlp-endpoint": (str, None, "otlp_traces_endpoint"),
    "otlp-service-name": (str, None, None),
    "speculate": (int, None, None),
    "rope-factor": (float, None, None),
}
# These are accepted with a note that gives the reason.
_IGNORED = {
    "waiting-served-ratio": "requests join the batch at every step",
    "max-waiting-tokens": "requests join the batch at every step",
    "max-client-batch-size": f"a request may hold {limits.PROMPTS_PER_REQUEST} prompts",
    "cuda-graphs": "graphs are captured for every batch size",
    "prometheus-port": "/metrics is on the main port",
    **dict.fromkeys(("shard-uds-path", "master-addr", "master-port"), "ranks meet through a private folder"),
    **dict.fromkeys(("watermark-gamma", "watermark-delta"), "watermarks are refused"),
    **dict.fromkeys(("ngrok-authtoken", "ngrok-edge"), "no tunnel is opened"),
    "usage-stats": "no statistics are sent",
    "prefix-caching": "prefixes are always cached",
    "attention": "the kernels are chosen for the card",
}
_IGNORED_SWITCHES = {
    "trust-remote-code": "a repository's code is never run",
    "disable-custom-kernels": "the kernels are chosen for the card",
    "disable-grammar-support": "grammars are always served, and cost nothing until one is sent",
    "enable-prefill-logprobs": "decoder_input_details always works",
    "ngrok": "no tunnel is opened",
    "env": "the log describes the device",
}
_SHORT = {"port": ["-p"], "env": ["-e"], "graceful-termination-timeout": ["-g"]}
_ROUNDED_AS_LOADED = {
    **dict.fromkeys(("eetq", "bitsandbytes", "int8"), "int8"),
    **dict.fromkeys(("bitsandbytes-nf4", "bitsandbytes-fp4", "int4"), "int4"),
}
# What TGI's documentation, and `huggingface_hub.InferenceClient` given a URL, send as the model's name.
_MODEL_ALIASES = ("tgi", "dummy")
_READ_FROM_CHECKPOINT = ("awq", "gptq", "marlin", "compressed-tensors", "fp8")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartupError(message)


def _variable(flag: str) -> str | None:
    return os.environ.get(flag.upper().replace("-", "_")) or None


def _parse(arguments: list[str]) -> tuple[argparse.Namespace, list[str]]:
    about = "Serves with text-generation-launcher's flags, each also a variable. Those of `octavo serve` may follow."
    parser = _Parser("octavo tgi", description=about, allow_abbrev=False)
    for flag, (kind, default, _) in _FLAGS.items():
        parser.add_argument(f"--{flag}", *_SHORT.get(flag, []), type=kind, default=_variable(flag) or default)
    for flag, why in _IGNORED.items():
        parser.add_argument(f"--{flag}", default=_variable(flag), help=f"No meaning here: {why}.")
    for flag in ("json-output", *_IGNORED_SWITCHES):
        on = flag != "env" and (_variable(flag) or "").lower() in ("true", "1")
        meaning = f"No meaning here: {why}." if (why := _IGNORED_SWITCHES.get(flag, "")) else None
        parser.add_argument(f"--{flag}", *_SHORT.get(flag, []), action="store_true", default=on, help=meaning)
    parser.add_argument("--cors-allow-origin", action="append")
    return parser.parse_known_args(arguments)


def translate(arguments: list[str]) -> tuple[dict[str, Any], list[str]]:
    """Returns the settings, and the arguments that are not the launcher's. It also sets the hub's variables."""
    given, others = _parse(arguments)
    values = {name.replace("_", "-"): value for name, value in vars(given).items()}
    for flag, why in (_IGNORED | _IGNORED_SWITCHES).items():
        if values[flag]:
            print(f"note: --{flag} has no meaning here: {why}", file=sys.stderr)
    if os.environ.get("OCTAVO_CONFIG") or any(word.partition("=")[0] == "--config" for word in others):
        raise StartupError("--config goes with `octavo serve`, since the launcher's defaults would contradict the file")
    if not given.model_id:
        raise StartupError("--model-id, or MODEL_ID, is required")
    if given.max_input_length and given.max_input_tokens not in (None, given.max_input_length):
        raise StartupError("--max-input-length is the old name of --max-input-tokens, so give only one")
    if cache := given.weights_cache_override or given.huggingface_hub_cache:
        os.environ["HF_HUB_CACHE"] = cache
    if token := os.environ.get("HF_TOKEN") or os.environ.get("HUGGING_FACE_HUB_TOKEN"):
        os.environ["HF_TOKEN"] = token
    settings = {name: values[flag] for flag, (_, _, name) in _FLAGS.items() if name and values[flag] is not None}
    settings["tgi"] = {name: getattr(given, name) for name in TgiSettings.__struct_fields__}
    settings["tgi"]["payload_limit"] = min(given.payload_limit, limits.BODY_BYTES)
    settings["cors_origin"] = given.cors_allow_origin or [*filter(None, [_variable("cors-allow-origin")])]
    settings["log_format"] = "json" if given.json_output else "text"
    if given.otlp_endpoint:
        named = given.otlp_service_name or os.environ.get("OTEL_SERVICE_NAME")
        settings["otlp_service_name"] = named or "text-generation-inference.router"
    elif given.otlp_service_name:
        print("note: --otlp-service-name has no meaning without --otlp-endpoint", file=sys.stderr)
    if given.hostname == _variable("hostname") and not re.fullmatch(r"localhost|[\d.]+|.*:.*", given.hostname):
        settings["host"] = "0.0.0.0"  # shells and containers set HOSTNAME to a name, which TGI ignores too
    settings |= {"tensor_parallel": _ranks(given)} | _model_settings(given)
    return settings | {"model_alias": [name for name in _MODEL_ALIASES if name not in settings.get("lora", ())]}, others


def _ranks(given: argparse.Namespace) -> int:
    """The tensor-parallel size. Without --num-shard, TGI takes every GPU that CUDA_VISIBLE_DEVICES lists."""
    if given.sharded is False and (given.num_shard or 1) > 1:
        raise StartupError(f"--sharded is false, but --num-shard is {given.num_shard}")
    listed = os.environ.get("CUDA_VISIBLE_DEVICES") or os.environ.get("NVIDIA_VISIBLE_DEVICES") or ""
    ranks = given.num_shard or (1 if given.sharded is False else listed.count(",") + 1)
    if given.sharded and ranks == 1 and not (given.num_shard or os.environ.get("CUDA_VISIBLE_DEVICES")):
        ranks = _count_gpus()  # NVIDIA_VISIBLE_DEVICES is "all" under `docker run --gpus all`
    if given.sharded and ranks < 2:
        cause = "--num-shard is 1" if given.num_shard else f"this process can see {ranks} of them"
        raise StartupError(f"--sharded is true, which needs two GPUs or more, and {cause}")
    return ranks


def _count_gpus() -> int:
    try:
        query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        return len(subprocess.run(query, capture_output=True, check=True, timeout=60).stdout.split())
    except (OSError, subprocess.SubprocessError) as error:
        raise StartupError(f"--sharded is true, and the GPUs cannot be counted: {error}. Give --num-shard") from None


def _model_settings(given: argparse.Namespace) -> dict[str, Any]:
    if given.kv_cache_dtype not in (None, "fp8_e4m3fn", "fp8"):
        raise StartupError(f"--kv-cache-dtype {given.kv_cache_dtype} is not supported. Use fp8_e4m3fn")
    settings: dict[str, Any] = {"kv_cache_dtype": "fp8"} if given.kv_cache_dtype else {}
    if given.speculate:
        print("note: --speculate turns on n-gram speculation, which sets its own draft length", file=sys.stderr)
        settings["speculate"] = "ngram"
    if given.quantize in _ROUNDED_AS_LOADED:
        settings["quantize"] = _ROUNDED_AS_LOADED[given.quantize]
    elif given.quantize:
        config = with_text_defaults(ModelFiles(given.model_id, given.revision).read_json("config.json"))
        stored = config.get("quantization_config")
        if given.quantize == "fp8" and not stored:
            settings["quantize"] = "fp8"
        elif given.quantize not in _READ_FROM_CHECKPOINT or not stored:
            advice = "Use int8 or fp8, or a checkpoint that is already in AWQ, GPTQ, compressed-tensors or FP8"
            raise StartupError(f"--quantize {given.quantize} is not supported for {given.model_id}. {advice}")
    if given.rope_scaling not in (None, "linear"):
        raise StartupError(f"--rope-scaling {given.rope_scaling} is not supported. Use linear, or --hf-overrides")
    if given.rope_scaling or given.rope_factor:
        settings["hf_overrides"] = {"rope_scaling": {"rope_type": "linear", "factor": given.rope_factor or 1.0}}
    if given.tokenizer_config_path:
        settings["chat_template"] = _chat_template(given.tokenizer_config_path)
    if given.lora_adapters:
        settings["lora"] = dict(map(_adapter, filter(None, map(str.strip, given.lora_adapters.split(",")))))
    return settings


def _chat_template(path: str) -> str:
    folder, name = os.path.split(os.path.abspath(path))
    config = ModelFiles(folder, anchor=name).read_json(name)
    if not isinstance(template := config.get("chat_template"), str):
        raise StartupError(f"--tokenizer-config-path: {path} has no chat_template")
    for key in ("bos_token", "eos_token"):  # TGI gives the template this file's, and not the model's
        token = config.get(key)
        if isinstance(text := token.get("content") if isinstance(token, dict) else token, str):
            template = f"{{% set {key} = {json.dumps(text, ensure_ascii=False)} %}}\n{template}"
    return template


def _adapter(entry: str) -> tuple[str, str]:
    """Parses `id[=path][@revision]` into a name and a path."""
    entry, _, revision = entry.partition("@")
    name, _, path = entry.partition("=")
    if revision and not path:
        files = ModelFiles(name, revision, anchor="adapter_config.json")
        files.fetch("adapter_model.safetensors") or files.fetch("adapter_model.bin")
        path = str(files.folder)
    return name, path or name

"""Rewrites vLLM's spelling of the flags of `serve` as Octavo's."""

import json
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from octavo.protocol.config.aliases import VLLM_ALIASES
from octavo.protocol.errors import StartupError
from octavo.services.tokenizer.tools.formats import REASONING_PARSERS, TOOL_CALL_PARSERS

_RENAMED = {flag: f"--{name.replace('_', '-')}" for flag, name in VLLM_ALIASES.items()} | {
    "-q": "--quantization",
    "-asc": "--api-server-count",
    **dict.fromkeys(("--disable-log-requests", "--disable-uvicorn-access-log"), "--no-log-requests"),
}
_DTYPES = {"half": "float16", "float": "float32"}
_MULTIPLES = {"k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}
_READ_FROM_CHECKPOINT = (
    "awq",
    "awq_marlin",
    "gguf",
    "gptq",
    "gptq_marlin",
    "compressed-tensors",
    "modelopt",
    "modelopt_fp4",
    "mxfp4",
)
_LOG_LEVELS = {"trace": "debug", "critical": "error"} | {one: one for one in ("debug", "info", "warning", "error")}
# For each value that a flag may have, Octavo's argument, or None if it asks for what Octavo does anyway.
_CHOICES: dict[str, dict[str, str | None]] = {
    "--load-format": {"auto": None, "safetensors": None, "gguf": None, "dummy": "--random-weights"},
    "--generation-config": {"auto": None, "vllm": "--no-model-defaults"},
    "--uvicorn-log-level": {theirs: f"--log-level={ours}" for theirs, ours in _LOG_LEVELS.items()},
    "--quantization": {"fp8": "--quantize=fp8", **dict.fromkeys(_READ_FROM_CHECKPOINT)},
    "--kv-cache-dtype": {
        **{name: f"--kv-cache-dtype={name}" for name in ("auto", "float32", "bfloat16", "float16", "fp8")},
        **{name: f"--kv-cache-dtype={name}" for name in ("int16", "int8", "q8_0")},
        "fp8_e4m3": "--kv-cache-dtype=fp8",
    },
    "--model-impl": {
        "transformers": "--model-impl=transformers",
        **dict.fromkeys(("auto", "vllm"), "--model-impl=auto"),
    },
    "--runner": {"auto": None, "generate": "--task=generate", "pooling": "--task=pooling"},
    "--convert": {"auto": None, "none": None, "embed": "--task=embed", "classify": "--task=classify"},
    "--kv-offloading-backend": {"native": None},
    "--block-size": {"16": None},
    "--tokenizer-mode": {"auto": None},
    "--distributed-executor-backend": {"mp": None},
    "--tool-call-parser": {name: f"--tool-call-parser={name}" for name in TOOL_CALL_PARSERS},
    "--reasoning-parser": {name: f"--reasoning-parser={name}" for name in REASONING_PARSERS},
}
_IGNORED = {
    "--enable-prefix-caching": "prefixes are always cached",
    "--enable-chunked-prefill": "prompts are always computed in chunks",
    "--enable-auto-tool-choice": "tool calls are always parsed",
    "--disable-log-stats": "statistics are at /metrics, and never in the log",
    "--trust-remote-code": "a repository's code is never run",
}


def _adapter(value: str) -> str:
    """NAME=PATH, given either that or a JSON object."""
    if "{" not in value:
        return value
    adapter = json.loads(value)
    return f"{adapter['name']}={adapter['path']}"


def _speculation(config: dict[str, Any]) -> list[str]:
    if (method := {"method": "draft_model", **config}["method"]) not in ("ngram", "draft_model"):
        raise StartupError(f"--speculative-config: the method {method} is not supported. Use ngram or draft_model")
    for key in sorted(config.keys() - {"method", "model"}):
        print(f"note: --speculative-config's {key} has no meaning here: speculation tunes itself", file=sys.stderr)
    return [f"--speculate={'ngram' if method == 'ngram' else config['model']}"]


def _detailed_traces(_: list[str]) -> list[str]:
    print("note: --collect-detailed-traces has no meaning here: each phase always has a span", file=sys.stderr)
    return []


def _count(value: str) -> str:
    """Expands a suffix, as in 8k."""
    try:
        return str(int(float(value[:-1]) * _MULTIPLES[value[-1]]))
    except (ValueError, LookupError, OverflowError):
        return value


# For each flag, a function from its values to Octavo's arguments.
_REWRITTEN: dict[str, Callable[[list[str]], list[str]]] = {
    "--model": lambda values: values,
    "--dtype": lambda values: [f"--dtype={_DTYPES.get(values[0], values[0])}"],
    "--max-length": lambda values: [] if values[0] in ("-1", "auto") else [f"--max-length={_count(values[0])}"],
    "--step-tokens": lambda values: [f"--step-tokens={_count(values[0])}"],
    "--kv-offloading-size": lambda values: [f"--kv-offload-gb={float(values[0]) * 2**30 / 1e9}"],
    "--served-model-name": lambda names: [
        f"--served-model-name={names[0]}",
        *(f"--model-alias={one}" for one in names[1:]),
    ],
    "--lora-modules": lambda values: [f"--lora={_adapter(value)}" for value in values],
    # Each of vLLM's API servers does the work of both.
    "--api-server-count": lambda values: [f"--gateways={values[0]}", f"--tokenizers={values[0]}"],
    "--allowed-origins": lambda values: [f"--cors-origin={origin}" for origin in json.loads(values[0])],
    "--allowed-media-domains": lambda values: [f"--allowed-media-domain={host}" for host in values],
    "--speculative-config": lambda values: _speculation(json.loads(values[0])),
    "--collect-detailed-traces": _detailed_traces,
}
_TAKE_SEVERAL = ("--served-model-name", "--lora-modules", "--allowed-media-domains")


def translate(arguments: list[str]) -> list[str]:
    """Translates the arguments that follow `serve`. Octavo's own flags pass through."""
    arguments = _gather_keys(_gather_keys(arguments, "--override-generation-config"), "--mm-processor-kwargs")
    translated = list(_translate(arguments[::-1], has_model=bool(arguments) and not arguments[0].startswith("-")))
    if "--enable-lora" in translated:  # it comes first, so that --max-loras overrides it
        translated = ["--lora-slots=8", *(argument for argument in translated if argument != "--enable-lora")]
    if "--task=pooling" in translated:  # likewise, so that --convert overrides it
        translated = ["--task=pooling", *(argument for argument in translated if argument != "--task=pooling")]
    has_stages = any(argument.partition("=")[0] == "--pipeline-parallel" for argument in translated)
    if has_stages and (partition := os.environ.get("VLLM_PP_LAYER_PARTITION")):
        translated = [f"--pipeline-partition={partition}", *translated]
    return translated


def _gather_keys(arguments: list[str], flag: str) -> list[str]:
    """Merges vLLM's dotted form, `--flag.key value`, into one JSON object."""
    others: list[str] = []
    values: dict[str, Any] = {}
    unread = iter(arguments)
    for argument in unread:
        name, equals, text = argument.partition("=")
        own, _, key = name.partition(".")
        if own.replace("_", "-") != flag:
            others.append(argument)
            continue
        text = text if equals else next(unread, "")
        try:
            values |= {key: json.loads(text)} if key else {**json.loads(text)}
        except (ValueError, TypeError):
            if not key:
                raise StartupError(f"{flag} must be a JSON object, not {text[:100]!r}") from None
            values[key] = text
    return [*others, f"{flag}={json.dumps(values)}"] if values else others


def _translate(unread: list[str], has_model: bool) -> Iterator[str]:
    while unread:
        if not (argument := unread.pop()).startswith("--") and argument.partition("=")[0] not in _RENAMED:
            yield argument
            continue
        flag, equals, value = argument.partition("=")
        flag = _RENAMED.get(flag := flag.replace("_", "-"), flag)
        if flag in _IGNORED:
            print(f"note: {flag} has no meaning here: {_IGNORED[flag]}", file=sys.stderr)
        elif flag in _REWRITTEN | _CHOICES and (equals or unread):
            values = [value if equals else unread.pop()]
            # Before MODEL has been given, a further word might be MODEL itself.
            while flag in _TAKE_SEVERAL and has_model and unread and not unread[-1].startswith("-"):
                values.append(unread.pop())
            has_model |= flag == "--model"
            yield from _rewrite(flag, values)
        else:
            yield flag + equals + value


def _rewrite(flag: str, values: list[str]) -> list[str]:
    if choices := _CHOICES.get(flag):
        if values[0] not in choices:
            raise StartupError(f"{flag} {values[0]} is not supported. These are: {', '.join(choices)}")
        return [argument] if (argument := choices[values[0]]) else []
    try:
        return _REWRITTEN[flag](values)
    except (ValueError, TypeError, KeyError) as error:  # its JSON is malformed, or has the wrong shape
        raise StartupError(f"{flag} cannot be read: {error!r}") from None

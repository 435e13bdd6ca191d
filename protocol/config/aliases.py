"""Other servers' names for Octavo's settings, for `--help` and for the refusal of an unknown name."""

import difflib
from collections.abc import Collection

# The flags of `vllm serve` that take the same value as the setting does.
VLLM_ALIASES = {
    "--tensor-parallel-size": "tensor_parallel",
    "-tp": "tensor_parallel",
    "--pipeline-parallel-size": "pipeline_parallel",
    "-pp": "pipeline_parallel",
    "--data-parallel-size": "replicas",
    "-dp": "replicas",
    "--max-model-len": "max_length",
    "--gpu-memory-utilization": "memory_fraction",
    "--max-num-seqs": "max_sequences",
    "--max-num-batched-tokens": "step_tokens",
    "--max-loras": "lora_slots",
    "--ssl-certfile": "tls_cert",
    "--ssl-keyfile": "tls_key",
    "--enable-log-requests": "log_requests",
}
# The same, with the flags whose values need translating too.
VLLM_FLAGS = VLLM_ALIASES | {
    "--quantization": "quantize",
    "--api-server-count": "gateways",
    "--kv-offloading-size": "kv_offload_gb",
    "--lora-modules": "lora",
    "--enable-lora": "lora_slots",
    "--allowed-origins": "cors_origin",
    "--speculative-config": "speculate",
    "--uvicorn-log-level": "log_level",
    "--load-format dummy": "random_weights",
    "--generation-config": "model_defaults",
}
_TGI_NAMES = {
    "model_id": "model",
    "hostname": "host",
    "num_shard": "tensor_parallel",
    "cuda_memory_fraction": "memory_fraction",
    "max_total_tokens": "max_length",
    "max_input_tokens": "max_prompt_tokens",
    "max_input_length": "max_prompt_tokens",
    "max_batch_prefill_tokens": "step_tokens",
    "max_batch_total_tokens": "kv_cache_tokens",
    "max_batch_size": "max_sequences",
    "lora_adapters": "lora",
    "validation_workers": "tokenizers",
}
_TRITON_NAMES = {
    **dict.fromkeys(("tensor_para_size", "tp_size"), "tensor_parallel"),
    **dict.fromkeys(("pipeline_para_size", "pp_size"), "pipeline_parallel"),
}
_OURS = _TGI_NAMES | _TRITON_NAMES
_OURS |= {flag.split()[0].lstrip("-").replace("-", "_"): name for flag, name in VLLM_FLAGS.items()}


def likely_setting(unknown: str, known: Collection[str]) -> str | None:
    """Suggests the setting that another server calls by this name, or one that it may be a misspelling of."""
    name = unknown[:100].lower().strip().replace("-", "_")
    if _OURS.get(name) in known:
        return _OURS[name]
    return next(iter(difflib.get_close_matches(name, known, 1, 0.7)), None)

"""Gives any model's config.json the GPU dry run at full width, and reports the size of its KV cache.

No weights are read. The cache is sized at full depth, and requests run through one layer of each kind.
"""

import argparse
import json
import re
import sys
import tempfile
import traceback
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch

from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import OctavoError
from octavo.protocol.messages.capacity import SlidingWindowSpec
from octavo.protocol.pooling.reader import read_pooling
from octavo.protocol.storage.model_files import ModelFiles
from octavo.worker.kernels.interface import PAGE_TOKENS
from octavo.worker.kernels.kv_format import KVFormat
from octavo.worker.kv_cache import KVCache
from octavo.worker.layers.attention import CachingLayer
from octavo.worker.layers.recurrent import RecurrentLayer
from octavo.worker.loader.checkpoint import RandomWeights
from octavo.worker.loader.experts import StoredExperts
from octavo.worker.loader.layouts import Layout
from octavo.worker.loader.loader import Loader
from octavo.worker.loader.sharding import Shard
from octavo.worker.startup.model_config import read_with_overrides
from support import dry_run, dry_run_pooling
from support.dry_run import META
from support.launch_kinds import first_of_each_kind
from support.published import PUBLISHED

# Keys that count the first layers, or the last, or that make every n-th layer differ.
_FIRST, _LAST, _EVERY = ("first_k_dense_replace", "num_dense_layers"), "num_kv_shared_layers", "full_attention_interval"


class CacheSize(NamedTuple):
    """In bytes, with 16-bit KV: a token in the layers without a window and with one, and a recurrent state."""

    kv: int
    window_kv: int
    state: int


def cache_size(stored):
    """What the pool gives up on one rank, including any part of a page that no layer uses."""
    config, shapes = read_with_overrides(stored, {})[1], RandomWeights(META, torch.bfloat16)
    shapes.view = lambda _, shape: torch.empty(shape, device=META)
    with mock.patch.object(StoredExperts, "load"):  # thousands of experts take a while, and keep no KV
        model = config.load(Loader(shapes, Shard(), Layout(META, torch.bfloat16), None))
    cache = KVCache(
        model.find(CachingLayer), [], False, KVFormat(torch.bfloat16), config.context, 8192, lambda own: own
    )
    windows = sum(isinstance(one, SlidingWindowSpec) for one in cache.groups)
    token_bytes = cache.page_bytes // PAGE_TOKENS
    state_bytes = cache.place_states(model.find(RecurrentLayer)) * cache.page_bytes
    return CacheSize((len(cache.groups) - windows) * token_bytes, windows * token_bytes, state_bytes)


def with_few_layers(stored):
    """The config with only the first layer of each kind."""
    if "text_config" in stored:
        text = with_few_layers(stored["text_config"])
        vision = stored.get("vision_config") or {}
        if deepstack := len(vision.get("deepstack_visual_indexes", ())):
            text |= {"num_hidden_layers": deepstack + 1}  # one for each to be added to
            vision = vision | {"deepstack_visual_indexes": list(range(deepstack))}
        vision = vision | {key: deepstack + 2 for key in ("depth", "num_hidden_layers") if key in vision}
        return stored | {"text_config": text} | ({"vision_config": vision} if vision else {})
    if not (count := stored.get("num_hidden_layers") or len(stored.get("layers_block_type", ()))):
        return stored
    if attending := stored.get("full_attn_idxs"):
        stored = {"layer_types": ["full_attention" if at in attending else "conv" for at in range(count)]} | stored
    lists = [key for key, value in stored.items() if isinstance(value, list) or key == "hybrid_override_pattern"]
    lists = [key for key in lists if count <= len(stored[key]) <= count + 1]  # one may end with a draft layer
    first_shared = count - stored.get(_LAST, 0)

    def kind(layer):
        counted = [layer < end for end in (first_shared, *(stored.get(key, 0) for key in _FIRST))]
        return str([*counted, (layer + 1) % stored.get(_EVERY, 1) > 0, *(stored[key][layer] for key in lists)])

    kept = sorted({kind(layer): layer for layer in reversed(range(count))}.values())
    few = {key: [stored[key][layer] for layer in kept] for key in lists}
    few |= {key: "".join(few[key]) for key in lists if isinstance(stored[key], str)}
    few |= {key: sum(layer < stored[key] for layer in kept) for key in _FIRST if key in stored}
    counts = {_LAST: sum(layer >= first_shared for layer in kept), _EVERY: 2}
    few |= {key: value for key, value in counts.items() if key in stored}
    return stored | few | {"num_hidden_layers": len(kept)}


def read_files(model):
    """config.json, and ModelOpt's hf_quant_config.json or nothing."""
    if model in PUBLISHED:
        return PUBLISHED[model].config, {}
    files = ModelFiles(model)
    return files.read_json("config.json"), files.read_json("hf_quant_config.json", required=False)


def check(model, compiled, checked, arguments):
    if model not in PUBLISHED:
        given = {"dtype": "bfloat16", "random_weights": True, "lora_slots": 2} | arguments.settings
        if read_pooling(settings := Settings(model=model, **given), ModelFiles(model)):
            dry_run_pooling.serve(compiled, arguments.capability, settings, arguments.requests)
            return "passed, as a pooling model"
    stored, exported = read_files(model)
    kv, window_kv, state = cache_size(stored)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(with_few_layers(stored)))
        if exported:
            Path(folder, "hf_quant_config.json").write_text(json.dumps(exported))
        options = json.dumps({"hf_overrides": {}} | arguments.settings)
        given = (arguments.capability, folder, "bfloat16", "", options, arguments.requests)
        verdict = "passed, with images" if dry_run.serve(compiled, checked, *given)[0].images else "passed"
    return f"{verdict}. A token takes {kv} bytes, and {window_kv} more within the window. A state takes {state}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", metavar="MODEL", help="a folder, a hub id or a name in published.py")
    parser.add_argument("--capability", type=int, default=90, choices=dry_run.SHARED_BYTES)
    parser.add_argument("--compile", metavar="PATTERN", help="the kernels to compile, by name. By default, all")
    parser.add_argument("--one-of-each-kind", action="store_true", help="of launches that differ only in sizes")
    parser.add_argument("--requests", type=int, default=60)
    parser.add_argument("--settings", type=json.loads, default={}, help="such as '{\"tensor_parallel\": 2}'")
    arguments, failures = parser.parse_args(), 0

    def is_wanted(function, *_):
        return re.fullmatch(pattern, function.fn.__name__)

    chosen = first_of_each_kind(is_wanted) if arguments.one_of_each_kind else is_wanted
    compiled = dry_run.compile_instead_of_launching(arguments.capability, chosen)
    dry_run.move_to_meta(compiled, checked := {})
    for model in arguments.models:
        own = PUBLISHED[model].compiled if model in PUBLISHED else None
        pattern = next(one for one in (arguments.compile, own, ".*") if one is not None)
        try:
            verdict = check(model, compiled, checked, arguments)
        except OctavoError as error:
            verdict, failures = f"refused: {error}", failures + 1
        except Exception:
            verdict, failures = f"FAILED\n{traceback.format_exc()}", failures + 1
        print(f"{model}: {verdict}", flush=True)
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())

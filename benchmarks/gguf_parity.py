"""Compares token ids and log-probabilities with llama.cpp's, on files that its converter and llama-quantize made.

llama-server writes greedy answers, and Octavo both scores them and writes its own. By default each program rounds the
inputs of quantised matrices in its own way. For the exact comparison neither does: Octavo has `--dtype float32`, and
llama-server has the same weights, which llama-quantize has unpacked.

`build-llama-cpp DIR` makes the programs, and SmolLM2-135M in F16. The other models are tiny random ones, 256 wide so
that K-quants apply.
"""

import argparse
import contextlib
import itertools
import json
import operator
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics
from urllib.request import Request, urlopen

from octavo.protocol.config.settings import Settings
from octavo.protocol.storage.model_files import ModelFiles
from octavo.services.tokenizer.vocabulary import load_vocabulary

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.engine import Engine
from support.gguf_models import FAMILIES, save_original
from support.llama_cpp import convert

SMOL = "SmolLM2-135M"
ALL_TYPES = ("F16", "BF16", "Q8_0", "Q4_0", "Q5_0", "Q5_1", "Q4_K_M", "Q5_K_M", "Q6_K", "IQ4_NL", "IQ4_XS")
TYPES = {SMOL: ("F16", "Q8_0", "Q4_0", "Q4_K_M"), "llama 3": ALL_TYPES, "gpt-oss": ("Q4_K_M", "MXFP4_MOE")}
WIDTHS = ("hidden_size", "intermediate_size", "moe_intermediate_size", "shared_intermediate_size", "moe_latent_size")
WIDTHS += ("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size", "hidden_size_per_layer_input")
WIDE = dict.fromkeys(WIDTHS, 256) | {"head_dim": 64, "query_pre_attn_scalar": 64, "global_head_dim": 128}
WIDE |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 64, "linear_value_head_dim": 64}
WIDE |= {"mamba_n_heads": 8, "mamba_num_heads": 8, "n_groups": 2}
TEXTS = ("assert", "lambda", "yield")
OTHER_SCRIPTS = " Grüße, приветМир! 你好世界。 🦙 3.14159 isn't\t\tit?\r\n\n  "
PROMPT_TOKENS, NEW_TOKENS = 48, 16


def widened(config):
    if "text_config" in config:
        return config | {"text_config": widened(config["text_config"])}
    config = config | {key: value for key, value in WIDE.items() if config.get(key)}
    rope = config.get("rope_parameters", {})
    # Heads are twice as wide, and so are these lists.
    rope |= {key: sorted(rope[key] * 2) for key in ("short_factor", "long_factor") if key in rope}
    rope |= {"mrope_section": [12, 10, 10]} if "mrope_section" in rope else {}
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 64}
    return config | sizes


@contextlib.contextmanager
def llama_server(folder, path):
    """With its KV in float32, so that it rounds only the inputs of quantised matrices."""

    def call(route, **body):
        with urlopen(Request(f"http://127.0.0.1:{port}/{route}", json.dumps(body).encode() if body else None)) as reply:
            return json.load(reply)

    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    flags = f"--port {port} -t 1 -np 1 -c 128 -ctk f32 -ctv f32 -fa off --cache-ram 0 --no-warmup --log-disable"
    process = subprocess.Popen(
        [folder / "bin/llama-server", "--model", path, *flags.split()], stderr=subprocess.DEVNULL
    )
    try:
        while process.poll() is None:
            with contextlib.suppress(OSError):
                call("health")
                break
            time.sleep(0.05)
        yield call if process.poll() is None else None
    finally:
        process.kill()
        process.wait()


def compare(folder, theirs, ours, **settings):
    vocabulary = load_vocabulary(Settings(model=str(ours)), ModelFiles(str(ours)))
    texts = [topics[name] + OTHER_SCRIPTS for name in TEXTS]
    with llama_server(folder, theirs) as call:
        if not call:
            return "llama-server cannot load it"
        encoded = [call("tokenize", content=text, add_special=True)["tokens"] for text in texts]
        answers = [answer(call, ids[:PROMPT_TOKENS]) for ids in encoded]
    if encoded != [vocabulary.encode(text, True) for text in texts]:
        return "THE TOKENIZERS DIFFER"
    engine, errors, same = Engine.of(ours, max_length=128, weight_cache_gb=0, **settings), [], 0
    for prompt, tokens, logprobs in answers:
        scores = engine.generate(prompt + tokens, 1, score_prompt=True).prompt_scores[-len(tokens) :]
        errors += [abs(one - other) for one, other in zip(scores, logprobs, strict=True)]
        same += sum(itertools.takewhile(bool, map(operator.eq, engine.generate(prompt, len(tokens)).tokens, tokens)))
    return f"{same:2} of {len(errors)}, {statistics.fmean(errors):.5f}, {max(errors):.5f}"


def quantize(folder, source, target, kind):
    command = [folder / "bin/llama-quantize", "--allow-requantize", source, target, kind, "1"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-2000:]
    return target


def answer(call, prompt):
    """The prompt, the best tokens that follow it, and their log-probabilities.

    The server gives no scores with a token that is part of a character, so each step is made to draw one of ASCII.
    """
    tokens, logprobs, options = [], [], {"n_predict": 1, "temperature": 0, "n_probs": 1, "logit_bias": [["a", 100]]}
    for _ in range(NEW_TOKENS):
        [best] = call("completion", prompt=prompt + tokens, **options)["completion_probabilities"][0]["top_logprobs"]
        tokens.append(best["id"])
        logprobs.append(best["logprob"])
    return prompt, tokens, logprobs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, metavar="DIR")
    parser.add_argument("--model", action="append", choices=[SMOL, *FAMILIES])
    parser.add_argument("--type", action="append", help="a type that llama-quantize takes, in place of the usual ones")
    parser.add_argument("--cpu-kernels", default="auto")
    arguments = parser.parse_args()
    folder = arguments.llama_cpp
    [source] = folder.glob("*/vendor/llama.cpp")
    print("Greedy tokens before the first that differs, and the mean and greatest difference in log-probability")
    print(f"{'':44}{'Exact':30}Defaults")
    for name in arguments.model or [SMOL, *FAMILIES]:
        with tempfile.TemporaryDirectory() as scratch:
            floats = folder / "f16.gguf"
            if name != SMOL:
                model_type, config = FAMILIES[name]
                original = save_original(scratch, model_type, False, 0.05, **widened(config))
                floats = convert(source, original, Path(scratch, "f32.gguf"))
            for kind in arguments.type or TYPES.get(name, ["Q4_K_M"]):
                path = quantize(folder, floats, Path(scratch, "quantised.gguf"), kind)
                unpacked = quantize(folder, path, Path(scratch, "unpacked.gguf"), "F32")
                exact = compare(folder, unpacked, path, dtype="float32", cpu_kernels=arguments.cpu_kernels)
                usual = compare(folder, path, path, dtype="auto", cpu_kernels=arguments.cpu_kernels)
                print(f"{name:34}{kind:10}{exact:30}{usual}", flush=True)


if __name__ == "__main__":
    main()

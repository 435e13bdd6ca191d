"""What each way of rounding costs in perplexity, on the CPU, over the text of Python's own help topics.

`fp8-matmuls` rounds each token's inputs and each product as a card does, with the reference for its kernel. With
`--dtype bfloat16` the baseline and every mode compute in that type, as a card does too. The error is the standard error
of the change, over the passages.
"""

import argparse
import math
import statistics
import sys
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

import transformers

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from octavo.worker.kernels import choice
from support.engine import Engine

MODES = {
    "int8": {"quantize": "int8"},
    "int4": {"quantize": "int4"},
    "fp8-weights": {"quantize": "fp8"},
    "fp8-matmuls": {"quantize": "fp8", "cpu_kernels": "torch"},
    "int16-cache": {"kv_cache_dtype": "int16"},
    "int8-cache": {"kv_cache_dtype": "int8"},
    "fp8-cache": {"kv_cache_dtype": "fp8", "cpu_kernels": "torch"},
    "fp8-both": {"quantize": "fp8", "kv_cache_dtype": "fp8", "cpu_kernels": "torch"},
}
PASSAGE_TOKENS = 384


def read_passages(model, files):
    """The opening of each topic, then the second passage of each, and so on."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    sources = [path.read_text() for path in files] or dict.fromkeys(topics.values())
    texts = [tokenizer.encode(" ".join(text.split()), verbose=False) for text in sources]
    ends = range(PASSAGE_TOKENS, max(map(len, texts)) + 1, PASSAGE_TOKENS)
    return [ids[end - PASSAGE_TOKENS : end] for end in ends for ids in texts if len(ids) >= end]


def losses(model, passages, dtype, mode=None):
    # The CPU's own kernels would keep the activations in float32.
    settings = {"dtype": "auto"} | MODES.get(mode, {})
    settings |= {} if dtype == "float32" else {"dtype": dtype, "cpu_kernels": "torch"}
    with mock.patch.object(choice, "multiplies_in_fp8", return_value=mode in ("fp8-matmuls", "fp8-both")):
        engine = Engine.of(model, max_length=PASSAGE_TOKENS + 1, **settings)
    return [-statistics.fmean(engine.generate(ids, 1, score_prompt=True).prompt_scores) for ids in passages]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--passages", type=int, help="how many to score, if not all. Two dozen leave an error of 0.3%%")
    parser.add_argument("--text", type=Path, action="append", default=[], help="score this file instead")
    parser.add_argument("--dtype", default="float32", choices=("float32", "bfloat16"))
    parser.add_argument("--mode", action="append", choices=MODES)
    parser.add_argument("--gguf", type=Path, action="append", default=[], help="the same model, in this file")
    arguments = parser.parse_args()
    passages = read_passages(arguments.model, arguments.text)[: arguments.passages]
    exact = losses(arguments.model, passages, arguments.dtype)
    print(f"{arguments.dtype:12}{math.exp(statistics.fmean(exact)):8.3f}  over {len(passages)} passages", flush=True)
    runs = [(mode, arguments.model, mode) for mode in arguments.mode or ([] if arguments.gguf else MODES)]
    for name, model, mode in runs + [(path.stem, path, None) for path in arguments.gguf]:
        rounded = losses(model, passages, arguments.dtype, mode)
        changes = [after - before for before, after in zip(exact, rounded, strict=True)]
        change, error = math.expm1(statistics.fmean(changes)), statistics.stdev(changes) / len(changes) ** 0.5
        print(f"{name:12}{math.exp(statistics.fmean(rounded)):8.3f}  {change:+.2%} ± {error:.2%}", flush=True)


if __name__ == "__main__":
    main()

"""Serves a tiny random model of every causal-LM `model_type` in `transformers`, through the `transformers` back end.

Each is equal to `transformers`, refused from its config with a cause, or at fault: wrong, refused only once its weights
were read, or ended by a raw exception. It exits with 1 if any is at fault. It needs the tests' dependencies.
"""

import argparse
import collections
import json
import logging
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import torch
import transformers
from transformers.models.auto import modeling_auto

from octavo.protocol.errors import StartupError
from octavo.worker.startup.model_config import ModelSource

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.any_model import random_model, tiny_config
from support.engine import Engine
from support.observing import random_ids


def largest_error(engine: Engine, model) -> float:
    """Prompts that pass the window share steps with decoding rows. It compares every token's log-probability.

    The error is 1 if `generate`, which uses the class's cache, gives the last prompt other tokens.
    """
    prompts = [random_ids(length) for length in (min(45, engine.capacity.max_length - 4), 5)]
    outcomes = [engine.submit(prompt, 3, score_prompt=True, logprobs=0) for prompt in prompts]
    engine.finish()
    errors = []
    for prompt, outcome in zip(prompts, outcomes, strict=True):
        ids = torch.tensor([prompt + outcome.tokens])
        with torch.no_grad():  # `generate` gives the positions too
            logits = model(input_ids=ids, position_ids=torch.arange(ids.shape[1])[None], use_cache=False).logits
        expected = logits[0, :-1].log_softmax(1).gather(1, ids[0, 1:, None])
        ours = torch.tensor(outcome.prompt_scores + [one.logprob for one in outcome.scores])
        errors.append((ours - expected[:, 0]).abs().max())
    given, greedy = ids[:, :-3], {"max_new_tokens": 3, "do_sample": False, "eos_token_id": None}
    generated = model.generate(given, attention_mask=torch.ones_like(given), **greedy)
    errors.append((generated != ids).any().float())
    return float(torch.stack(errors).max())


def judge(model_type: str, folder: str, settings: dict) -> tuple[str, str]:
    try:
        (config := tiny_config(model_type)).save_pretrained(folder)
    except Exception as error:
        return "no tiny config", f"{type(error).__name__}: {error}"
    try:
        source = ModelSource.read(folder, impl="transformers")
    except StartupError as error:
        return "refused", str(error).partition(" model: ")[2] or str(error)
    (model := random_model(config)).save_pretrained(folder)
    limits = {"step_tokens": 24, "max_length": min(64, source.config.context), "max_sequences": 2}
    error = largest_error(Engine.of(folder, model_impl="transformers", **limits, **settings), model)
    notes = [f"error {error:.0e}", source.config.eager_experts, source.config.past_longest]
    return "equal" if error < 1e-3 else "at fault", "; ".join(filter(None, notes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", help="by default, all")
    parser.add_argument("--multimodal", action="store_true", help="take the multimodal models, with text alone")
    parser.add_argument("--settings", type=json.loads, default={}, help="a JSON object of the server's settings")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    logging.basicConfig(format="    %(message)s")
    causal, counts = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys(), collections.Counter()
    multimodal = modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES.keys() - causal
    for model_type in arguments.model_types or sorted(multimodal if arguments.multimodal else causal):
        with tempfile.TemporaryDirectory() as folder:
            try:
                verdict, detail = judge(model_type, folder, arguments.settings)
            except Exception:
                verdict, detail = "at fault", traceback.format_exc(-3)
        counts[verdict] += 1
        print(f"{model_type:28} {verdict:9} {detail}", flush=True)
    print(dict(counts))
    sys.exit("at fault" in counts)


if __name__ == "__main__":
    main()

"""What an engine makes of a fixed batch, in this process or on several ranks. It does not load `transformers`."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

from torch import distributed

from octavo.protocol.config.settings import Settings
from octavo.worker.startup.startup import start_runner
from support.engine import Engine

VOCAB = 331


def random_ids(count, seed=0):
    generator = random.Random(f"{count}/{seed}")
    return [generator.randrange(VOCAB) for _ in range(count)]


def observe(engine, lengths=(70, 5, 17), new_tokens=6, width=3):
    """With a window of 20, one prompt passes it in prefill and one in decode. A search runs beside them."""
    prompts, scored = [random_ids(length) for length in lengths], not engine.capacity.has_encoder
    outcomes = [engine.submit(prompt, new_tokens, score_prompt=scored, logprobs=20) for prompt in prompts]
    search = engine.submit(random_ids(18), new_tokens, width, beams={})
    engine.finish()
    greedy = [
        {"prompt": prompt, "tokens": one.tokens, "prompt_scores": one.prompt_scores}
        | {"top": [step.top_logprobs for step in one.scores], "best": [step.top_ids[0] for step in one.scores]}
        for prompt, one in zip(prompts, outcomes, strict=True)
    ]
    return {"greedy": greedy, "search": (random_ids(18), search.seqs, search.beam_scores)}


def observe_on_ranks(folders, ranks, **settings):
    """Observes every model on one set of ranks, which is far quicker than a deployment for each."""
    options = {
        "cwd": Path(__file__).parents[1],
        "stdout": subprocess.PIPE,
        "env": os.environ | {"OMP_NUM_THREADS": "1"},
    }
    command = [sys.executable, "-m", "support.observing", json.dumps(settings)]
    processes = [subprocess.Popen([*command, str(rank), str(ranks), *folders], **options) for rank in range(ranks)]
    try:
        return json.loads(processes[0].communicate()[0])
    finally:
        for process in processes:
            process.kill()
            process.wait()


def _run_rank(given, rank, ranks, *folders):
    """Runs one rank. All learn the same tokens, so each can run a scheduler of its own, and they stay in step."""
    observed, defaults = {}, {"dtype": "float32", "step_tokens": 24, "max_length": 128}
    for folder in folders:
        settings = Settings(model=folder, device="cpu", tensor_parallel=int(ranks), **defaults | json.loads(given))
        observed[folder] = observe(Engine(*start_runner(settings, int(rank), Path(folder))))
        distributed.destroy_process_group()
    print(json.dumps(observed))


if __name__ == "__main__":
    _run_rank(*sys.argv[1:])

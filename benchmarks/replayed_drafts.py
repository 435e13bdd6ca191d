"""The most that speculative decoding can give: the `single` workload, with drafts replayed from a recorded greedy run.

The real scheduler and verifier run in this process. Random weights make near ties, which a step of one token may break
differently from a step of several. So the recording is made through the verifier too, with drafts that are all wrong.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch

from octavo.protocol.config.settings import Settings
from octavo.protocol.messages.sampling import SamplingParams
from octavo.protocol.messages.sequences import Ended, Submit, Tokens
from octavo.protocol.messages.steps import Join, Step
from octavo.protocol.transport import codec
from octavo.scheduler.sequence.draft_length import DraftLength
from octavo.scheduler.server import SchedulerServer
from octavo.services.bench.workloads import WORKLOADS
from octavo.worker.spec_decode.proposers import NgramProposer
from octavo.worker.startup.startup import start_runner
from octavo.worker.step_loop import StepLoop

CLIENT, WORKER = b"client", b"worker"


class Replay(NgramProposer):
    def __init__(self, tables, text: list[int]) -> None:
        super().__init__(tables)
        self._text = torch.tensor(text, dtype=torch.int32, device=tables.lengths.device)

    def draft(self, step, draft_rows, sampling, drafts) -> None:
        places = self._tables.lengths[draft_rows.slots, None] + torch.arange(
            1, 1 + drafts.shape[1], device=drafts.device
        )
        drafts.copy_(self._text[places.clamp(max=len(self._text) - 1)])


def generate(runner, capacity, request) -> tuple[list[int], dict]:
    scheduler, loop, tokens = SchedulerServer(1), StepLoop(runner, alone=True), []
    scheduler.handle(WORKER, Join(0, 0, 1, capacity))
    began_s, ended = time.perf_counter(), False
    scheduler.handle(CLIENT, Submit(0, codec.pack(request.prompt), 1, request.new_tokens, SamplingParams(), b""))
    while not ended or loop.busy:
        for peer, message in scheduler.flush():
            if isinstance(message, Step):
                loop.launch(message)
            for event in message if peer == CLIENT else ():
                tokens += event.token_ids if isinstance(event, Tokens) else []
                ended |= isinstance(event, Ended)
        for reply in loop.replies(may_wait=True):
            scheduler.handle(WORKER, reply)
    if len(tokens) != request.new_tokens:
        raise SystemExit(f"error: the request gave {len(tokens)} of its {request.new_tokens} tokens")
    load, rate = scheduler.load(), round(len(tokens) / (time.perf_counter() - began_s), 1)
    runner.forget_sequences()
    return tokens, {"tokens_per_s": rate, "drafted": load.guessed_tokens, "accepted": load.accepted_tokens}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub id or a folder. Its weights are random")
    parser.add_argument("--workload", default="single", choices=["single", "cpu-single"])
    parser.add_argument("--settings", type=json.loads, default={}, help='as JSON, such as {"quantize": "fp8"}')
    parser.add_argument("--output", type=Path, help="also write the JSON to this file")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as run_folder:
        settings = Settings(model=arguments.model, random_weights=True, speculate="ngram", **arguments.settings)
        runner, capacity, *_ = start_runner(settings, 0, Path(run_folder))
        [request] = WORKLOADS[arguments.workload].requests(1, capacity.vocab_size)
        capacity.sets_draft_length = False  # on a CPU too, since no match has a say in these drafts
        runner.speculate(Replay(runner.input_batch.tables, [0]))
        with mock.patch.object(DraftLength, "update"):  # so that it goes on drafting
            recorded, _ = generate(runner, capacity, request)
        runner.speculate(Replay(runner.input_batch.tables, request.prompt + recorded))
        tokens, figures = generate(runner, capacity, request)
    result = json.dumps({"workloads": [{"workload": arguments.workload, **figures, "same_tokens": tokens == recorded}]})
    print(result)
    if arguments.output:
        arguments.output.write_text(result)


if __name__ == "__main__":
    main()

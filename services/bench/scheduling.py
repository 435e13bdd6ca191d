"""Loads the scheduler alone, by standing in for a tokenizer."""

import itertools
import random
import time
from pathlib import Path

import psutil

from octavo.protocol.actor import RunFolder
from octavo.protocol.config.deployments import Deployment
from octavo.protocol.errors import OctavoError
from octavo.protocol.messages.capacity import Capacity
from octavo.protocol.messages.sampling import SamplingParams
from octavo.protocol.messages.sequences import Ended, Events, PlainTokens, Submit, Tokens
from octavo.protocol.transport import codec
from octavo.protocol.transport.sockets import ClientSocket, Lost, Poller

_PROMPT_TOKENS, _NEW_TOKENS = 128, (128, 384)


def load_scheduler(deployment: Deployment, pid: int, open_requests: int, tokens: int) -> tuple[float, float]:
    """Keeps that many requests open. Returns tokens/s, and the scheduler's CPU seconds for each token.

    The clock starts after as many tokens as it then runs for, so that requests are at every stage.
    """
    link = ClientSocket(RunFolder(Path(deployment.folder)).address("scheduler"), "tokenizer", Capacity | Events)
    waiter, scheduler, pick, ids = Poller(link), psutil.Process(pid), random.Random(0), itertools.count()
    received = 0
    marks: list[tuple[int, float, float]] = []

    def submit() -> None:
        prompt = codec.pack([request_id := next(ids), *range(_PROMPT_TOKENS - 1)])
        link.send(Submit(request_id, prompt, 1, pick.randint(*_NEW_TOKENS), SamplingParams()))

    while len(marks) < 2:
        waiter.wait()
        for message in link.receive():
            if isinstance(message, Lost):
                raise OctavoError(f"the scheduler was lost: {message.reason}")
            if isinstance(message, Capacity):
                for _ in range(open_requests):
                    submit()
            elif isinstance(message, Events):
                for event in message.events:
                    received += len(event) if isinstance(event, PlainTokens) else isinstance(event, Tokens)
                    if isinstance(event, Ended):
                        submit()
        if received >= tokens * (len(marks) + 1):
            marks.append((received, time.perf_counter(), sum(scheduler.cpu_times()[:2])))
    link.close()
    counted, wall_s, cpu_s = (last - first for first, last in zip(*marks, strict=True))
    return counted / wall_s, cpu_s / counted

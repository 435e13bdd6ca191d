"""The doctor's subprocess: reads one question from standard input, and writes each answer as a line of JSON."""

import os
import signal
import sys
from collections.abc import Iterator

import msgspec

from octavo.protocol import host
from octavo.protocol.errors import OctavoError
from octavo.protocol.messages.diagnosis import Answer, Examine, Fault, Measure, Question, TimeModel, TimeTiles


def _answers(question: Question) -> Iterator[Answer]:
    host.limit_threads(1)
    try:
        match question:  # each imports torch, which must come after the limit on threads
            case Examine():
                from octavo.worker.doctor.examination import examine

                yield from examine(question)
            case Measure():
                from octavo.worker.doctor.costs import measure

                yield from measure(question)
            case TimeModel():
                from octavo.worker.tuning.model import time_model

                yield time_model(question)
            case TimeTiles():
                from octavo.worker.tuning.tiles import time_tiles

                yield from time_tiles(question)
    except OctavoError as error:
        yield Fault(str(error))


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with open(os.dup(1), "wb", buffering=0) as out:
        os.dup2(2, 1)  # a compiler or a driver may print
        for answer in _answers(msgspec.json.decode(sys.stdin.buffer.read(), type=Question)):
            out.write(msgspec.json.encode(answer) + b"\n")


if __name__ == "__main__":
    main()

"""Reads one question from standard input, and writes each answer as it is found."""

import os
import signal
import sys
from collections.abc import Iterator

import msgspec

from octavo.protocol.diagnosis import Answer, Examine, Fault, Question
from octavo.protocol.errors import OctavoError
from octavo.worker import host


def _answers(question: Question) -> Iterator[Answer]:
    host.limit_threads(1)
    from octavo.worker.doctor import costs, examination

    try:
        yield from examination.examine(question) if isinstance(question, Examine) else costs.measure(question)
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

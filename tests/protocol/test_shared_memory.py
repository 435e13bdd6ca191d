"""Totals that several processes keep in the supervisor's memory."""

import subprocess
import sys

import msgspec

from octavo.protocol.messages.metrics import Histogram, RequestMetrics
from octavo.protocol.shared_memory import SharedFile, SharedMemory, Totals, add_totals
from support.servers import wait_until

WRITER = """
import itertools, sys
from octavo.protocol.shared_memory import SharedMemory
memory = SharedMemory(int(sys.argv[1]), 1)
for count in itertools.count(int(memory.read(1)[:12] or 0)):
    memory.write(b"%012d" % count * (1 + count % 5000))
"""


def test_every_metric_is_of_a_kind_that_adds_up():
    def filled(times):
        metrics = RequestMetrics()
        for name, value in msgspec.structs.asdict(metrics).items():
            assert isinstance(value, int | float | dict | Histogram), name
            if isinstance(value, Histogram):
                value.add(3, times)
            else:
                setattr(metrics, name, {"key": times} if isinstance(value, dict) else times)
        return metrics

    assert add_totals(filled(2), filled(5)) == filled(7)
    assert add_totals({"a": {"x": 1}}, {"a": {"x": 2, "y": 1}, "b": {"x": 4}}) == {"a": {"x": 3, "y": 1}, "b": {"x": 4}}


def test_a_process_goes_on_from_its_predecessors_totals():
    def start(number):
        (totals := Totals(RequestMetrics())).share(SharedMemory(file.descriptor, number))
        return totals

    file = SharedFile(3)
    first, second = start(0), start(2)
    first.own.generated_tokens, second.own.generated_tokens = 5, 7
    second.publish()
    assert (first.sum().generated_tokens, first.own.generated_tokens) == (12, 5)
    (again := start(2)).own.generated_tokens += 1
    assert [one.sum().generated_tokens for one in (again, first)] == [13, 13]


def test_a_reader_gets_whole_records_in_order_though_the_writer_is_killed():
    memory, last = SharedMemory((file := SharedFile(2)).descriptor, 0), 0
    for _ in range(3):
        command = [sys.executable, "-c", WRITER, str(file.descriptor)]
        with subprocess.Popen(command, pass_fds=[file.descriptor]) as writer:
            wait_until(lambda last=last: int(memory.read(1)[:12] or 0) > last)
            for turn in range(2000):
                if turn == 1900:
                    writer.kill()
                count = int((record := memory.read(1))[:12])
                assert (count >= last, record) == (True, record[:12] * (1 + count % 5000))
                last = count

import contextlib
import csv
import io
import json
import re
import resource
import shutil
import sqlite3
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from octavo.protocol.errors import RequestError
from octavo.services.batch.answers import Answer, Choice
from octavo.services.batch.inputs import Row
from octavo.services.batch.outputs import Csv, JsonLines
from octavo.services.batch.resume import Result, open_journal
from octavo.services.batch.source import BatchError

STORED = Path(__file__).with_name("batch-format-1")
JOB = {"--seed": 1}
LINES = JsonLines(has_requests=False)
RESULTS = [Result(number, number == 2, LINES.openings[0] + b"%d}\n" % number) for number in (1, 2, 3)]
WHOLE = b"".join(result.content for result in RESULTS)
TRICKY = st.text(" '=+-@\t\r\n\",;1.\0\x1b\x85\u2028é\uff1d", max_size=6)


def finish(path, results=RESULTS, output=LINES):
    """Returns the numbers of the rows that had to be answered."""
    with open_journal(path, JOB, output) as journal:
        owed = [result for result in results if not journal.has(result.number)]
        journal.record(owed)
        journal.finish()
        assert (journal.done, journal.failed) == (3, 1)
    return [result.number for result in owed]


def test_a_kill_at_any_byte_of_the_output_loses_nothing_and_repeats_nothing(tmp_path):
    with open_journal(out := tmp_path / "out", JOB, LINES) as journal:
        journal.record(RESULTS[2:])
        assert out.read_bytes() == b""
        journal.record(RESULTS[:2])
        state = {path: path.read_bytes() for path in tmp_path.glob("out.resume*")}  # as a kill would leave them
    for size in range(len(WHOLE) + 1):
        for path, content in (state | {out: WHOLE[:size]}).items():
            path.write_bytes(content)
        assert (finish(out), out.read_bytes()) == ([], WHOLE)
    assert LINES.openings[0] not in (tmp_path / "out.resume").read_bytes()


@pytest.mark.parametrize("output", [LINES, Csv(False, ";")])
def test_results_that_the_disk_lost_are_answered_again(tmp_path, output):
    results = [Result(n, n == 2, output.encode(Row(n, n, "é\n"), Answer())) for n in (1, 2, 3)]
    finish(out := tmp_path / "out", results, output)
    whole, first = out.read_bytes(), len(results[0].content)
    for size in (0, 1, len(output.openings[0]), first - 1, first, first + 1, len(whole) - 1):
        out.write_bytes(whole[:size])
        owed = [1, 2, 3] if size < first else [2, 3] if size <= first + 1 else [3]
        assert (finish(out, results, output), out.read_bytes()) == (owed, whole)


@pytest.mark.parametrize("content", [b"mine", WHOLE + b"mine", WHOLE.replace(b"2", b"9"), WHOLE[:-9] + b"\n"])
def test_output_that_was_changed_is_left_alone(tmp_path, content):
    finish(out := tmp_path / "out")
    out.write_bytes(content)
    with pytest.raises(BatchError, match="has been changed"):
        finish(out)
    assert out.read_bytes() == content
    out.unlink()
    assert (finish(out), out.read_bytes()) == ([1, 2, 3], WHOLE)


def test_files_that_are_not_this_jobs_are_left_alone(tmp_path):
    def refusal(name, job=JOB):
        before = {path: path.read_bytes() for path in tmp_path.iterdir()}
        with pytest.raises(BatchError) as caught, open_journal(tmp_path / name, job, LINES):
            pass
        assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
        return str(caught.value)

    for name in ("mine", "text.resume"):
        (tmp_path / name).write_text("Notes. " * 100)
    for name in ("done", "newer"):
        finish(tmp_path / name)
    for name, statement in (("other", "CREATE TABLE job (a)"), ("newer", "PRAGMA user_version = 2")):
        with contextlib.closing(sqlite3.connect(tmp_path / f"{name}.resume")) as database:
            database.execute(statement)
    assert "no mine.resume shows it to be this job's" in refusal("mine")
    assert "not a database" in refusal("text")
    assert "another program's file" in refusal("other")
    assert "has format 2, and this release reads format 1" in refusal("newer")
    assert "differs in: --seed, --raw" in refusal("done", {"--seed": 2, "--raw": True})
    assert "must be a regular file" in refusal("")
    with open_journal(tmp_path / "done", JOB, LINES):
        assert "another `octavo batch` is writing" in refusal("done")


def test_output_that_is_replaced_during_a_run_is_not_called_complete(tmp_path):
    with (
        pytest.raises(BatchError, match="removed or replaced"),
        open_journal(out := tmp_path / "out", JOB, LINES) as one,
    ):
        one.record(RESULTS[:1])
        shutil.copy(out, tmp_path / "saved").replace(out)
        one.record(RESULTS[1:])
        one.finish()
    finish(out)
    assert out.read_bytes() == WHOLE


@settings(max_examples=200)
@given(TRICKY, st.sampled_from(",;\t"))
def test_text_stays_text_in_a_table_and_on_one_line_of_json(text, delimiter):
    row, answer = Row(1, 1, text, prompt=text), Answer([Choice(text)])
    saved = Csv(False, delimiter).encode(row, answer).decode("utf-8-sig")
    [cells] = csv.DictReader(io.StringIO(saved, newline=""), delimiter=delimiter)
    for cell in (cells["id"], cells["prompt"], cells["text"]):
        assert cell in (text, f"'{text}")
        assert not cell.lstrip().startswith(tuple("=+-@\uff1d")) or re.fullmatch(r"-[\d.]+", cell)
    [line] = LINES.encode(row, answer).decode().splitlines()
    assert json.loads(line)["text"] == text
    assert "\x1b" not in line


def stored_outputs():
    good = Answer([Choice("=1+1 é", "stop", {"score": -0.5})], 5, 2, {"object": "text_completion"})
    answers = [(Row(1, 2, "a", prompt='Say "hi"'), good), (Row(2, 4, 7), Answer(error=RequestError("is bad", "n")))]
    for kind, has_requests in (("prompts", False), ("requests", True)):
        for suffix, output in (("jsonl", JsonLines(has_requests)), ("csv", Csv(has_requests, ","))):
            yield f"{kind}.{suffix}", b"".join(output.encode(*pair) for pair in answers)


def test_results_are_still_written_in_format_1():
    for name, content in stored_outputs():
        assert content == (STORED / name).read_bytes()


def test_a_full_disk_is_named_and_the_job_then_resumes(tmp_path):
    results = [Result(number, False, b"%d" % (number % 10) * 99_999 + b"\n") for number in range(1, 81)]

    def run():
        with open_journal(out, JOB, LINES) as journal:
            for result in results:
                journal.record([] if journal.has(result.number) else [result])
            journal.finish()

    out, usual = tmp_path / "out", resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (7_099_000, usual[1]))  # OUT reaches it, and the state does not
    try:
        with pytest.raises(BatchError, match=f"cannot write to {out}: File too large.*same command goes on"):
            run()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    run()
    assert out.read_bytes() == b"".join(result.content for result in results)


def test_a_newer_part_of_the_description_is_compared_only_with_a_job_that_has_it(tmp_path):
    finish(tmp_path / "old")
    with open_journal(tmp_path / "old", JOB, LINES, {"--kv-cache-dtype": "fp8"}) as journal:
        assert journal.done == 3
    with open_journal(tmp_path / "new", JOB, LINES, {"--kv-cache-dtype": "auto"}) as journal:
        journal.record(RESULTS[:1])
    refused = pytest.raises(BatchError, match="differs in: --kv-cache-dtype")
    with refused, open_journal(tmp_path / "new", JOB, LINES, {"--kv-cache-dtype": "fp8"}):
        pass

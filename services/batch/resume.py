"""Writes results in order, through a SQLite journal, `OUT.resume`, from which a killed job can resume.

A result is committed there before any of it reaches OUT, and waits there for the rows before it. So memory holds no
finished row, a slow row holds up no other, and every byte of OUT can be checked before anything is added to it.
"""

import contextlib
import json
import os
import sqlite3
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from octavo.services.batch.outputs import Output
from octavo.services.batch.source import BatchError

FORMAT = 1
_APPLICATION_ID = int.from_bytes(b"Octb")
_SCHEMA = f"""
    BEGIN;
    PRAGMA application_id = {_APPLICATION_ID};
    PRAGMA user_version = {FORMAT};
    CREATE TABLE job (name TEXT PRIMARY KEY, value TEXT NOT NULL);
    CREATE TABLE results (number INTEGER PRIMARY KEY, failed INTEGER, size_bytes INTEGER, crc32 INTEGER);
    CREATE TABLE unwritten (number INTEGER PRIMARY KEY, content BLOB NOT NULL);
    COMMIT;
"""
_ADVICE = "Name another file, or remove this one to start again"
# The key for the model's commit in the `job` table. It is known only once a deployment is running.
_COMMIT = "the model's commit"
_RESUME_ADVICE = "Once that is put right, the same command goes on from where it stopped"


class Result(NamedTuple):
    number: int
    failed: bool
    content: bytes


class Journal:
    def __init__(self, path: Path, database: sqlite3.Connection) -> None:
        self._path, self._database = path, database
        self._file: BinaryIO | None = None
        # How many rows OUT holds, how many have a result, and how many of those are errors.
        self.written = self.done = self.failed = 0
        # The commit that gave the results so far, if the model is from the hub.
        self.commit: str | None = None

    def has(self, number: int) -> bool:
        query = "SELECT 1 FROM results WHERE number = ?"
        return number <= self.written or bool(self._database.execute(query, [number]).fetchone())

    def record(self, results: list[Result]) -> None:
        if not self._file:
            with self._writing():
                self._file = self._path.open("ab")
        with self._database as database:
            database.execute("DELETE FROM unwritten WHERE number <= ?", [self.written])
            facts = [(number, failed, len(content), zlib.crc32(content)) for number, failed, content in results]
            database.executemany("INSERT INTO results VALUES (?, ?, ?, ?)", facts)
            database.executemany("INSERT INTO unwritten VALUES (?, ?)", [(one.number, one.content) for one in results])
        self.done += len(results)
        self.failed += sum(result.failed for result in results)
        with self._writing():
            while (content := self._unwritten(self.written + 1)) is not None:
                self._file.write(content)
                self.written += 1
            self._file.flush()

    def pin_commit(self, commit: str | None) -> None:
        """Records the model's commit, and refuses to mix the answers of two commits."""
        if self.commit not in (None, commit):
            raise BatchError(
                f"{self._path} is from commit {self.commit} of the model, and the deployment serves {commit}. "
                "Give the model's hub id as --model, and the job starts the commit that it began with"
            )
        with self._database as database:
            database.execute("INSERT OR REPLACE INTO job VALUES (?, ?)", [_COMMIT, json.dumps(commit)])

    def finish(self) -> None:
        """Syncs OUT to disk, and removes the copies of its results from the journal."""
        self.record([])
        assert self._file
        if os.fstat(self._file.fileno()).st_nlink == 0:
            raise BatchError(f"{self._path} was removed or replaced while it was being written")
        with self._writing():
            os.fsync(self._file.fileno())
        self.record([])
        self._database.execute("VACUUM")

    def close(self) -> None:
        if self._file:
            with contextlib.suppress(OSError):  # a flush can fail here only after an error that was reported
                self._file.close()

    def begin(self, job: dict[str, Any], output: Output, newer: dict[str, Any]) -> None:
        """Starts or resumes. The stored job must match `job`, and those keys of `newer` that it has."""
        wanted = {name: json.dumps(value, sort_keys=True) for name, value in (job | newer).items()}
        stored = dict(self._database.execute("SELECT name, value FROM job"))
        commit = json.loads(stored.pop(_COMMIT, "null"))
        differing = [name for name in job | stored if wanted.get(name) != stored.get(name)]
        if not self._path.exists() or (differing and not self._path.stat().st_size):
            with self._database as database:
                for table in ("job", "results", "unwritten"):
                    database.execute(f"DELETE FROM {table}")
                database.executemany("INSERT INTO job VALUES (?, ?)", wanted.items())
        elif differing:
            raise BatchError(f"{self._path} is from a job that differs in: {', '.join(differing)}. {_ADVICE}")
        else:
            self._check_output(output)
        self.done, self.failed = self._database.execute(
            "SELECT count(), ifnull(sum(failed), 0) FROM results"
        ).fetchone()
        self.commit = commit if self.done else None

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise BatchError(f"cannot write to {self._path}: {error.strerror}. {_RESUME_ADVICE}") from None

    def _unwritten(self, number: int) -> bytes | None:
        found = self._database.execute("SELECT content FROM unwritten WHERE number = ?", [number]).fetchone()
        return found[0] if found else None

    def _check_output(self, output: Output) -> None:
        """Verifies and counts the complete results in OUT, and truncates a partly written one."""
        query = "SELECT number, size_bytes, crc32 FROM results ORDER BY number"
        with self._path.open("rb") as file, contextlib.closing(self._database.execute(query)) as results:
            whole_bytes, cut = 0, b""
            for number, size_bytes, crc32 in results:
                if number != self.written + 1:
                    break
                content = file.read(size_bytes)
                if len(content) < size_bytes:
                    cut = content
                    break
                if zlib.crc32(content) != crc32:
                    break
                self.written, whole_bytes = number, whole_bytes + size_bytes
            if file.seek(0, os.SEEK_END) > whole_bytes + len(cut) or (cut and not self._is_partial_result(cut, output)):
                raise BatchError(f"{self._path} has been changed, after its first {self.written} results. {_ADVICE}")
        if cut:
            os.truncate(self._path, whole_bytes)
        with self._database as database:  # after a power cut, OUT can lack results that it had been given
            lost = "number > ? AND number NOT IN (SELECT number FROM unwritten)"
            database.execute(f"DELETE FROM results WHERE {lost}", [self.written])

    def _is_partial_result(self, cut: bytes, output: Output) -> bool:
        if (content := self._unwritten(self.written + 1)) is not None:
            return content.startswith(cut)
        if not self.written and not any(cut.startswith(one[: len(cut)]) for one in output.openings):
            return False
        return cut in output.openings or not cut.endswith(output.ending)  # a complete line here was edited


@contextlib.contextmanager
def open_journal(
    path: Path, job: dict[str, Any], output: Output, newer: dict[str, Any] | None = None
) -> Iterator[Journal]:
    state = Path(f"{path}.resume")
    if str(path) == "-" or (path.exists() and not path.is_file()):
        raise BatchError(f"{path} must be a regular file, so that the job can resume")
    if not path.parent.is_dir():
        raise BatchError(f"{path} cannot be written: there is no folder {path.parent}")
    if path.exists() and path.stat().st_size and not state.exists():
        raise BatchError(f"{path} exists, and no {state.name} shows it to be this job's. {_ADVICE}")
    try:
        with contextlib.closing(sqlite3.connect(state.absolute(), timeout=0)) as database:
            _prepare(database, state)
            with contextlib.closing(journal := Journal(path, database)):
                try:
                    journal.begin(job, output, newer or {})
                    yield journal
                finally:
                    if not path.exists():
                        database.close()
                        state.unlink(missing_ok=True)
    except sqlite3.Error as error:
        if error.sqlite_errorname == "SQLITE_BUSY":
            raise BatchError(f"another `octavo batch` is writing {path}") from None
        advice = f". {_RESUME_ADVICE}" if error.sqlite_errorname.startswith(("SQLITE_FULL", "SQLITE_IOERR")) else ""
        raise BatchError(f"cannot keep the job's state in {state}: {error}{advice}") from None


def _prepare(database: sqlite3.Connection, state: Path) -> None:
    # The lock lasts until the process ends. It also lets SQLite's WAL do without shared memory, which NFS lacks.
    database.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT")
    is_new = not database.execute("SELECT 1 FROM sqlite_master").fetchall()
    [[application]], [[version]] = (database.execute(f"PRAGMA {name}") for name in ("application_id", "user_version"))
    if not is_new and application != _APPLICATION_ID:
        raise BatchError(f"cannot keep the job's state in {state}: it is another program's file")
    if not is_new and version != FORMAT:
        raise BatchError(f"{state} has format {version}, and this release reads format {FORMAT}")
    database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA cache_size = -256")
    if is_new:
        database.executescript(_SCHEMA)

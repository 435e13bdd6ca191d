"""Runs the grammar compiler's processes, off the tokenizer's loop. None is started until a request needs it."""

import contextlib
import queue
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from octavo.protocol import limits
from octavo.protocol.errors import ErrorInfo, RequestError
from octavo.protocol.messages.grammars import TokenBytes
from octavo.protocol.transport.pipes import read_frame, write_frame
from octavo.services.tokenizer.grammar.constraints import GrammarSpec
from octavo.services.tokenizer.vocabulary import Vocabulary


class CompilerPool:
    """Two compiler processes, so that one slow grammar holds up no other."""

    def __init__(self, vocabulary: Vocabulary | None) -> None:
        self.threads = ThreadPoolExecutor(2)
        # It is filled in by the first call of `compile`.
        self.token_bytes = TokenBytes([])
        self._vocabulary = vocabulary
        self._last: tuple[GrammarSpec, int, str] | None = None
        self._idle: queue.LifoQueue[subprocess.Popen[bytes]] = queue.LifoQueue()

    def compile(self, spec: GrammarSpec, vocab_size: int) -> str:
        """Builds and checks a grammar. It blocks, so call it on one of `threads`."""
        if (last := self._last) and last[:2] == (spec, vocab_size):  # as for each further prompt of a request
            return last[2]
        if self._vocabulary and not self.token_bytes.tokens:
            self.token_bytes.tokens = self._vocabulary.all_token_bytes(vocab_size)
        process, frames = self._take()
        assert process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError):
            for frame in (*frames, spec):
                write_frame(process.stdin, frame)
        if (answer := read_frame(process.stdout, str | ErrorInfo)) is None:
            raise _cause_of_death(process, spec)
        self._idle.put(process)
        if isinstance(answer, ErrorInfo):
            raise answer.exception()
        self._last = spec, vocab_size, answer
        return str(answer)

    def _take(self) -> tuple["subprocess.Popen[bytes]", list[object]]:
        """An idle process or a new one, with the frames that it must be sent first."""
        with contextlib.suppress(queue.Empty):
            while (process := self._idle.get_nowait()).poll() is not None:
                process.communicate()
            return process, []
        command = [sys.executable, "-P", "-m", "octavo.services.tokenizer.grammar.compiler"]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE), [self.token_bytes.tokens]


def _cause_of_death(process: "subprocess.Popen[bytes]", spec: GrammarSpec) -> Exception:
    process.communicate()
    if process.returncode == -signal.SIGPROF:
        return RequestError(f"takes longer to compile than the limit of {limits.GRAMMAR_COMPILE_S} s", spec.field)
    if -process.returncode in (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT):
        reason = f"is nested too deeply to compile, or needs over {limits.GRAMMAR_COMPILE_BYTES >> 30} GiB for it"
        return RequestError(reason, spec.field)
    return RuntimeError(f"the grammar compiler exited with status {process.returncode}")

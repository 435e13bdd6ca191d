"""Runs the processes that decode images. None is started until an image needs it."""

import contextlib
import queue
import subprocess
import sys
import threading
import time

from octavo.protocol import limits
from octavo.protocol.errors import ErrorInfo, GenerationError, RequestError
from octavo.protocol.messages.requests import ChatImage
from octavo.protocol.transport.pipes import read_frame, write_frame
from octavo.services.tokenizer.images.messages import Processed, Setup


class ProcessorPool:
    """It has as many processes as there have been threads in `process` at once."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._idle: queue.LifoQueue[subprocess.Popen[bytes]] = queue.LifoQueue()

    def process(self, image: ChatImage) -> Processed:
        """Blocks until the image is ready. A process that dies or hangs fails this image alone."""
        process, frames = self._take()
        assert process.stdin and process.stdout
        began_s, watchdog = time.monotonic(), threading.Timer(limits.IMAGE_PROCESS_S, process.kill)
        watchdog.daemon = True
        watchdog.start()
        with contextlib.suppress(BrokenPipeError):
            for frame in (*frames, image):
                write_frame(process.stdin, frame)
        answer = read_frame(process.stdout, tuple[Processed | None, ErrorInfo | None])
        watchdog.cancel()
        if answer is None:
            process.communicate()
            if time.monotonic() - began_s >= limits.IMAGE_PROCESS_S:
                raise RequestError(f"takes longer to decode than the limit of {limits.IMAGE_PROCESS_S} s")
            raise GenerationError(f"the process that was decoding it exited with status {process.returncode}")
        self._idle.put(process)
        processed: Processed = answer[0]
        if error := answer[1]:
            raise error.exception()
        return processed

    def close(self) -> None:
        while not self._idle.empty():
            self._idle.get().communicate()

    def _take(self) -> tuple["subprocess.Popen[bytes]", list[object]]:
        """An idle process or a new one, with the frames that it must be sent first."""
        with contextlib.suppress(queue.Empty):
            while (process := self._idle.get_nowait()).poll() is not None:
                process.communicate()
            return process, []
        command = [sys.executable, "-P", "-m", "octavo.services.tokenizer.images.process"]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE), [self._setup]

"""A process that decodes images and runs the model's image processor on them.

A decoder may crash on a damaged file, and resizing holds the GIL, so neither runs in the tokenizer. Its input is a
`Setup` and then `ChatImage`s, and it exits when that closes.
"""

import contextlib
import os
import resource
import signal
import sys

from octavo.protocol import limits
from octavo.protocol.errors import ErrorInfo, ServingError
from octavo.protocol.messages.requests import ChatImage
from octavo.protocol.transport.pipes import read_frame, write_frame
from octavo.services.tokenizer.images.messages import Setup
from octavo.services.tokenizer.images.processing import Processor


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    for which, limit in ((resource.RLIMIT_DATA, limits.IMAGE_PROCESS_BYTES), (resource.RLIMIT_CORE, 0)):
        with contextlib.suppress(ValueError, OSError):  # a lower limit is in force
            resource.setrlimit(which, (limit, limit))
    sys.modules["torch"] = None  # type: ignore[assignment]
    # A library that prints must not write into the answers.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    setup, processor = read_frame(sys.stdin.buffer, Setup), None
    while image := read_frame(sys.stdin.buffer, ChatImage):
        try:
            processor = processor or Processor(setup)
            write_frame(answers, (processor.process(image), None))
        except ServingError as error:
            write_frame(answers, (None, error.info()))
        except MemoryError:
            reason = f"needs more memory to process than the limit of {limits.IMAGE_PROCESS_BYTES >> 30} GiB"
            write_frame(answers, (None, ErrorInfo("invalid", reason)))
        except Exception as error:
            write_frame(answers, (None, ErrorInfo("failed", f"{type(error).__name__}: {str(error)[:200]}")))


if __name__ == "__main__":
    main()

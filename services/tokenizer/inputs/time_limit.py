"""Bounds a chat template's running time. Some take quadratic time in a history's length, and Jinja has no time-out."""

import contextlib
import sys
import time
from collections.abc import Iterator
from types import FrameType

from octavo.protocol import limits

# Tracing halves Python's speed, and real templates finish a shorter history within the limit anyway.
_FEWEST_MESSAGES = 1024
# A template reads all its data through these methods of Jinja's sandbox.
_READS = ("getitem", "getattr")


class TemplateTimeout(BaseException):
    """It is no `Exception`, so that nothing takes it for the template's refusal and tries another shape of history."""


@contextlib.contextmanager
def time_limit(messages: int) -> Iterator[None]:
    """Raises `TemplateTimeout` from inside a template that keeps this thread busy for too long."""
    deadline_s, calls, earlier = time.thread_time() + limits.TEMPLATE_TIME_S, 0, sys.gettrace()

    def check(frame: FrameType, *_: object) -> None:
        nonlocal calls
        if (calls := calls + 1) > 1024 and frame.f_code.co_name in _READS:
            calls = 0
            if time.thread_time() > deadline_s:
                raise TemplateTimeout

    sys.settrace(check if messages >= _FEWEST_MESSAGES else earlier)
    try:
        yield
    finally:
        sys.settrace(earlier)

"""The time that a chat template sees. It is the request's own, so that it gets the same prompt when it resumes."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from datetime import datetime, tzinfo
from typing import Self

_time_s: ContextVar[float | None] = ContextVar("time_s", default=None)


class _RequestTime(datetime):
    @classmethod
    def now(cls, tz: tzinfo | None = None) -> Self:
        return super().now(tz) if (time_s := _time_s.get()) is None else cls.fromtimestamp(time_s, tz)


def use_request_time() -> None:
    """Gives `transformers` this clock for `strftime_now`. A template's variables cannot, since they must be data."""
    from transformers.utils import chat_template_utils

    vars(chat_template_utils)["datetime"] = _RequestTime


@contextlib.contextmanager
def rendering_at(time_s: float) -> Iterator[None]:
    earlier = _time_s.set(time_s)
    try:
        yield
    finally:
        _time_s.reset(earlier)

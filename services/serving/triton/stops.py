"""Triton's `stop` input, which ends the open requests that have its id."""

import contextlib
import time
from collections.abc import Callable, Iterator

from octavo.protocol.messages.gateways import StopRequests

# They hear of each stop that this process is asked for, since its request may be open in another.
listeners: list[Callable[[StopRequests], None]] = []
# By model and id: what stops each request, and when it began.
_open: dict[tuple[str, str], dict[Callable[[], None], float]] = {}


@contextlib.contextmanager
def stoppable(model: str, request_id: str, stop: Callable[[], None]) -> Iterator[None]:
    same_id = _open.setdefault(key := (model, request_id), {})
    same_id[stop] = time.monotonic()
    try:
        yield
    finally:
        del same_id[stop]
        if not same_id:
            del _open[key]


def stop_requests(model: str, request_id: str) -> None:
    apply(stop := StopRequests(model, request_id, time.monotonic()))
    for listener in listeners:
        listener(stop)


def apply(message: StopRequests) -> None:
    for stop, began_s in _open.get((message.model, message.request_id), {}).items():
        if began_s <= message.asked_at_s:
            stop()

"""Finds another tokenizer for the requests of one that is lost, and stops a request that kills tokenizers.

A request that was accepted has been through all of the input's processing, and resumes at once. One that was not is
isolated, and so is one that has lost two tokenizers without getting further. If it then loses two more during its own
turns, it fails.
"""

import asyncio
import random
import socket
import time
from collections.abc import Callable

from octavo.protocol.client.tokenizers.link import TokenizerLink
from octavo.protocol.client.tokenizers.open_request import OpenRequest
from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import NOT_RESUMED, ErrorInfo, expired
from octavo.protocol.messages.adapters import ListAdapters
from octavo.protocol.messages.control import AskStatus
from octavo.protocol.messages.pooling import Pool
from octavo.protocol.messages.requests import Generate
from octavo.protocol.messages.resuming import Isolate
from octavo.protocol.time_slices import TimeSlice
from octavo.protocol.transport import codec

# In this time the scheduler frees the lost tokenizer's pages, and one that died with it is noticed too.
_PAUSE_S = 0.05
_POLL_S = 0.25
# An isolated request waits this long for a second tokenizer, so that it cannot take down the last.
_SPARE_WAIT_S = 10.0
_LOSSES_TO_ISOLATE = _LOST_TURNS_TO_FAIL = 2
# Whoever kills tokenizers in turn strikes just as one is back, and so during some innocent request's turn. The second
# turn comes at a random time in this range, so that chance does not hit the same request again.
_SECOND_TURN_S = (0.5, 2.0)
# How long a started request is watched for its next token.
_WATCH_S = 1.0
# This ends a request that kills tokenizers only after its turn.
_MOST_LOSSES = 10
_KILLER = ErrorInfo("failed", "tokenizers kept dying while they handled this request")


class Recovery:
    """Holds the requests that are on no tokenizer."""

    def __init__(
        self,
        links: list[TokenizerLink],
        choose: Callable[[], TokenizerLink],
        fail: Callable[[OpenRequest, ErrorInfo], None],
        settings: Settings,
        scheduler_address: str,
    ) -> None:
        # No tokenizer is restarted while the deployment is stopping.
        self.draining = False
        self._links, self._choose, self._fail = links, choose, fail
        self._settings, self._scheduler_address = settings, scheduler_address
        # Each with the time since when it waits, and why.
        self._waiting: dict[OpenRequest, tuple[float, str]] = {}
        self._timer: asyncio.Handle | None = None
        self._due_s = 0.0  # not every timer of uvloop's can tell it

    def note_loss(self, request: OpenRequest, reason: str) -> None:
        if (progress := request.progress) > request.furthest:
            request.losses, request.lost_turns, request.furthest = 0, 0, progress
        request.losses += not isinstance(request.message, AskStatus | ListAdapters)
        request.lost_turns, request.turn_due_s = request.lost_turns + request.is_isolated, None
        if request.lost_turns >= _LOST_TURNS_TO_FAIL or request.losses >= _MOST_LOSSES:
            self._fail(request, _KILLER)
        else:
            request.rewind()
            self.add(request, reason)

    def note_ready(self) -> None:
        """Call it when a tokenizer is ready. Second turns are drawn again, so that none comes just as it is back."""
        for request in self._waiting:
            request.turn_due_s = None
        self._wake(_PAUSE_S)

    def add(self, request: OpenRequest, reason: str) -> None:
        self._waiting[request] = time.monotonic(), reason
        self._wake(_PAUSE_S)

    def remove(self, request: OpenRequest) -> None:
        self._waiting.pop(request, None)

    def _wake(self, after_s: float) -> None:
        """Has the waiting requests looked at, at the latest after this time."""
        due_s = time.monotonic() + after_s
        if self._waiting and (self._timer is None or due_s < self._due_s):
            if self._timer:
                self._timer.cancel()
            self._timer, self._due_s = asyncio.get_running_loop().call_later(after_s, self._resend), due_s

    def _resend(self) -> None:
        self._timer, time_slice, now_s = None, TimeSlice(), time.monotonic()
        serving = sum(link.info is not None for link in self._links)
        is_hopeless = not serving and (self.draining or not _is_listening(self._scheduler_address))
        lacks_spare = serving < min(len(self._links), 2) and not self.draining
        for request, (since_s, reason) in list(self._waiting.items()):
            isolate, waited_s = _isolation(request), now_s - since_s
            may_go = serving and not (isolate and lacks_spare and waited_s < _SPARE_WAIT_S)
            if (timeout_s := self._timeout_s(request)) and time.time() - request.sent_at_s > timeout_s:
                self._fail(request, expired(timeout_s))
            elif may_go:
                if request.lost_turns and request.turn_due_s is None:
                    request.turn_due_s = now_s + random.SystemRandom().uniform(*_SECOND_TURN_S)
                if now_s >= (request.turn_due_s or 0.0):
                    self._send(request, isolate)
                if time_slice.spent:
                    self._wake(0)
                    return
            elif is_hopeless or (not serving and isinstance(request.message, AskStatus)):
                self._fail(request, ErrorInfo("unavailable", reason))
            elif not serving and waited_s > (limit_s := self._settings.recovery_timeout_s):
                wait = f"{limit_s:g} s (--recovery-timeout-s)"
                self._fail(request, ErrorInfo("unavailable", f"there has been no tokenizer for {wait}"))
        self._wake(_POLL_S)

    def _send(self, request: OpenRequest, isolate: Isolate | None) -> None:
        del self._waiting[request]
        try:
            self._choose().open(request, codec.encode(request.message), isolate)
        except codec.FrameError as error:
            self._fail(request, ErrorInfo("unavailable", f"{NOT_RESUMED}: {error}"))

    def _timeout_s(self, request: OpenRequest) -> float | None:
        if not isinstance(message := request.message, Generate | Pool):
            return None
        options = request.shared.options if request.shared else message.options
        return min(filter(None, (options.timeout_s, self._settings.request_timeout_s)), default=None)


def _isolation(request: OpenRequest) -> Isolate | None:
    if request.origin is None:
        return Isolate(request.id, 0.0) if request.losses else None
    return Isolate(request.id, _WATCH_S) if request.has_started and request.losses >= _LOSSES_TO_ISOLATE else None


def _is_listening(address: str) -> bool:
    """Whether a process has this Unix socket open. While the scheduler does, the deployment has not stopped."""
    try:
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            probe.connect(address.removeprefix("ipc://"))
    except OSError as error:  # a full queue, or a lack of descriptors, says nothing against it
        return not isinstance(error, ConnectionRefusedError | FileNotFoundError)
    return True

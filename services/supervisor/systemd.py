"""Tells systemd how a `Type=notify` service is doing. Elsewhere it does nothing."""

import contextlib
import os
import socket
import time


class Notifier:
    def __init__(self) -> None:
        address = os.environ.get("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        # A third of the limit, so that one late message is not fatal.
        self.interval_s = int(os.environ.get("WATCHDOG_USEC") or 0) / 3e6 or float("inf")
        self._fed_at_s = -float("inf")

    def say(self, **fields: object) -> None:
        if self._address:
            lines = (f"{name}={' '.join(str(value).split())}" for name, value in fields.items())
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender, contextlib.suppress(OSError):
                sender.sendto("\n".join(lines).encode(errors="replace"), socket.MSG_DONTWAIT, self._address)

    def feed_watchdog(self) -> None:
        if self.interval_s < float("inf") and time.monotonic() - self._fed_at_s >= self.interval_s:
            self._fed_at_s = time.monotonic()
            self.say(WATCHDOG=1)

"""`octavo`, at a pseudo-terminal that is its controlling one, so that Ctrl-C is the key and not a signal we send."""

import os
import pty
import re
import subprocess
import sys
import termios
import time
from multiprocessing.connection import wait

from support.servers import OCTAVO

_TAKE_TERMINAL = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"
# A runner that was started in the background ignores SIGINT, and its children would too.
_HEED_INTERRUPTS = "import signal; signal.signal(signal.SIGINT, signal.SIG_DFL); "


class Terminal:
    def __init__(self, *arguments):
        self._master, slave = pty.openpty()
        termios.tcsetwinsize(slave, (24, 200))
        command = [sys.executable, "-S", "-c", _HEED_INTERRUPTS + _TAKE_TERMINAL, *OCTAVO, *map(str, arguments)]
        env = os.environ | {"TERM": "xterm", "INPUTRC": os.devnull, "LC_ALL": "C.UTF-8"}
        self.process = subprocess.Popen(command, stdin=slave, env=env)
        os.close(slave)
        self._unread = b""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._master)

    def type(self, keys):
        os.write(self._master, keys.encode())

    def expect(self, pattern):
        """All that was shown, up to the end of the first match."""
        deadline_s = time.monotonic() + 90
        while not (found := re.search(pattern.encode(), self._unread, re.DOTALL)):
            assert wait([self._master], max(0, deadline_s - time.monotonic())), self._unread[-999:]
            try:
                piece = os.read(self._master, 1 << 16)
            except OSError:
                piece = b""
            assert piece, self._unread[-999:]
            self._unread += piece
        shown, self._unread = self._unread[: found.end()], self._unread[found.end() :]
        return shown.decode(errors="replace").replace("\r\n", "\n")

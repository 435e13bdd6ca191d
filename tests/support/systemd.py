"""Runs the units in deploy/ as systemd would, less the user and the sandbox, against a stand-in notify socket."""

import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import uuid
from collections import defaultdict
from pathlib import Path

from support.servers import wait_until

DEPLOY = Path(__file__).parents[2] / "deploy"
UNITS = DEPLOY / "systemd"
KEY = "sk-from-the-credential"


def read_unit(name):
    """The values of each directive, from the unit or its template and then its drop-ins."""
    directives = defaultdict(list)
    for path in (UNITS / re.sub(r"@\w+", "@", name), *sorted(UNITS.glob(f"{name}.d/*.conf"))):
        for key, value in re.findall(r"^(\w+)=(.*)$", path.read_text(), re.MULTILINE):
            directives[key] = [*directives[key], value] if value else []
    return directives


class Host:
    """A root folder on which Octavo is installed as the docs say, with these changes to the example config."""

    def __init__(self, **changes):
        self.root = Path(tempfile.mkdtemp(dir="/tmp"))  # short enough for sockets
        self.run_dir, self.services = self.root / "var/lib/octavo/run", []
        (etc := self.root / "etc/octavo").mkdir(parents=True)
        (self.root / "opt").mkdir()
        (self.root / "opt/octavo").symlink_to(sys.prefix)
        (etc / "api-key").write_text(KEY + "\n")
        text = (DEPLOY / "octavo.toml").read_text()
        for name, value in changes.items():
            text = re.sub(rf"^{name} = .*", "", text, flags=re.MULTILINE) + f"{name} = {value}\n"
        (etc / "octavo.toml").write_text(text)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for service in self.services:
            service.close()
        shutil.rmtree(self.root)

    def start(self, name):
        self.services.append(Service(self, name))
        return self.services[-1]

    def expand(self, text, name):
        specifiers = {"i": name.partition("@")[2].removesuffix(".service"), "S": "/var/lib", "C": "/var/cache"}
        text = re.sub("%(.)", lambda found: specifiers[found[1]], text)
        return re.sub(r"/(opt|etc|var/lib|var/cache)/octavo", lambda found: f"{self.root}{found[0]}", text)


class Service:
    def __init__(self, host, name):
        unit, folder = read_unit(name), Path(tempfile.mkdtemp(dir=host.root))
        self.said, self._log = [], folder / "log"
        # systemd gives a path, and container managers an abstract name.
        address = f"@{uuid.uuid4().hex}" if "@" in name else str(folder / "notify")
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self._socket.bind(re.sub("^@", "\0", address))
        env = {"PATH": os.defpath, "HOME": str(host.root), "NOTIFY_SOCKET": address, "WATCHDOG_USEC": "1500000"}
        for line in unit["Environment"]:
            env |= dict(pair.split("=", 1) for pair in shlex.split(host.expand(line, name)))
        for line in unit["LoadCredential"]:
            credential, _, source = host.expand(line, name).partition(":")
            shutil.copy(source, folder / credential)
            env["CREDENTIALS_DIRECTORY"] = str(folder)
        [line] = unit["ExecStart"]
        words = [re.sub(r"\$\{(\w+)}", lambda found: env[found[1]], one) for one in host.expand(line, name).split()]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(words, env=env, cwd="/", stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    @property
    def log(self):
        return self._log.read_text()

    def wait_for(self, line, times=1):
        wait_until(lambda: self.said.count(line) >= times or self.process.poll() is not None)
        self._listener.join(0 if self.process.poll() is None else 90)
        assert self.said.count(line) >= times, self.log
        return self

    def beats(self, count):
        """Waits for this many more."""
        return self.wait_for("WATCHDOG=1", self.said.count("WATCHDOG=1") + count)

    @property
    def url(self):
        return wait_until(lambda: re.search(r"STATUS=ready at (\S+)", "\n".join(self.said)))[1]

    def stop(self):
        """As with KillMode=mixed, the main process alone is signalled."""
        self.process.terminate()
        return self.wait_for("STOPPING=1")

    def close(self):
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()
        self._listener.join()
        self._socket.close()
        print(self.log)

    def _listen(self):
        """As under systemd, only the main process is heard."""
        self._socket.settimeout(0.1)
        while True:
            has_ended = self.process.poll() is not None
            try:
                message, [(_, _, sender)], _, _ = self._socket.recvmsg(4096, 64)
            except TimeoutError:
                if has_ended:
                    return
            else:
                if int.from_bytes(sender[:4], sys.byteorder) == self.process.pid:
                    self.said += message.decode().split("\n")

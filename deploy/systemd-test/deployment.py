"""Octavo in the guest, as an operator configures it and as a client on another host calls it."""

import functools
import json
import ssl
import urllib.error
import urllib.request

import manual
from guest import PATIENCE_S, wait_until

SERVICE, TARGET = "octavo.service", "octavo.target"
GATEWAY, TOKENIZER, SCHEDULER = (f"octavo-actor@{role}.service" for role in ("gateway", "tokenizer", "scheduler"))
REPLICA = "octavo-replica@0.service"
PARTS = [SCHEDULER, REPLICA, TOKENIZER, GATEWAY]
PROMPT = [5, 6, 7]
# A stream of this many fake tokens lasts 12 s, which is time to disturb it.
STREAM_TOKENS = 120

_SETTINGS = {"host": "0.0.0.0", "served_model_name": "model", "tls_cert": "tls.crt", "tls_key": "tls.key"}
# Under emulation, a process may need minutes to import its libraries.
_SETTINGS |= {"handshake_timeout_s": PATIENCE_S}
# The longest that the manual allows with the units as they are.
_SETTINGS |= {"drain_timeout_s": 45}
FAKE = {"model": "/srv/bare", "fake_workers": True, "fake_step_ms": 100}
BARE_CONFIG = '{"vocab_size": 1000, "max_position_embeddings": 100000}'

_MAKE_TLS_KEY = """
cd /etc/octavo
openssl req -x509 -newkey ed25519 -nodes -subj /CN=guest -addext subjectAltName=IP:127.0.0.1 \
    -out tls.crt -keyout tls.key
chown root:octavo tls.key && chmod 640 tls.key
"""


def config_text(settings):
    """The example file, with these settings in place of its own."""
    lines = (manual.DEPLOY / "octavo.toml").read_text().splitlines()
    kept = [line for line in lines if line.partition(" = ")[0] not in settings]
    return "\n".join([*kept, *(f"{name} = {json.dumps(value)}" for name, value in settings.items())]) + "\n"


class Deployment:
    def __init__(self, guest):
        self.guest, self._settings, self._since = guest, None, ""
        guest.run(_MAKE_TLS_KEY)
        guest.write("/srv/bare/config.json", BARE_CONFIG)
        self.key = guest.run("cat /etc/octavo/api-key")
        self._tls = ssl.create_default_context(cadata=guest.run("cat /etc/octavo/tls.crt"))

    def configure(self, settings):
        """Stops and disables all of Octavo, and writes its config file."""
        self.guest.run(f"systemctl stop 'octavo*'; systemctl disable --no-reload {SERVICE} {TARGET}")
        self.guest.run("systemctl reset-failed")
        self.guest.write("/etc/octavo/octavo.toml", config_text(_SETTINGS | settings))
        self._settings = settings

    def serve(self, unit, settings=FAKE):
        """Starts the service or the target, unless an earlier check has left it running with these settings."""
        services = PARTS if unit == TARGET else [unit]
        if settings != self._settings or set(self.show(" ".join(services), "ActiveState").split()) != {"active"}:
            self.configure(settings)
            self.guest.run(manual.ENABLE.replace(SERVICE, unit, 1))
        return self

    def show(self, unit, name):
        return self.guest.run(f"systemctl show --value --property {name} {unit}")

    def outcome(self, unit):
        return self.show(unit, "ActiveState"), self.show(unit, "Result")

    def wait_for(self, unit, *states):
        wait_until(lambda: self.show(unit, "ActiveState") in states)

    def wait_for_restart(self, unit, old_pid):
        wait_until(lambda: self.show(unit, "MainPID") not in (old_pid, "0") or self.outcome(unit)[0] == "failed")
        self.wait_for(unit, "active", "failed")
        assert self.outcome(unit) == ("active", "success")

    def reboot(self, command="systemctl reboot"):
        old = self.guest.boot_id()
        self.guest.run(f"systemd-run --on-active=1 --timer-property=AccuracySec=1ms sh -c '{command}'")
        return lambda: self._wait_for_boot(old)

    def _wait_for_boot(self, old):
        self.guest.disconnect()
        wait_until(lambda: self.guest.boot_id() not in (old, ""))
        wait_until(lambda: self.guest.attempt("systemctl is-system-running --wait").stdout)

    def as_service_user(self, arguments):
        """Runs the manual's line for `octavo ps` with another command, in root's clone as an operator would."""
        return self.guest.run("cd /root/octavo; " + manual.PS.replace("octavo ps", arguments))

    def listed(self):
        return {row["name"]: row["state"] for row in json.loads(self.as_service_user("octavo ps --json"))}

    def mark_journal(self):
        self._since = self.guest.run("date +@%s.%6N")

    def journal(self, units="octavo*"):
        """What has been logged since the check began."""
        options = f"--unit '{units}' --no-hostname --since {self._since}"
        return self.guest.attempt(f"journalctl --sync; journalctl {options}").stdout

    def open(self, path, body=None, key=None):
        headers = {"Authorization": f"Bearer {key or self.key}", "Content-Type": "application/json"}
        url = f"https://127.0.0.1:{self.guest.ports[8000]}{path}"
        request = urllib.request.Request(url, body and json.dumps(body).encode(), headers)
        return urllib.request.urlopen(request, timeout=PATIENCE_S, context=self._tls)

    def code(self, path, body=None, key=None):
        """The HTTP status, or None if nothing answers."""
        try:
            with self.open(path, body, key) as response:
                return response.status
        except OSError as error:
            return error.code if isinstance(error, urllib.error.HTTPError) else None

    def call(self, path, body=None):
        with self.open(path, body) as response:
            return json.load(response)

    def actor(self, role):
        return next(one for one in self.call("/status")["actors"] if one["role"] == role)

    def open_requests(self):
        status = self.call("/status")
        return status["running"] + status["waiting"]

    def wait_until_whole(self):
        wait_until(lambda: self.code("/health") == 200 and self.call("/status")["replicas"])
        wait_until(lambda: all(one["state"] == "ready" for one in self.call("/status")["actors"]))

    def open_stream(self, count=STREAM_TOKENS, prompt=PROMPT):
        """Returns after the first token, with a function that reads the rest. That raises if the stream fails."""
        body = {"model": "model", "prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True}
        chunks = _token_chunks(self.open("/v1/completions", body | {"stream": True, "return_token_ids": True}))
        first = next(chunks)
        return lambda: first + [token for chunk in chunks for token in chunk]

    def tokens(self, count, prompt=PROMPT):
        return self.open_stream(count, prompt)()

    @functools.cached_property
    def undisturbed(self):
        """A whole stream of fake tokens. Each is a hash of all before it, so a gap or a repeat shows."""
        return self.tokens(STREAM_TOKENS)

    def assert_serves(self):
        assert self.tokens(3) == self.undisturbed[:3]


class StreamError(Exception):
    pass


def _token_chunks(response):
    with response:
        for line in response:
            if line.startswith(b"data: [DONE]"):
                return
            if line.startswith(b"data: "):
                if "error" in (event := json.loads(line[6:])):
                    raise StreamError(event["error"]["message"])
                yield event["choices"][0]["token_ids"]
    raise ConnectionError("the stream was cut off")

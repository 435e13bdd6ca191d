"""Who may call: the API key and TLS."""

import hmac
import ssl
from pathlib import Path

from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import StartupError

NO_KEY = "the API key is missing or wrong. Send it as `Authorization: Bearer KEY`"
PROBES = frozenset({"/health", "/live", "/healthz", "/ping", "/", "/v2/health/live", "/v2/health/ready"})


class ApiKey:
    def __init__(self, settings: Settings) -> None:
        key = settings.api_key
        if path := settings.api_key_file:
            try:
                key = Path(path).expanduser().read_text(encoding="utf-8-sig").strip()
            except (OSError, UnicodeDecodeError) as error:
                raise StartupError(f"--api-key-file: cannot read {path} as UTF-8 ({type(error).__name__})") from None
        if key is not None and not (key and key.isascii() and key.isprintable() and key == key.strip()):
            raise StartupError("the API key must be one line of printable ASCII, with no space at either end")
        self._key = key and key.encode()

    def __bool__(self) -> bool:
        return bool(self._key)

    def accepts(self, authorization: str, x_api_key: str = "") -> bool:
        """Whether either header holds the key. Anthropic's clients use the second."""
        if not self._key:
            return True
        scheme, _, token = authorization.partition(" ")
        given = (token if scheme.lower() == "bearer" else "", x_api_key)
        return any(hmac.compare_digest(one.strip().encode(errors="replace"), self._key) for one in given)


def tls_context(settings: Settings) -> ssl.SSLContext | None:
    if not settings.tls_cert:
        return None
    for flag, path in (("--tls-cert", settings.tls_cert), ("--tls-key", settings.tls_key or settings.tls_cert)):
        try:
            Path(path).open("rb").close()  # OpenSSL's error would not say which file it could not open
        except OSError as error:
            raise StartupError(f"{flag}: cannot read {path}: {error.strerror}") from None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        # Without a password callback, OpenSSL would prompt for one.
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password=lambda: b"")
    except OSError as error:
        raise StartupError(f"--tls-cert and --tls-key must be a PEM chain and its unencrypted key: {error}") from None
    return context

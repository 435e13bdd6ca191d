"""OpenTelemetry traces. A process imports the modules here only if it has `--otlp-traces-endpoint`."""

import contextlib
from collections.abc import Iterator

from octavo.protocol.errors import StartupError


@contextlib.contextmanager
def importing_extra() -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise StartupError(f"--otlp-traces-endpoint needs the extra [otel] ({error})") from None

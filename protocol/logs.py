"""Log lines, as text or as JSON. No line may hold a prompt, an answer or a key."""

import datetime
import json
import logging
from contextvars import ContextVar
from dataclasses import dataclass

from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import ErrorInfo

# This logs a line for each request.
REQUESTS = logging.getLogger("octavo.requests")
# Some fields repeat a name that a client chose.
_MAX_FIELD_CHARS = 500


@dataclass(slots=True)
class Trace:
    """The ids and the first error of the current task's request, for its log line and for `/metrics`."""

    request_id: str
    # The `id` in the response's body, in an API that has one.
    reply_id: str = ""
    # The kind and the reason of its first error.
    error_kind: str = ""
    error: str = ""
    # Whether the tokenizer has already counted that error.
    counted: bool = False
    # The base model that it went to.
    model: str = ""
    # OpenTelemetry's, if tracing is on.
    trace_id: str = ""

    def fail(self, kind: str, reason: str, counted: bool = False) -> None:
        if not self.error_kind:
            self.error_kind, self.error, self.counted = kind, reason, counted


TRACE: ContextVar[Trace] = ContextVar("trace")


def log_request(message: str, **fields: object) -> None:
    """Logs one request, leaving out the fields that are None."""
    shown = {name: _shortened(value) for name, value in fields.items() if value is not None}
    REQUESTS.info(message, extra={"fields": shown})


def loggable_reason(error: ErrorInfo) -> str:
    """The reason for an error, without any text that could quote the prompt or the answer.

    After a colon, a refusal may have a template's or a compiler's own words, so only the client is told those.
    """
    reason = error.reason.partition(": ")[0] if error.kind == "invalid" else error.reason
    return f"{error.field}: {reason}" if error.field else reason


def _shortened(value: object) -> object:
    if isinstance(value, float):
        return round(value, 4)
    return value[:_MAX_FIELD_CHARS] if isinstance(value, str) else value


class _Label(logging.Filter):
    """Gives each line the model of its process, unless it has one of its own in `extra`."""

    model: str | None = None

    def filter(self, record: logging.LogRecord) -> bool:
        model = record.__dict__["model"] = getattr(record, "model", None) or self.model
        record.__dict__["model_suffix"] = f"[{model}]" if model else ""
        return True


_LABEL = _Label()


def label_lines(model: str | None) -> None:
    """Names a model in all further lines of this process."""
    _LABEL.model = model


class _Json(logging.Formatter):
    def __init__(self, actor: str) -> None:
        super().__init__()
        self._actor = actor

    def format(self, record: logging.LogRecord) -> str:
        when = datetime.datetime.fromtimestamp(record.created, datetime.UTC).isoformat(timespec="milliseconds")
        line = {"time": when, "level": record.levelname.lower(), "actor": self._actor, "message": record.getMessage()}
        if model := getattr(record, "model", None):
            line["model"] = model
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line | getattr(record, "fields", {}))


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = "".join(f" {name}={json.dumps(value)}" for name, value in getattr(record, "fields", {}).items())
        return super().formatMessage(record) + fields


def configure_logging(actor: str, settings: Settings) -> None:
    as_json, handler = settings.log_format == "json", logging.StreamHandler()
    text = _Text(f"%(asctime)s %(levelname)s {actor}%(model_suffix)s: %(message)s", "%H:%M:%S")
    handler.setFormatter(_Json(actor) if as_json else text)
    handler.addFilter(_LABEL)
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(as_json)
    for logger in ("octavo", "__main__"):
        logging.getLogger(logger).setLevel(settings.log_level.upper())
    wanted = as_json or settings.log_level == "debug" if settings.log_requests is None else settings.log_requests
    REQUESTS.disabled = not (wanted and settings.log_level in ("debug", "info"))

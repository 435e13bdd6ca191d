"""Log lines, as text or as JSON. No line may hold a prompt, an answer or a key."""

import datetime
import json
import logging

from octavo.protocol.settings import Settings

# A line for each request. Its fields go in `extra={"fields": ...}`.
REQUESTS = logging.getLogger("octavo.requests")


class _Json(logging.Formatter):
    def __init__(self, actor: str) -> None:
        super().__init__()
        self._actor = actor

    def format(self, record: logging.LogRecord) -> str:
        when = datetime.datetime.fromtimestamp(record.created, datetime.UTC).isoformat(timespec="milliseconds")
        line = {"time": when, "level": record.levelname.lower(), "actor": self._actor, "message": record.getMessage()}
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line | getattr(record, "fields", {}))


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = "".join(f" {name}={json.dumps(value)}" for name, value in getattr(record, "fields", {}).items())
        return super().formatMessage(record) + fields


def configure_logging(actor: str, settings: Settings) -> None:
    as_json, handler = settings.log_format == "json", logging.StreamHandler()
    text = _Text(f"%(asctime)s %(levelname)s {actor}: %(message)s", "%H:%M:%S")
    handler.setFormatter(_Json(actor) if as_json else text)
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(as_json)
    for logger in ("octavo", "__main__"):
        logging.getLogger(logger).setLevel(settings.log_level.upper())
    REQUESTS.disabled = not (as_json or settings.log_level == "debug")

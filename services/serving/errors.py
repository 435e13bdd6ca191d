"""The status code that goes with each error, in an HTTP response or in a batch's output."""

import logging

from octavo.protocol.errors import TOO_MANY_CHARS, GenerationError, RequestError, ServingError

log = logging.getLogger(__name__)
_STATUSES = {"invalid": 400, "unknown": 404, "overloaded": 429, "unavailable": 503, "failed": 500, "expired": 504}


class StatusError(RequestError):
    """A refusal that has the same status in every API."""

    def __init__(self, reason: str, status: int, headers: dict[str, str] | None = None) -> None:
        super().__init__(reason)
        self.status, self.headers = status, headers or {}


class MissingError(StatusError):
    """A stored response or item is not there. Clients tell such cases apart by `code`."""

    def __init__(self, reason: str, status: int, code: str, field: str = "") -> None:
        super().__init__(reason, status)
        self.code, self.field = code, field


def status_code(error: ServingError) -> int:
    return error.status if isinstance(error, StatusError) else _STATUSES[error.kind]


def is_context_overflow(error: ServingError) -> bool:
    """Whether a shorter prompt would mend the request. An agent then compacts its history."""
    return bool(error.prompt_tokens) or TOO_MANY_CHARS in error.reason


def check_body_size(size_bytes: int, max_bytes: int) -> None:
    if size_bytes > max_bytes:
        raise StatusError(f"the body is larger than the limit of {max_bytes} bytes", 413)


def as_serving_error(error: Exception) -> ServingError:
    """Logs an unexpected exception, and tells the client no more than its type."""
    if isinstance(error, ServingError):
        return error
    log.error("a request failed with an internal error", exc_info=error)
    return GenerationError(f"internal error: {type(error).__name__}")

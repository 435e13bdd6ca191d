"""The errors that users see, and the form in which one crosses the wire."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import ClassVar, Literal

import msgspec

Kind = Literal["invalid", "unknown", "overloaded", "unavailable", "failed", "expired"]
STOPPING = "the server is stopping"
NOT_RESUMED = "the request's tokenizer was lost, and it cannot be resumed"
# This ends the refusal of a long prompt. An API that has no such option removes it.
TRUNCATION_HINT = ". truncate_prompt_tokens can cut it"
# This is in the refusal of a prompt that is too long even to tokenize, and so has no `prompt_tokens`.
TOO_MANY_CHARS = "characters, and at most"


class ErrorInfo(msgspec.Struct, frozen=True):
    """A `ServingError`, as a message carries it."""

    kind: Kind
    reason: str
    field: str = ""
    prompt_tokens: int = 0

    def exception(self) -> "ServingError":
        return _CLASSES[self.kind](self.reason, self.field, self.prompt_tokens)


class OctavoError(Exception):
    """The base of every error that Octavo raises."""


class StartupError(OctavoError):
    """A deployment could not start."""


class RefusedError(StartupError):
    """The scheduler has refused this host's key or model, so retrying is of no use."""

    exit_status: ClassVar[int] = 78  # EX_CONFIG


class DeploymentNotFoundError(OctavoError):
    """No running deployment has that name."""


class ServingError(OctavoError):
    """A request ended without an answer. `field` names the part of it that is at fault, if one is.

    `prompt_tokens` is set when a limit of length is the cause.
    """

    kind: ClassVar[Kind]

    def __init__(self, reason: str, field: str = "", prompt_tokens: int = 0) -> None:
        super().__init__(reason, field)
        self.reason, self.field, self.prompt_tokens = reason, field, prompt_tokens

    def __str__(self) -> str:
        return f"{self.field}: {self.reason}" if self.field else self.reason

    def info(self) -> ErrorInfo:
        return ErrorInfo(self.kind, self.reason, self.field, self.prompt_tokens)

    def with_field_names(self, names: dict[str, str]) -> "ServingError":
        """The same error, with the field named as the caller's API names it."""
        return type(self)(self.reason, names.get(self.field, self.field), self.prompt_tokens)


class RequestError(ServingError, ValueError):
    """The request is invalid, and would be refused again."""

    kind: ClassVar[Kind] = "invalid"


class UnknownModelError(RequestError):
    """No model or adapter has that name."""

    kind = "unknown"


class OverloadedError(ServingError):
    """The queue is full. Try again shortly."""

    kind = "overloaded"


class UnavailableError(ServingError):
    """The deployment is starting, stopping or gone."""

    kind = "unavailable"


class GenerationError(ServingError):
    """The engine failed while it ran this request."""

    kind = "failed"


class DeadlineError(ServingError):
    """The request ran out of time."""

    kind = "expired"


_CLASSES = {cls.kind: cls for cls in ServingError.__subclasses__()} | {UnknownModelError.kind: UnknownModelError}


def expired(timeout_s: float) -> ErrorInfo:
    return ErrorInfo("expired", f"the request did not finish within its time limit of {timeout_s:g} s")


def blame_field(error: msgspec.ValidationError) -> RequestError:
    """Turns msgspec's "reason - at `$.path`" into an error that names the field."""
    reason, _, path = str(error).partition(" - at `")
    field = path.rpartition("$")[2].strip(".`").removesuffix("[...]")
    if missing := re.fullmatch(r"Object missing required field `(\w+)`", reason):
        return RequestError("is required", f"{field}.{missing[1]}".lstrip("."))
    return RequestError(reason[:1].lower() + reason[1:], field)


@contextlib.contextmanager
def writing(path: str | os.PathLike[str], error_class: type[OctavoError] = StartupError) -> Iterator[None]:
    """Adds the path to a write error, since the error for a full disk does not name it."""
    try:
        yield
    except OSError as error:
        raise error_class(f"cannot write to {path}: {error.strerror or error}") from None


@contextlib.contextmanager
def field_names(names: dict[str, str]) -> Iterator[None]:
    """Gives the field of any `ServingError` from the block the name that it has in the caller's API."""
    try:
        yield
    except ServingError as error:
        raise error.with_field_names(names) from None


@contextlib.contextmanager
def indexed_field_names(names: dict[str, str]) -> Iterator[None]:
    """As `field_names`, and it renames `input[3]` as it does `input`."""
    try:
        yield
    except ServingError as error:
        name, bracket, index = error.field.partition("[")
        raise error.with_field_names({error.field: names.get(name, name) + bracket + index}) from None


def fits_in_64_bits(value: int) -> bool:
    return -(2**63) <= value < 2**64


def check_integer(value: int, field: str) -> None:
    if not fits_in_64_bits(value):
        raise RequestError("holds an integer that does not fit in 64 bits", field)

"""The policy for fields. One that can change the answer is honoured or refused by name, and a hint is accepted.

Agents add hints with every release, so an unknown field is taken for one, and its name is logged once.
"""

import logging
import re
from typing import ClassVar, Self

import msgspec

from octavo.protocol import limits
from octavo.protocol.conversion import parse, without_nulls
from octavo.protocol.errors import RequestError

log = logging.getLogger(__name__)
_logged: set[str] = set()
_INDEX = re.compile(r"\[\d+\]")
# Chat completions keep calls in these fields of a message. Taken for hints, they would be lost from the history.
CHAT_CALL_FIELDS = frozenset({"tool_calls", "function_call"})


class Fields(msgspec.Struct, kw_only=True):
    """One object in a request. Its struct's fields are those that are honoured."""

    hints: ClassVar[frozenset[str]] = frozenset()
    # These are refused unless they are empty or false.
    unsupported: ClassVar[frozenset[str]] = frozenset()

    @classmethod
    def read(cls, given: object, path: str = "") -> Self:
        """Checks the object that the request holds at `path`."""
        if not isinstance(given, dict):
            raise RequestError("must be an object", path)
        fields, prefix = without_nulls(given), f"{path}." if path else ""
        for name in fields.keys() - cls.__struct_fields__ - cls.hints:
            if name not in cls.unsupported:
                log_ignored("the unknown field", prefix + name)
            elif fields[name]:
                raise RequestError("is not supported", prefix + name)
        try:
            return parse(fields, cls)
        except RequestError as error:
            raise RequestError(error.reason, prefix + error.field) from None


def log_ignored(what: str, name: str) -> None:
    """Logs a name the first time that it is ignored."""
    if len(_logged) < limits.LOGGED_NAMES and (name := _INDEX.sub("[]", name[: limits.NAME_CHARS])) not in _logged:
        _logged.add(name)
        log.warning("ignoring %s %r, in this request and in later ones", what, name)


def unsupported_type(kind: object, path: str) -> RequestError:
    return RequestError(f"is not supported: {str(kind)[: limits.NAME_CHARS]!r}", f"{path}.type")


def skip_hosted_tool(kind: object, path: str, unsupported: tuple[str, ...]) -> None:
    """Leaves out a tool that the vendor's servers would run, since agents list some unasked.

    `unsupported` has the beginnings of the types that a caller counts on, such as one that searches its own files.
    """
    if not isinstance(kind, str) or kind.startswith(unsupported):
        raise unsupported_type(kind, path)
    log_ignored("the hosted tool", kind)

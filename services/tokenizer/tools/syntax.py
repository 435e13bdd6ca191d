"""The terms in which a family's format is described. The parser and the grammar both follow from a description.

A description is the markup as the family's template writes it, with NAME, ARGUMENTS, KEY and VALUE in place of what
varies. A line break in it stands for white space that the model may leave out.
"""

import re
from dataclasses import dataclass
from functools import cached_property

# What a tokenizer may hold as one token. DeepSeek's tags hold a token, and are not tokens themselves.
_MARKERS = (re.compile(r"<[^<>\s]+>|\[[A-Z_/]+\]"), re.compile("\uff5c\\w+\uff5c"))
# The characters of a key that stands in a tag, and of a key that stands in no quotes.
TAG_KEY, BARE_KEY = r'[^<>"\n]', r"""[^<>\[\]{}"',:=\n]"""


def words(markup: str) -> list[str]:
    """The parts of some markup between which white space may come."""
    return [word for word in markup.split("\n") if word]


def markers_in(*markup: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(found for pattern in _MARKERS for text in markup for found in pattern.findall(text)))


@dataclass(frozen=True)
class Tag:
    """The markup of one argument, in its parts. `padding` surrounds the value, and is no part of it."""

    before_key: str
    after_key: str
    padding: str
    closer: str

    @classmethod
    def of(cls, markup: str) -> "Tag":
        before_key, after_key, closer = re.split("KEY|VALUE", markup)
        return cls(before_key, after_key.rstrip("\n"), "\n" * after_key.endswith("\n"), closer.strip("\n"))


@dataclass(frozen=True)
class ArgumentSyntax:
    """How a call's arguments are written. With nothing set, they are a JSON object."""

    # Each argument stands in tags: a string as it is, and any other value as JSON.
    tag: str = ""
    # The tags of a value that is no string, if they differ.
    json_tag: str = ""
    # An object whose keys have no quotes, and whose strings stand as they are between two of these.
    quote: str = ""
    # Python's keyword arguments, in their parentheses.
    python: bool = False

    @cached_property
    def tags(self) -> list[Tag]:
        return [Tag.of(markup) for markup in (self.tag, self.json_tag) if markup]


JSON = ArgumentSyntax()


@dataclass(frozen=True)
class ToolCallFormat:
    """One family's syntax for tool calls: `opener`, `before`, calls with `between` them, `after` and `closer`."""

    opener: str
    call: str
    closer: str = ""
    arguments: ArgumentSyntax = JSON
    before: str = ""
    # Without this, each call has an opener and a closer of its own.
    between: str | None = None
    after: str = ""
    parallel: bool = True
    # Whether a call to one of the request's tools may leave out the opener. A JSON call must then begin the answer.
    bare: bool = False
    # Whether calls are messages of their own, in a `ChannelFormat`.
    in_messages: bool = False
    # This may follow a call's name, with an id.
    id_marker: str = ""
    # Whether the template takes only ids of nine letters and digits.
    short_ids: bool = False
    # Whether an id is `functions.NAME:NUMBER`, and stands in the call in place of the name.
    named_ids: bool = False
    # The tokens that end a turn. A checkpoint's own list of them may lack some.
    stops: tuple[str, ...] = ()

    @cached_property
    def parts(self) -> list[str]:
        """A call's markup before its name, before its arguments, and after them."""
        return re.split("NAME|ARGUMENTS", self.call)

    @property
    def separator(self) -> str:
        """All the markup between two calls."""
        if self.between is not None:
            return self.between
        return self.after + self.closer + "\n" * bool(self.closer) + self.opener + self.before

    @property
    def is_json(self) -> bool:
        """Whether a call is a JSON object that holds its name."""
        return self.call.startswith("{")

    @cached_property
    def openers(self) -> tuple[str, ...]:
        """What may begin the calls in the middle of a text."""
        return tuple(filter(None, (self.opener, self.parts[0] if self.bare and not self.is_json else "")))

    @cached_property
    def markers(self) -> tuple[str, ...]:
        own = self.arguments
        return markers_in(self.opener, self.call, self.closer, self.id_marker, own.tag, own.json_tag, own.quote)


@dataclass(frozen=True)
class ReasoningFormat:
    """The markers of the reasoning that may begin an answer."""

    opener: str
    closer: str
    # Whether the prompt has already opened it.
    begun: bool = False
    # Whether the prompt ends in the middle of its text, so that white space at the start counts.
    has_text: bool = False

    @property
    def markers(self) -> tuple[str, ...]:
        return markers_in(self.opener, self.closer)


@dataclass(frozen=True)
class ChannelFormat:
    """An answer that is a series of messages, each with a header that says whom it is for, as in Harmony."""

    # What ends a message that is not the last, what begins the next, and what ends its header.
    end: str
    start: str
    body: str
    # The headers of reasoning, of text that comes before a call, and of the final answer.
    reasoning: str
    preamble: str
    final: str
    # The headers of a call.
    calls: tuple[str, ...]
    # These may end the header of a call or of the final answer.
    content_types: tuple[str, ...] = ()
    # The tokens that end the last message.
    stops: tuple[str, ...] = ()
    # The header of the message that the prompt has already begun, if it has.
    begun: str | None = None

    @cached_property
    def markers(self) -> tuple[str, ...]:
        return markers_in(self.end, self.start, self.body, self.reasoning, *self.content_types)

"""Parses a chat's output, as it streams, into reasoning, content and tool calls."""

import bisect
import re
from array import array
from typing import NamedTuple

from octavo.protocol.messages.requests import ToolCallDelta
from octavo.services.tokenizer.tools.calls import NAME, CallParser
from octavo.services.tokenizer.tools.definitions import NAME_CHAR, AllowedTools
from octavo.services.tokenizer.tools.reader import SPACE, Reader, Waits, discard
from octavo.services.tokenizer.tools.syntax import ChannelFormat, ReasoningFormat, markers_in

_RECIPIENT = "to="
_HEADER_FIELD = re.compile(f"(?:<[^<>]+>|{_RECIPIENT}){NAME_CHAR}+")


class OutputFormat(NamedTuple):
    """What an answer may hold besides its content."""

    reasoning: ReasoningFormat | ChannelFormat | None = None
    calls: AllowedTools | None = None

    @property
    def markers(self) -> list[str]:
        reasoning, calls = self
        return [*(reasoning.markers if reasoning else ()), *(calls.format.markers if calls else ())]


class Parts(NamedTuple):
    content: str
    reasoning: str
    calls: list[ToolCallDelta]


class _Text:
    """The content or the reasoning. White space at its end is held back, since it may belong to some markup."""

    def __init__(self) -> None:
        self.is_empty = True
        self._pieces: list[str] = []
        self._space: list[str] = []

    def add(self, text: str) -> None:
        if stripped := text.rstrip():
            self.write(stripped)
        if len(stripped) < len(text):
            self._space.append(text[len(stripped) :])

    def write(self, text: str = "") -> None:
        """Adds text, and holds nothing back."""
        if self._space:
            self._pieces += self._space
            self._space.clear()
        if text:
            self._pieces.append(text)
            self.is_empty = False

    def drop_space(self) -> None:
        self._space.clear()

    def begin_message(self) -> None:
        self._space = [] if self.is_empty else ["\n"]

    def take(self) -> str:
        if not self._pieces:
            return ""
        text, self._pieces = "".join(self._pieces), []
        return text


class OutputParser:
    """Parses one choice. With `plain_content`, an answer that does not begin with a tool call has none."""

    def __init__(self, form: OutputFormat, plain_content: bool = False) -> None:
        (reasoning, tools), self._reader, self._plain_content = form, Reader(), plain_content
        self._calls = tools and CallParser(self._reader, tools, plain_content or tools.enforced_by is not None)
        self._content, self._reasoning = _Text(), _Text()
        # In characters: where each token begins, and where each stretch of reasoning begins and ends.
        self._token_starts = array("Q", [0] if reasoning else [])
        self._thoughts: list[tuple[int, int]] = []
        self._parsing = self._messages(reasoning) if isinstance(reasoning, ChannelFormat) else self._parse(reasoning)

    @property
    def calls_made(self) -> int:
        return self._calls.made if self._calls else 0

    @property
    def reasoning_tokens(self) -> int:
        """How many of the tokens from `count_tokens` were reasoning or its markup. It is known at the end."""
        starts = self._token_starts
        return sum(bisect.bisect_left(starts, end) - bisect.bisect_left(starts, start) for start, end in self._thoughts)

    def count_tokens(self, texts: list[str]) -> None:
        """Notes each token's share of the text that is fed."""
        if starts := self._token_starts:
            for text in texts:
                starts.append(starts[-1] + len(text))

    def feed(self, text: str, ended: bool = False, cut: bool = False) -> Parts:
        self._reader.feed(text, ended, cut)
        next(self._parsing, None)
        return Parts(self._content.take(), self._reasoning.take(), self._calls.take_deltas() if self._calls else [])

    def _parse(self, reasoning: ReasoningFormat | None) -> Waits[None]:
        if reasoning and ((yield from self._opens(reasoning)) or reasoning.begun):
            if not reasoning.has_text:
                yield from self._reader.stream(SPACE, discard)
            if not (yield from self._think(reasoning.closer)):
                return
            yield from self._reader.stream(SPACE, discard)
        yield from self._answer()

    def _opens(self, reasoning: ReasoningFormat) -> Waits[bool]:
        """Takes the opener of reasoning, if it is there. Its first character alone is only text."""
        reader = self._reader
        if (yield from reader.take(reasoning.opener)) and len(reader.since(0).lstrip()) > 1:
            return True
        reader.rewind(0)
        return False

    def _think(self, closer: str) -> Waits[bool]:
        """Parses reasoning, and returns whether it closed.

        A call inside it is a draft, unless the turn ends with it. That is known only later, so it is held back.
        """
        reader, calls = self._reader, self._calls
        openers = calls.form.openers if calls and not calls.enforced else ()
        while (marker := (yield from reader.until((closer, *openers), self._reasoning.add))) in openers and calls:
            start = reader.position
            if not (yield from calls.sees_call()):
                self._reasoning.add((yield from reader.take_here(marker)))
            elif (yield from reader.until((closer,), discard)):
                self._reasoning.add(reader.since(start))
            else:
                reader.rewind(start)
                self._thoughts.append((0, (yield from self._last_calls(calls))))
                return False
        yield from reader.take_here(closer)
        self._thoughts.append((0, reader.position))
        return bool(marker)

    def _last_calls(self, calls: CallParser) -> Waits[int]:
        """Parses the end of reasoning that never closed, all of which has come. Returns where the calls begin."""
        reader = self._reader
        while True:
            start, leftover = reader.position, ""
            while not leftover and (yield from reader.sees(*calls.form.openers)):
                leftover = yield from calls.section()
            is_last = not leftover and (yield from reader.is_over())
            if is_last and not reader.cut:
                return start
            calls.forget()
            if is_last:
                return reader.position
            has_more = yield from reader.until(calls.form.openers, discard)
            self._reasoning.add(reader.since(start))
            if not has_more:
                return reader.position

    def _answer(self, ends: tuple[str, ...] = ()) -> Waits[str]:
        """Parses content and the calls in it, up to one of `ends`, which it returns."""
        reader, content = self._reader, self._content
        calls = self._calls if self._calls and self._calls.form.opener else None
        if calls and (yield from calls.sees_bare_json()):
            yield from self._section(calls)
        elif self._plain_content and not (calls and (yield from reader.sees(calls.form.opener))):
            calls, ends = None, ()
        if calls is None:
            return (yield from reader.until(ends, content.write))
        while (marker := (yield from reader.until((*calls.form.openers, *ends), content.add))) in calls.form.openers:
            yield from self._section(calls)
        if not (marker or calls.made or calls.tools.required):
            # A limit may have cut an opener short. Its first character alone is only text.
            unread = yield from reader.peek(2)
            if len(unread) < 2:
                content.write(unread)
        return marker

    def _section(self, calls: CallParser) -> Waits[None]:
        made = calls.made
        leftover = yield from calls.section()
        if calls.made > made or not leftover:
            self._content.drop_space()
        self._content.add(leftover)
        if self._content.is_empty:
            yield from self._reader.stream(SPACE, discard)

    def _messages(self, form: ChannelFormat) -> Waits[None]:
        """Parses an answer that is a series of messages."""
        reader, calls, header = self._reader, self._calls, form.begun
        ends = (form.end, *markers_in(form.start))
        own_fields = {one.strip() for one in (form.reasoning, form.preamble, form.final)}
        while True:
            start = reader.position
            fields = _HEADER_FIELD.findall((yield from self._header(form)) if header is None else header)
            recipient = next((one for one in fields if one.startswith(_RECIPIENT) and one not in own_fields), "")
            # A message to a tool that the request did not offer is no answer.
            is_thought = calls is None if recipient else form.reasoning.strip() in fields
            if is_thought:
                self._reasoning.begin_message()
                marker = yield from reader.until(ends, self._reasoning.add)
            elif recipient and calls and not calls.form.opener:
                yield from calls.addressed(recipient.removeprefix(_RECIPIENT), ends)
                marker = yield from reader.until(ends, discard)
            else:
                self._content.begin_message()
                marker = yield from self._answer(ends)
            yield from reader.take_here(form.end)
            if is_thought:
                self._thoughts.append((start, reader.position))
            if not marker:
                return
            header = None

    def _header(self, form: ChannelFormat) -> Waits[str]:
        """Takes a message's header, whose fields may come in any order. Text without one is a body."""
        reader, start = self._reader, self._reader.position
        leaders = (*(marker for marker in form.markers if marker != form.end), _RECIPIENT)
        while (leader := (yield from reader.take(*leaders))) != form.body:
            if leader:
                yield from reader.run(NAME)
                continue
            # A word of its own, such as `json`, belongs to the header only if more of the header follows.
            before = reader.position
            yield from reader.stream(SPACE, discard)
            word = yield from reader.run(NAME)
            if before > start and (yield from reader.is_cut_here()):
                break
            if not (before > start and word and (yield from reader.sees(*leaders))):
                reader.rewind(before)
                break
        return reader.since(start)

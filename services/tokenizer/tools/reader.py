"""Reads text that is still arriving.

Each method is a generator that yields whenever it cannot decide without more text. So how the text is cut up makes no
difference to a parser that is built from them. None copies or scans old text again, so the time is linear.
"""

import functools
import io
import re
from collections.abc import Callable, Generator
from typing import TypeVar

from octavo.services.tokenizer.tools.syntax import words

T = TypeVar("T")
Waits = Generator[None, None, T]
Sink = Callable[[str], object]

SPACE = re.compile(r"\s*")


def discard(text: str) -> None:
    """The sink for text that is not wanted."""


class Reader:
    def __init__(self) -> None:
        # `cut` is for text that a limit ended, perhaps inside some markup.
        self.ended = self.cut = False
        self._all = io.StringIO(newline="")
        # The end of the text, where it begins in the whole, and how far it has been read.
        self._text, self._start, self._at = "", 0, 0

    def feed(self, text: str, ended: bool, cut: bool) -> None:
        self._all.write(text)
        self._text, self._start, self._at = self._text[self._at :] + text, self._start + self._at, 0
        self.ended, self.cut = ended, cut

    @property
    def position(self) -> int:
        return self._start + self._at

    def rewind(self, position: int) -> None:
        if position < self._start:
            self._text, self._start = self._slice(position, self._start) + self._text, position
        self._at = position - self._start

    def since(self, position: int) -> str:
        return self._slice(position, self.position)

    def _slice(self, start: int, stop: int) -> str:
        self._all.seek(start)
        text = self._all.read(stop - start)
        self._all.seek(0, io.SEEK_END)
        return text

    def peek(self, count: int = 1) -> Waits[str]:
        """The next characters, which are fewer only at the end."""
        while len(self._text) - self._at < count and not self.ended:
            yield
        return self._text[self._at : self._at + count]

    def read(self, count: int = 1) -> Waits[str]:
        text = yield from self.peek(count)
        self._at += len(text)
        return text

    def stream(self, pattern: re.Pattern[str], sink: Sink) -> Waits[None]:
        """Passes on the longest run of the characters that the pattern repeats."""
        while True:
            if (found := pattern.match(self._text, self._at)) and found[0]:
                self._at = found.end()
                sink(found[0])
            if self._at < len(self._text) or self.ended:
                return
            yield

    def run(self, pattern: re.Pattern[str]) -> Waits[str]:
        pieces: list[str] = []
        yield from self.stream(pattern, pieces.append)
        return "".join(pieces)

    def take_here(self, *options: str) -> Waits[str]:
        """Takes the first of the options that comes next, or nothing. One that was cut short counts."""
        for word in filter(None, options):
            while (next_up := self._text[self._at : self._at + len(word)]) != word and word.startswith(next_up):
                if self.ended:
                    break
                yield
            if next_up == word or (self.cut and next_up and word.startswith(next_up)):
                self._at += len(next_up)
                return word
        return ""

    def take(self, *options: str) -> Waits[str]:
        """Takes white space and one of the options, or nothing."""
        if not any(options):
            return ""
        start = self.position
        yield from self.stream(SPACE, discard)
        if not (word := (yield from self.take_here(*options))):
            self.rewind(start)
        return word

    def take_markup(self, markup: str) -> Waits[bool]:
        """Takes all of a description's markup, or nothing. Markup that was cut short counts."""
        start = self.position
        for place, word in enumerate(words(markup)):
            if not ((yield from self.take(word)) or (place and (yield from self.is_cut_here()))):
                self.rewind(start)
                return False
        return True

    def sees(self, *options: str) -> Waits[bool]:
        start = self.position
        found = yield from self.take(*options)
        self.rewind(start)
        return bool(found)

    def is_over(self) -> Waits[bool]:
        """Whether only white space is left."""
        start = self.position
        yield from self.stream(SPACE, discard)
        is_over = self._at == len(self._text)
        self.rewind(start)
        return is_over

    def is_cut_here(self) -> Waits[bool]:
        """Whether a limit ended the text after some white space, which is then taken."""
        if (yield from self.is_over()) and self.cut:
            self._at = len(self._text)
            return True
        return False

    def until(self, markers: tuple[str, ...], sink: Sink) -> Waits[str]:
        """Passes on all before the first of the markers, and returns that marker without taking it.

        At the end it returns "". What may have been the start of a marker is left unread if the text was cut.
        """
        whole, or_start = _patterns(markers)
        while True:
            text, at = self._text, self._at
            found = (whole if self.ended and not self.cut else or_start).search(text, at)
            self._at = stop = found.start() if found else len(text)
            if stop > at:
                sink(text[at:stop])
            if found and found[0] in markers:
                return found[0]
            if self.ended:
                return ""
            yield

    def skip_to(self, markers: tuple[str, ...]) -> Waits[None]:
        if not (yield from self.until(markers, discard)):
            self._at = len(self._text)


@functools.cache
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """A pattern for any of the markers, and one that also matches the start of a marker at the end of the text."""
    whole = [re.escape(one) for one in markers] or [r"\Z."]
    starts = [rf"{re.escape(one[:end])}\Z" for one in markers for end in range(1, len(one))]
    return re.compile("|".join(whole)), re.compile("|".join(whole + starts))

"""Finds stop strings in text that arrives in pieces. How the text is cut up makes no difference."""

import bisect


class StopMatcher:
    """Matches one choice's stop strings. With `keep`, the text includes the stop string, so none is held back."""

    def __init__(self, stops: list[str], keep: bool = False) -> None:
        self._stops, self._keep = tuple(sorted(stops)), keep
        self._held = ""
        self.matched = ""

    def feed(self, text: str, may_stop: bool = True) -> tuple[str, bool]:
        """Returns the text that is now safe to send, and whether a stop string ended it."""
        old_chars, text = len(self._held), self._held + text
        if may_stop:
            for end in range(old_chars + 1, len(text) + 1):
                if text.endswith(self._stops, 0, end):
                    self.matched = max((stop for stop in self._stops if text.endswith(stop, 0, end)), key=len)
                    self._held = ""
                    return text[old_chars:end] if self._keep else text[: end - len(self.matched)], True
        # A character that is passed over here is never looked at again, so the work is in proportion to the text.
        safe_chars = 0
        while safe_chars < len(text) and not self._begins_a_stop(text[safe_chars:]):
            safe_chars += 1
        self._held = text[safe_chars:]
        return text[old_chars:] if self._keep else text[:safe_chars], False

    def _begins_a_stop(self, text: str) -> bool:
        """Whether a longer stop string starts with `text`. If any does, so does the next in sorted order."""
        place = bisect.bisect_right(self._stops, text)
        return place < len(self._stops) and self._stops[place].startswith(text)

    def flush(self) -> str:
        """Returns the text that was held back as the possible start of a stop string."""
        held, self._held = self._held, ""
        return "" if self._keep else held

"""Finds stop strings in text that arrives in pieces. How the text is cut up makes no difference."""


class StopMatcher:
    """With `keep`, the text ends after the stop string, so nothing need be held back."""

    def __init__(self, stops: list[str], keep: bool = False) -> None:
        self._stops, self._keep = stops, keep
        self._held = ""

    def feed(self, text: str, may_stop: bool = True) -> tuple[str, bool]:
        """Returns the text that is now safe to send, and whether a stop string ended it."""
        old_chars, text = len(self._held), self._held + text
        matches = []
        if may_stop:
            for stop in self._stops:
                if (start := text.find(stop, max(old_chars - len(stop) + 1, 0))) >= 0:
                    matches.append((start + len(stop), start))
        if matches:
            self._held = ""
            end, start = min(matches)
            return text[old_chars:end] if self._keep else text[:start], True
        safe_chars = min((start_of_prefix(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe_chars:]
        return text[old_chars:] if self._keep else text[:safe_chars], False

    def flush(self) -> str:
        """What was held back as the possible start of a stop string, and came to nothing."""
        held, self._held = self._held, ""
        return "" if self._keep else held


def start_of_prefix(text: str, stop: str) -> int:
    """Where the longest ending of `text` that could grow into `stop` begins."""
    start = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)

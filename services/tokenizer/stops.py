"""Finds stop strings in text that arrives in pieces. How the text is cut up makes no difference."""


class StopMatcher:
    def __init__(self, stops: list[str]) -> None:
        self._stops = stops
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
            return text[: min(matches)[1]], True
        safe_chars = min((_start_of_prefix(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe_chars:]
        return text[:safe_chars], False

    def flush(self) -> str:
        """What was held back as the possible start of a stop string, and came to nothing."""
        held, self._held = self._held, ""
        return held


def _start_of_prefix(text: str, stop: str) -> int:
    """Where the longest ending of `text` that could grow into `stop` begins."""
    start = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)

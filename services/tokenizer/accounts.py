"""Times and counts each request, for `/metrics` and for its line in the log."""

from octavo.protocol.figures import Figures
from octavo.protocol.logs import REQUESTS
from octavo.protocol.requests import Finished


class Account:
    __slots__ = ("_arrived_s", "_figures", "_generated", "_label", "_last_tokens_s", "_queued_at_s")

    def __init__(self, figures: Figures, label: str, now_s: float) -> None:
        self._figures, self._label = figures, label
        self._arrived_s = self._queued_at_s = now_s
        self._generated = 0
        self._last_tokens_s: dict[int, float] = {}

    def queue(self, now_s: float) -> None:
        self._queued_at_s = now_s

    def start(self, facts: Finished, now_s: float) -> None:
        facts.queued_s, figures = now_s - self._queued_at_s, self._figures
        figures.queued_s.add(facts.queued_s)
        figures.prompt_tokens += facts.prompt_tokens
        figures.cached_tokens += facts.cached_tokens

    def add_tokens(self, choice: int, count: int, now_s: float) -> None:
        if not count:
            return
        if (last_s := self._last_tokens_s.get(choice)) is not None:
            self._figures.inter_token_s.add((now_s - last_s) / count, count)
        elif not self._last_tokens_s:
            self._figures.first_token_s.add(now_s - self._arrived_s)
        self._last_tokens_s[choice] = now_s
        self._generated += count
        self._figures.generated_tokens += count

    def close(self, outcome: str, prompt_tokens: int, now_s: float) -> None:
        figures, duration_s = self._figures, now_s - self._arrived_s
        figures.endings[outcome] = figures.endings.get(outcome, 0) + 1
        if outcome in ("stop", "length"):
            figures.request_s.add(duration_s)
            figures.request_prompt_tokens.add(prompt_tokens)
            figures.request_generated_tokens.add(self._generated)
        if not REQUESTS.disabled:
            counts = {"prompt_tokens": prompt_tokens, "generated_tokens": self._generated}
            fields = {"request_id": self._label, "outcome": outcome, **counts, "duration_s": round(duration_s, 4)}
            REQUESTS.info("generation", extra={"fields": fields})

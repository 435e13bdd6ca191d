"""Puts a tokenizer's special tokens around one text or a pair, and truncates as `tokenizers` does."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self


class Frame(NamedTuple):
    """The special tokens before the first text, between the two of a pair, and after the last."""

    before: Sequence[int] = ()
    between: Sequence[int] = ()
    after: Sequence[int] = ()
    # How many of `between` have the first text's token type. None if the second has no type of its own.
    between_of_first: int | None = None

    @classmethod
    def probe(cls, tokenizer: Any, is_pair: bool, add_special_tokens: bool) -> Self:
        """Finds them by encoding a sample."""
        sample = tokenizer.backend_tokenizer.encode(*["a"] * (1 + is_pair), add_special_tokens=add_special_tokens)
        texts = [at for at, is_special in enumerate(sample.special_tokens_mask) if not is_special]
        first_end = texts[len(texts) // (1 + is_pair) - 1] + 1
        second_start = texts[len(texts) // 2] if is_pair else first_end
        has_types = 1 in sample.type_ids and "token_type_ids" in tokenizer.model_input_names
        parts = sample.ids[: texts[0]], sample.ids[first_end:second_start], sample.ids[texts[-1] + 1 :]
        return cls(*parts, sample.type_ids.index(1) - first_end if has_types else None)

    @property
    def tokens(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)

    def around(self, first: list[int], second: list[int]) -> tuple[list[int], int | None]:
        """The whole input, and the position at which its second token type begins, if it has one."""
        token_ids, own = [*self.before, *first, *self.between, *second, *self.after], self.between_of_first
        return token_ids, None if own is None else len(self.before) + len(first) + own


def truncate(first: list[int], second: list[int], room: int, side: str) -> tuple[list[int], list[int]]:
    """Cuts the longer text first. If both must be cut, the longer keeps any odd token, or the second if they tie."""
    shorter = min(len(first), len(second), room // 2)
    counts = (room - shorter, shorter) if len(first) > len(second) else (shorter, room - shorter)
    return _cut(first, counts[0], side), _cut(second, counts[1], side)


def _cut(token_ids: list[int], count: int, side: str) -> list[int]:
    return token_ids[:count] if side == "right" else token_ids[max(len(token_ids) - count, 0) :]

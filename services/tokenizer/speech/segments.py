"""Cuts one window's tokens into segments at their timestamps, as `transformers` does."""

import itertools
from typing import NamedTuple

from octavo.services.tokenizer.speech.config import FRAMES_PER_POSITION


class Span(NamedTuple):
    """A segment's tokens, and its start and end in frames from the start of its window."""

    token_ids: list[int]
    start: int
    end: int


def segment_starts(token_ids: list[int], first_timestamp_id: int) -> list[int]:
    """The places of the timestamps that follow another. The tokens before each of them are final."""
    pairs = enumerate(itertools.pairwise(token_ids), 1)
    return [place for place, pair in pairs if min(pair) >= first_timestamp_id]


def split_window(token_ids: list[int], first_timestamp_id: int, window_frames: int) -> tuple[list[Span], int]:
    """Returns the segments, and the frame at which the next window starts.

    A segment that the window's end has cut off is dropped, and the next window starts where it did.
    """

    def frame(token_id: int) -> int:
        return (token_id - first_timestamp_id) * FRAMES_PER_POSITION

    if not (starts := segment_starts(token_ids, first_timestamp_id)):
        end = frame(max(token_ids, default=0))
        return [Span(token_ids, 0, end if end > 0 else window_frames)], window_frames
    is_complete = token_ids[-2] < first_timestamp_id <= token_ids[-1]
    bounds = [0, *starts, len(token_ids)] if is_complete else [0, *starts]
    pieces = (token_ids[start:end] for start, end in itertools.pairwise(bounds))
    spans = [Span(own, frame(own[0]), frame(own[-1])) for own in pieces]
    if is_complete:
        return spans, window_frames
    spans[-1].token_ids.append(token_ids[starts[-1]])
    return spans, min(spans[-1].end, window_frames)

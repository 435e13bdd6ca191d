"""The scheduler against fake workers, with tiny pages and everything arriving at the worst time."""

import pytest

from octavo.scheduler.kv_cache.recurrent import RecurrentStates
from octavo.scheduler.kv_cache.self_attention import SlidingWindow
from octavo.scheduler.sequence.sequence import Sequence
from support.worlds import World, check_world, run_world


@pytest.mark.parametrize(
    ("first_seed", "with_windows", "with_states"),
    [(seed, 1200 <= seed < 2100, seed >= 1800) for seed in range(0, 2400, 300)],
)
def test_every_request_ends_once_with_the_right_tokens_and_every_page_comes_back(first_seed, with_windows, with_states):
    preemptions = hits = resumed_searches = cached_searches = splits = 0
    for seed in range(first_seed, first_seed + 150):
        world = run_world(seed, with_windows, with_states)
        check_world(world, seed)
        hits += sum(outcome.cached_tokens > 0 for outcome in world.outcomes.values())
        preemptions += world.scheduler.load().preemptions
        resumed_searches += world.resumed_searches
        cached_searches, splits = cached_searches + world.cached_searches, splits + world.splits
    assert min(preemptions, hits, resumed_searches, splits) > 35, "the worlds are too gentle to test anything"
    assert cached_searches > 5 or with_states


def test_two_requests_do_not_preempt_each_other_for_ever_before_any_result_comes():
    """In this world a small request displaces a search, which comes back and grows into the small one's pages."""
    world = run_world(16823, with_windows=True)
    assert all(outcome.endings for outcome in world.outcomes.values())


@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [
        (SlidingWindow, "first_page", lambda self, computed, right=SlidingWindow.first_page: right(self, computed + 1)),
        (SlidingWindow, "longest_prefix", lambda self, keys, known_pages, tokens: tokens),
        (Sequence, "computed", property(lambda seq: seq.scheduled)),
    ],
    ids=["a page is freed a token early", "a hit lacks its window", "draft tokens count as accepted"],
)
def test_the_worlds_catch_a_wrong_window(monkeypatch, owner, name, fault):
    monkeypatch.setattr(owner, name, fault)
    with pytest.raises((AssertionError, IndexError)):
        for seed in range(300):
            run_world(seed, with_windows=True)


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("prefill_limit", lambda self, seq: 1000),
        ("advance", lambda self, seq, tokens, right=RecurrentStates.advance: right(self, seq, tokens + 1)),
    ],
    ids=["a checkpoint is read in the step that writes it", "a checkpoint is cached a token early"],
)
def test_the_worlds_catch_a_wrong_recurrent_state(monkeypatch, name, fault):
    monkeypatch.setattr(RecurrentStates, name, fault)
    with pytest.raises((AssertionError, IndexError)):
        for seed in range(1700, 9000):  # only about one world in a thousand shows the second
            if World(seed, False, True).capacity.page_tokens == 1:  # these have the most checkpoints
                run_world(seed, with_windows=False, with_states=True)

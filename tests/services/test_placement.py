"""How models divide a device's memory."""

from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import UnavailableError
from octavo.protocol.host import GIB
from octavo.protocol.messages.models import MemoryUse
from octavo.services.supervisor.models.memory import MemoryDivider
from octavo.services.supervisor.models.placement import Demand, Placement, fair_bytes, place

CARD = {0: 80 * GIB}


def model(name, least_gib, held_gib=0, ranks=None, **more):
    return Demand(name, ranks or {0: 1}, least_gib * GIB, held_gib * GIB, **more)


def idle(name, gib, since_s, **more):
    return model(name, gib, gib, on_demand=True, idle_since_s=since_s, **more)


def test_models_that_start_together_divide_the_card_by_their_sizes():
    chat, embedder = model("chat", 18), model("embedder", 2)
    assert place(chat, [embedder], CARD) == Placement(72 * GIB)
    assert place(embedder, [model("chat", 18, 72)], CARD) == Placement(8 * GIB)


def test_a_model_leaves_room_for_the_largest_lazy_ones_that_fit_beside_it():
    lazy = [model(str(gib), gib, on_demand=True) for gib in (45, 70, 30, 10)]
    assert fair_bytes(model("chat", 20), lazy, CARD) == 20 * GIB * 80 // (20 + 45 + 10)


def test_a_model_that_began_alone_gives_back_what_exceeds_its_share():
    assert place(model("new", 4), [model("first", 16, 80)], CARD) == Placement(16 * GIB, shrink={"first": 64 * GIB})


def test_only_as_many_idle_models_go_as_are_in_the_way_and_the_least_recently_used_first():
    others = [idle("recent", 25, 3), idle("old", 25, 1), idle("elsewhere", 70, 0, ranks={1: 1}), idle("middle", 25, 2)]
    cards = CARD | {1: 80 * GIB}
    assert [place(model("new", gib), others, cards).evict for gib in (5, 30, 31)] == [[], ["old"], ["old", "middle"]]


def test_the_fullest_card_bounds_every_rank():
    cards, other = CARD | {1: 80 * GIB}, model("other", 30, 60, {1: 1})
    assert place(model("new", 10, ranks={0: 1, 1: 1}), [other], cards).memory_bytes == 20 * GIB


def test_a_refusal_says_what_is_needed_and_who_holds_the_rest():
    others = [model("chat", 40, 40), model("coder", 30, 30, on_demand=True), idle("old", 5, 0)]
    with pytest.raises(UnavailableError) as caught:
        place(model("new", 20), others, CARD)
    assert str(caught.value) == (
        "there is no room for 'new': it needs about 20.0 GiB of GPU 0, and 10.0 GiB can be had. "
        "The rest is held by 'chat' (always loaded), 'coder' (busy)"
    )


@given(st.lists(st.tuples(st.integers(1, 50), st.sampled_from(["pinned", "busy", "idle"])), max_size=8), st.randoms())
def test_whatever_is_loaded_in_whatever_order_the_card_is_never_overfilled(sizes, random):
    held = [0] * len(sizes)
    for turn in random.choices(range(len(sizes)), k=3 * len(sizes)) if sizes else ():
        if held[turn]:
            continue
        demands = [
            Demand(str(at), {0: 1}, gib * GIB, held[at], kind != "pinned", at if kind == "idle" and held[at] else None)
            for at, (gib, kind) in enumerate(sizes)
        ]
        new = demands.pop(turn)
        try:
            placement = place(new, demands, CARD)
        except UnavailableError:
            assert any(one.held_bytes and one.idle_since_s is None for one in demands)
            continue
        assert {sizes[int(name)][1] for name in placement.evict} <= {"idle"}
        for name, size in (dict.fromkeys(placement.evict, 0) | placement.shrink).items():
            held[int(name)] = size
        held[turn] = placement.memory_bytes
        assert sum(held) <= CARD[0]
        assert all(size == 0 or size >= gib * GIB for size, (gib, _) in zip(held, sizes, strict=True))


@pytest.mark.parametrize(("held_gib", "whole_gib"), [(60, 66), (None, 80)])
def test_a_cards_capacity_counts_what_a_model_held_when_it_was_read(held_gib, whole_gib):
    """The first model has either measured itself, or is still loading and may come to hold anything."""

    def managed(demand, **more):
        settings, survey = Settings(model="m", device="cuda"), Mock(**{"done.return_value": True})
        return Mock(settings=settings, survey=survey, children=[], demand=lambda _: demand, **more)

    first = managed(model("first", 8, 8), units=[Mock()], memory=held_gib and MemoryUse(held_gib * GIB, 0))
    divider = MemoryDivider(memory_fraction=0.5)
    for free_gib in (6, 1):  # only the first reading counts
        divider.note_cards([(free_gib * GIB, 80 * GIB)], [first])
    assert divider.make_room(managed(model("new", 8)), [first]) == whole_gib * GIB // 4


def test_further_tokenizers_take_from_the_hosts_memory(monkeypatch):
    def share_gib(tokenizers):
        settings, survey = Settings(model="m", tokenizers=tokenizers), Mock(**{"done.return_value": True})
        new, other = (
            Mock(settings=settings, survey=survey, children=[], units=[], demand=lambda _, one=demand: one)
            for demand in (model("new", 2, ranks={None: 1}), model("other", 2, ranks={None: 1}))
        )
        return MemoryDivider(memory_fraction=0.5).make_room(new, [other]) / GIB

    monkeypatch.setattr("octavo.protocol.host.free_bytes", lambda: 32 * GIB)
    assert (share_gib(1), share_gib(5)) == (8, 7)

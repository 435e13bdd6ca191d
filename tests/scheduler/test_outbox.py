"""What leaves the scheduler at once, and what waits for the end of a turn."""

from octavo.protocol.adapters import DropAdapter
from octavo.protocol.sequences import Ended, Events
from octavo.protocol.steps import Joined
from octavo.scheduler.outbox import Outbox


def test_events_leave_while_the_rest_is_held_in_order_and_nothing_is_kept_for_a_lost_peer():
    outbox = Outbox()
    for peer in (b"rank", b"lost"):
        outbox.send(peer, Joined())
    outbox.tell(b"tokenizer", Ended(1, None))
    assert outbox.drain(hold_steps=True) == [(b"tokenizer", Events([Ended(1, None)]))]
    outbox.send(b"rank", DropAdapter("a"))
    outbox.tell(b"lost", Ended(2, None))
    outbox.forget(b"lost")
    assert outbox.drain(hold_steps=True) == []
    assert outbox.drain() == [(b"rank", Joined()), (b"rank", DropAdapter("a"))]
    assert outbox.drain() == []

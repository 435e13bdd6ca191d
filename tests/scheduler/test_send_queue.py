"""What leaves the scheduler at once, and what waits for the end of a turn."""

from octavo.protocol.messages.adapters import DropAdapter
from octavo.protocol.messages.capacity import Capacity
from octavo.protocol.messages.resuming import BeamCheckpoint
from octavo.protocol.messages.sequences import Ended, Events
from octavo.protocol.messages.steps import Joined
from octavo.protocol.transport import codec
from octavo.scheduler.send_queue import SendQueue
from octavo.worker.fake_runner import InstantRunner
from support.engine import CLIENT, Engine


def test_events_leave_while_the_rest_is_held_in_order_and_nothing_is_kept_for_a_lost_peer():
    queue = SendQueue()
    for peer in (b"rank", b"lost"):
        queue.send(peer, Joined())
    queue.send_event(b"tokenizer", Ended(1, None))
    assert queue.drain(hold_steps=True) == [(b"tokenizer", Events([Ended(1, None)]))]
    queue.send(b"rank", DropAdapter("a"))
    queue.send_event(b"lost", Ended(2, None))
    queue.forget(b"lost")
    assert queue.drain(hold_steps=True) == []
    assert queue.drain() == [(b"rank", Joined()), (b"rank", DropAdapter("a"))]
    assert queue.drain() == []


def test_a_long_beam_search_leaves_in_small_frames_and_in_order():
    capacity = Capacity(20, 2000, "", 4000, 16, 16, 64, steps_in_flight=2)
    engine, sizes, checkpoint_sizes = Engine(InstantRunner(capacity.vocab_size, 0), capacity), [], []

    def flush(flush=engine.scheduler.flush):
        messages = flush()
        events = [event for peer, message in messages if peer == CLIENT for event in message]
        sizes.append(sum(len(codec.encode(event)) for event in events if not isinstance(event, BeamCheckpoint)))
        checkpoint_sizes.extend(len(event.packed) for event in events if isinstance(event, BeamCheckpoint))
        return messages

    engine.scheduler.flush = flush
    search = engine.generate([1, 2, 3], 600, seqs=16, beams={}, logprobs=20)
    assert ([len(seq) for seq in search.seqs], len(search.scores), search.endings) == ([600] * 16, 9600, [None])
    assert len(search.beam_scores) == 16
    assert sum(sizes) > 1 << 20 and max(sizes) < 300 << 10
    assert max(checkpoint_sizes) < 1 << 20  # nobody on the way decodes one

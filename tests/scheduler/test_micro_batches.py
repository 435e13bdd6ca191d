"""How the scheduler fills a pipeline. Time is counted in a model of the stages, and not by a clock."""

from collections import deque

import pytest

from octavo.protocol.messages.capacity import Capacity
from octavo.protocol.messages.steps import Join
from octavo.protocol.transport import codec
from octavo.worker.fake_runner import InstantRunner
from support.engine import WORKER, Requests
from support.observing import VOCAB, random_ids

# A step takes as long to read a stage's weights as to compute this many tokens.
READING_TOKENS = 6


def serve(stages, sizes, seqs=1):
    """Returns how long the requests take, the steps and the tokens. Each size is a prompt's and its answer's."""
    capacity = Capacity(VOCAB, 8192, "", 4096, 16, 64, 512, 2)
    capacity.use_stages(stages)
    requests, runner = Requests(), InstantRunner(VOCAB, 0)
    requests.scheduler.handle(WORKER, Join(0, 0, 1, capacity))
    outcomes = [requests.submit(random_ids(prompt, seed), new, seqs) for seed, (prompt, new) in enumerate(sizes)]
    now, free_at, sampled_at, steps, in_flight = 0.0, [0.0] * stages, {}, [], deque()
    while True:
        for _, step in requests.flush():
            assert step.unanswered_steps == (len(in_flight) if stages > 1 else 0)
            slots, result = codec.unpack(step.slots), runner.launch(step).reply()
            at = max([now, *(sampled_at[slot] for slot in slots[: step.decode_rows])])
            for stage in range(stages):
                free_at[stage] = at = (
                    max(at, free_at[stage]) + max(sum(codec.unpack(step.counts)), READING_TOKENS) / stages
                )
            sampled_at |= dict.fromkeys(slots, at)
            in_flight.append((at, result))
            steps.append(step)
        if not in_flight:
            assert [one.endings for one in outcomes] == [[None]] * len(sizes)
            return now, steps, [one.seqs for one in outcomes]
        now, result = in_flight.popleft()
        requests.scheduler.handle(WORKER, result)


@pytest.mark.parametrize("stages", [2, 4])
@pytest.mark.parametrize(
    ("sizes", "seqs"),
    [
        ([(128, 64)] * 32, 1),
        ([(6000, 1)], 1),
        ([(3, 100)] * 12, 4),
        ([(20 + 37 * place % 300, 10 + 53 * place % 90) for place in range(200)], 1),
    ],
    ids=["a burst", "one long prompt", "choices", "more than fit"],
)
def test_every_stage_is_kept_busy(stages, sizes, seqs):
    (alone, _, expected), (together, _, tokens) = serve(1, sizes, seqs), serve(stages, sizes, seqs)
    assert tokens == expected
    assert alone / together > 0.75 * stages


def test_decoding_takes_one_step_for_each_stage_and_no_more():
    _, steps, _ = serve(3, [(2, 50)] * 12)
    assert {step.decode_rows for step in steps[20:-20]} == {4}


def test_a_lone_sequence_has_its_next_step_waiting_and_no_more():
    _, steps, _ = serve(4, [(2, 20)])
    assert [step.unanswered_steps for step in steps] == [0] + [1] * 19

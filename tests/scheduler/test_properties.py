"""The scheduler against fake workers, with tiny pages and everything arriving at the worst time."""

import random
from collections import deque

import pytest

from octavo.protocol import codec
from octavo.protocol.requests import Abort
from octavo.protocol.sequences import Capacity, StopLane
from octavo.protocol.sockets import Lost
from octavo.protocol.steps import Join, StepFailed
from octavo.worker.fake import FakeRunner, draw_token, extend_state
from support.engine import CLIENT, Requests

VOCAB = 4


def undisturbed(prompt, new_tokens, seed, choice, end_token_ids):
    state, output = 0, []
    for token in prompt:
        state = extend_state(state, token)
    while len(output) < new_tokens and not (output and output[-1] in end_token_ids):
        output.append(draw_token(state, seed, choice, VOCAB))
        state = extend_state(state, output[-1])
    return output


class World(Requests):
    def __init__(self, seed):
        super().__init__()
        self.random = pick = random.Random(seed)
        slots = pick.randint(1, 6)
        self.capacity = Capacity(
            VOCAB, 40, "", pick.randint(6, 30), pick.randint(1, 4), slots, pick.randint(slots, 24),
            steps_in_flight=pick.randint(1, 4), decode_tokens=pick.choice([1, 1, 3]),
        )  # fmt: skip
        self.workers, self.expected, self.cut_short, self.prompts = {}, {}, set(), []
        self.failure_rate = pick.choice([0, 0, 0.03])
        for replica in range(pick.randint(1, 2)):
            self.restart(replica)

    def restart(self, replica):
        peer = b"worker-%d" % replica
        self.scheduler.handle(peer, Lost("killed"))
        self.workers[peer] = FakeRunner(self.capacity), deque(), deque()
        self.scheduler.handle(peer, Join(replica, 0, 1, self.capacity))

    def arrive(self):
        pick = self.random
        shared = pick.choice(self.prompts)[: pick.randint(0, 20)] if self.prompts else []
        prompt = (shared + [pick.randrange(VOCAB) for _ in range(pick.randint(1, 12))])[:25]
        new_tokens, lanes, seed = pick.randint(1, 14), pick.choice([1, 1, 2, 3]), pick.randrange(3)
        ends, scored = pick.choice([[], [], [0]]), pick.random() < 0.2
        outcome = self.submit(prompt, new_tokens, lanes, score_prompt=scored, seed=seed, end_token_ids=ends)
        self.prompts.append(prompt)
        fits = lanes <= self.capacity.slots and len(prompt) + new_tokens <= self.capacity.longest(len(prompt), lanes)
        tokens = [undisturbed(prompt, new_tokens, seed, choice, ends) for choice in range(lanes)]
        self.expected[outcome.id] = fits, tokens, [-float(place) for place in range(1, len(prompt))] * scored

    def interrupt(self):
        if self.outcomes:
            outcome = self.random.choice(list(self.outcomes.values())[-6:])
            lanes = range(len(outcome.lanes))
            lane = self.random.choice([None, *lanes])
            self.cut_short |= {(outcome.id, one) for one in lanes if lane in (None, one)}
            self.scheduler.handle(CLIENT, Abort(outcome.id) if lane is None else StopLane(outcome.id, lane))

    def schedule(self):
        for peer, step in self.flush():
            counts = codec.unpack(step.counts)
            assert 0 < sum(counts) <= self.capacity.step_tokens
            assert len(set(codec.unpack(step.slots))) == len(counts)
            self.workers[peer][1].append(step)

    def work(self):
        runner, steps, replies = self.random.choice(list(self.workers.values()))
        if steps:
            step = steps.popleft()
            try:
                if self.random.random() < self.failure_rate:
                    raise MemoryError
                replies.append(runner.launch(step).reply())
            except (MemoryError, KeyError):  # a KeyError is a step that was sent before the failure was known
                assert self.failure_rate
                runner.forget_sequences()
                replies.append(StepFailed(step.id, "injected"))

    def reply(self):
        peer, (_, _, replies) = self.random.choice(list(self.workers.items()))
        if replies:
            self.scheduler.handle(peer, replies.popleft())

    def kill(self):
        self.restart(self.random.randrange(len(self.workers)))

    def busy(self):
        self.schedule()
        return any(steps or replies for _, steps, replies in self.workers.values())


@pytest.mark.parametrize("first_seed", range(0, 1200, 300))
def test_every_request_ends_once_with_the_right_tokens_and_every_page_comes_back(first_seed):
    preemptions = hits = 0
    for seed in range(first_seed, first_seed + 300):
        world = World(seed)
        actions = [world.arrive, world.interrupt, world.schedule, world.work, world.reply, world.kill]
        for action in world.random.choices(actions, [3, 1, 12, 12, 12, 0.15], k=300):
            action()
        for _ in range(20_000):
            if not world.busy():
                break
            world.random.choice([world.work, world.reply])()

        load = world.scheduler.load()
        assert (load.running, load.waiting, load.kv_pages_in_use) == (0, 0, 0), seed
        for outcome in world.outcomes.values():
            fits, expected, scores = world.expected[outcome.id]
            [problem] = outcome.endings
            kind = problem and problem.kind
            assert kind == (None if fits else "invalid") or (kind == "failed" and world.failure_rate), seed
            for lane, tokens in enumerate(outcome.lanes):
                whole = not problem and (outcome.id, lane) not in world.cut_short
                assert tokens == expected[lane][: None if whole else len(tokens)], seed
            whole = not problem and (outcome.id, 0) not in world.cut_short
            assert outcome.prompt_scores == scores[: None if whole else len(outcome.prompt_scores)], seed
            hits += outcome.cached_tokens > 0
        preemptions += load.preemptions
    assert min(preemptions, hits) > 100, "the worlds are too gentle to test anything"

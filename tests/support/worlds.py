"""Seeded worlds of a scheduler and fake workers, with tiny pages and everything arriving at the worst time."""

import random
from collections import deque
from unittest import mock

from octavo.protocol.messages.adapters import AdapterFetched, DropAdapter, FetchAdapter
from octavo.protocol.messages.capacity import Capacity, CrossAttentionSpec, FullAttentionSpec, SlidingWindowSpec
from octavo.protocol.messages.grammars import CompileGrammar, DropGrammar, GrammarCompiled, TokenBytes
from octavo.protocol.messages.requests import Abort
from octavo.protocol.messages.sequences import FinishSequence
from octavo.protocol.messages.steps import Join, Step, StepFailed
from octavo.protocol.transport import codec
from octavo.protocol.transport.sockets import Lost
from octavo.scheduler.replica import slot_table
from support.engine import CLIENT, Requests
from support.fake_runner import FakeRunner, draw_token, state_after, token_logprob

VOCAB = 4
CORRUPT = "an adapter that no worker can read"


def undisturbed(state_of, new_tokens, seed, choice, end_token_ids):
    output = []
    while len(output) < new_tokens and not (output and output[-1] in end_token_ids):
        output.append(draw_token(state_of(output), seed, choice, VOCAB))
    return output


def searched(state_of, new_tokens, width, end_token_ids, returned, length_penalty, early_stopping):
    """Beam search in one place, with nothing late. `transformers` checks the rules themselves, on real workers."""
    beams, finished = [(0.0, [])], []
    for length in range(1, new_tokens + 1):
        grown = [(sum_ + token_logprob(state_of(out), new), [*out, new]) for sum_, out in beams for new in range(VOCAB)]
        grown.sort(key=lambda beam: -beam[0])
        ended = [beam for beam in grown[:width] if beam[1][-1] in end_token_ids or length == new_tokens]
        finished += [(sum_ / length**length_penalty, out) for sum_, out in ended]
        finished = sorted(finished, key=lambda one: -one[0])[:width]
        beams = [beam for beam in grown if beam[1][-1] not in end_token_ids][:width]
        horizon = new_tokens if early_stopping == "never" and length_penalty > 0 else length
        hopeless = len(finished) == width and beams[0][0] / horizon**length_penalty <= finished[-1][0]
        if hopeless or (len(finished) == width and early_stopping is True):
            break
    return [out for _, out in finished[:returned]]


class World(Requests):
    def __init__(self, seed, with_windows, with_states):
        super().__init__()
        self.random = pick = random.Random(seed)
        slots, groups = pick.randint(1, 6), [FullAttentionSpec()]
        most_step_tokens = pick.choice([6, 6, 24]) if with_windows else 24
        if with_windows:
            narrow, wide = SlidingWindowSpec(pick.randint(1, 5)), SlidingWindowSpec(pick.randint(6, 12))
            groups = pick.choice([[narrow], [wide], [narrow, wide], [*groups, narrow], [wide, *groups, wide]])
        self.capacity = Capacity(
            VOCAB, 40, "", len(groups) * pick.randint(6, 24 if with_windows else 30), pick.randint(1, 4), slots,
            pick.randint(slots, most_step_tokens),
            steps_in_flight=pick.randint(1, 4), decode_tokens=pick.choice([1, 1, 3]), sets_draft_length=seed % 4 > 1,
            kv_cache_groups=(*groups, *[CrossAttentionSpec()] * (pick.random() < 0.3)),
            rescale_past=pick.choice([None, None, None, 12]),
            adapter_slots=pick.randint(0, 2), adapter_cache_bytes=pick.randint(1, 6),
        )  # fmt: skip
        if with_states:
            self.capacity.state_pages, self.capacity.kv_cache_groups = pick.randint(1, 3), tuple(groups)
            self.capacity.pages += self.capacity.state_pages * pick.choice([2, 8, 8, 30])
        self.workers, self.expected, self.cut_short, self.prompts = {}, {}, set(), []
        self.resumed_searches, self.doomed, self.void_steps = 0, set(), set()
        self.kills = self.cached_searches = self.splits = 0
        self.beam_share = 0.65 if with_windows else 0.4
        self.failure_rate = pick.choice([0, 0, 0.03])
        self.scheduler.handle(CLIENT, TokenBytes([]))
        for replica in range(pick.randint(1, 3)):
            self.restart(replica)

    def restart(self, replica):
        peer = b"worker-%d" % replica
        self.scheduler.handle(peer, Lost("killed"))
        self.workers[peer] = FakeRunner(self.capacity), deque(), deque()
        self.workers[peer][0].grammar_keys = set()
        self.scheduler.handle(peer, Join(replica, 0, 1, self.capacity))

    def arrive(self):
        pick, capacity = self.random, self.capacity
        shared = pick.choice(self.prompts)[: pick.randint(0, 20)] if self.prompts else []
        given = (shared + [pick.randrange(VOCAB) for _ in range(pick.randint(1, 12))])[:25]
        given = pick.choice([given, given, *self.prompts[-1:]])
        self.prompts.append(given)
        source, prompt = (given, [0]) if capacity.has_encoder else ([], given)
        new_tokens, seqs, seed = pick.randint(1, 14), pick.choice([1, 1, 2, 3]), pick.randrange(3)
        ends, scored, beams = pick.choice([[], [], [0]]), pick.random() < 0.2, None

        adapter = pick.choice([None, None, "a", "b", "c", "d", CORRUPT]) if capacity.adapter_slots else None

        def state_of(output):
            return state_after(
                prompt + output, source, len(prompt + output) > (capacity.rescale_past or 99), adapter or ""
            )

        if pick.random() < self.beam_share:
            beams = {"returned": pick.randint(1, seqs), "length_penalty": pick.choice([0, 1, 2])}
            beams["early_stopping"] = pick.choice([False, True, "never"])
            tokens = searched(state_of, new_tokens, seqs, ends, **beams)
        else:
            tokens = [undisturbed(state_of, new_tokens, seed, choice, ends) for choice in range(seqs)]
        first_scored = pick.choice([1, pick.randint(1, len(prompt))])
        outcome = self.submit(
            given,
            new_tokens,
            seqs,
            score_prompt=scored,
            first_scored=first_scored,
            grammar="any" if not beams and pick.random() < 0.3 else "",
            beams=beams,
            adapter=adapter,
            priority=pick.randint(-1, 1),
            call_id=pick.choice([None, None, 1, 2]),
            seed=seed,
            end_token_ids=ends,
        )
        fits = seqs <= capacity.slots and len(prompt) + new_tokens <= capacity.longest(len(prompt), seqs, len(source))
        self.expected[outcome.id] = fits, tokens, [-float(place) for place in range(first_scored, len(prompt))] * scored
        if adapter == CORRUPT:
            self.doomed.add(outcome.id)

    def interrupt(self):
        if self.outcomes:
            outcome = self.random.choice(list(self.outcomes.values())[-6:])
            seqs = range(len(outcome.seqs))
            seq = self.random.choice([None, *seqs])
            self.cut_short |= {(outcome.id, one) for one in seqs if seq in (None, one)}
            self.scheduler.handle(CLIENT, Abort(outcome.id) if seq is None else FinishSequence(outcome.id, seq))

    def schedule(self):
        for peer, step in self.flush():
            self.workers[peer][1].append(step)
            if not isinstance(step, Step):
                continue
            counts = codec.unpack(step.counts)
            assert sum(counts) <= self.capacity.step_tokens
            assert counts or step.encoder_chunks or step.admissions
            assert len(set(codec.unpack(step.slots))) == len(counts)
            whole = (
                new.encoder_input for new in step.admissions if new.encoder_input and not new.encoder_input.chunked
            )
            assert sum(len(source.tokens) // 4 for source in whole) <= self.capacity.step_tokens
            assert all(0 < tokens <= self.capacity.step_tokens for tokens in step.encoder_chunks.values())
            self.resumed_searches += sum(new.beams and bool(new.seqs[0].output) for new in step.admissions)
            self.cached_searches += sum(bool(new.seqs[0].lineage) for new in step.admissions)
            self.splits += sum(new.seqs[0].choice > 0 for new in step.admissions)

    def work(self):
        self.work_on(self.random.choice(list(self.workers)))

    def work_on(self, peer):
        runner, steps, replies = self.workers[peer]
        step = steps.popleft() if steps else None
        if isinstance(step, FetchAdapter):
            runner.cached_adapters.add(step.digest)
            replies.append(AdapterFetched(step.digest, 2, "corrupt" if step.digest == CORRUPT else None))
        elif isinstance(step, DropAdapter):
            runner.cached_adapters.remove(step.digest)
        elif isinstance(step, CompileGrammar):
            runner.grammar_keys.add(step.key)
            replies.append(GrammarCompiled(step.key))
        elif isinstance(step, DropGrammar):
            runner.grammar_keys.remove(step.key)
        elif isinstance(step, Step):
            for new in step.admissions:
                if new.grammar_key is not None:
                    runner.grammar_keys.remove(new.grammar_key)
            try:
                if self.random.random() < self.failure_rate:
                    raise MemoryError
                replies.append(runner.launch(step).reply())
            except (MemoryError, KeyError, ValueError, AssertionError) as error:
                # A step sent before a failure was known may find anything missing. Its reply is dropped.
                void = step.id in self.void_steps or any(isinstance(reply, StepFailed) for reply in replies)
                assert void or isinstance(error, MemoryError), error
                runner.forget_sequences()
                replies.append(StepFailed(step.id, "injected"))

    def reply(self):
        peer, (_, steps, replies) = self.random.choice(list(self.workers.items()))
        if replies:
            if isinstance(replies[0], StepFailed):
                self.void_steps |= {step.id for step in steps if isinstance(step, Step)}
            self.scheduler.handle(peer, replies.popleft())

    def kill(self):
        self.kills += 1
        self.restart(self.random.randrange(len(self.workers)))

    def busy(self):
        self.schedule()
        return any(steps or replies for _, steps, replies in self.workers.values())


def run_world(seed, with_windows, with_states=False):
    return run(World(seed, with_windows, with_states))


@mock.patch.object(slot_table, "FEWEST_ROWS", 2)  # so that these small steps take the fast path and the slow by turns
def run(world):
    actions = [world.arrive, world.interrupt, world.schedule, world.work, world.reply, world.kill]
    for action in world.random.choices(actions, [3, 1, 12, 12, 12, 0.15], k=300):
        action()
    for _ in range(20_000):
        if not world.busy():
            break
        world.random.choice([world.work, world.reply])()
    return world


def check_world(world, seed):
    load = world.scheduler.load()
    assert (load.running, load.waiting, load.kv_pages_in_use) == (0, 0, 0), seed
    assert not any(runner.grammar_keys for runner, _, _ in world.workers.values()), seed
    for outcome in world.outcomes.values():
        fits, expected, scores = world.expected[outcome.id]
        [problem] = outcome.endings
        kind = problem and problem.kind
        may_fail = world.failure_rate or outcome.id in world.doomed or (world.kills > 2 and "dying" in str(problem))
        assert kind == (None if fits else "invalid") or (kind == "failed" and may_fail), seed
        for seq, tokens in enumerate(outcome.seqs):
            whole = not problem and (outcome.id, seq) not in world.cut_short
            assert tokens == expected[seq][: None if whole else len(tokens)], seed
        whole = not problem and (outcome.id, 0) not in world.cut_short
        assert outcome.prompt_scores == scores[: None if whole else len(outcome.prompt_scores)], seed

from collections import Counter

import pytest

from octavo.protocol.messages.capacity import Capacity
from octavo.protocol.messages.requests import Abort
from octavo.protocol.messages.steps import Join
from octavo.protocol.transport import codec
from octavo.protocol.transport.sockets import Hello, Lost
from octavo.scheduler import waiting
from octavo.scheduler.server import SchedulerServer
from support.engine import CLIENT, Engine, Requests
from support.fake_runner import FakeRunner
from support.models import random_ids


def capacity_of(pages=400, slots=8, step_tokens=32):
    return Capacity(331, 2000, "", pages, 4, slots, step_tokens, steps_in_flight=2)


def engine_of(runner=FakeRunner, max_waiting=1000, **limits):
    return Engine(runner(capacity_of(**limits)), capacity_of(**limits), max_waiting=max_waiting)


def test_two_steps_are_in_flight_and_a_prompt_crosses_the_wire_once():
    requests = Requests()
    requests.scheduler.handle(b"worker", Join(0, 0, 1, capacity_of()))
    requests.submit(random_ids(10), 5)
    (_, first), (_, second) = requests.flush()
    assert [codec.unpack(step.counts).tolist() for step in (first, second)] == [[10], [1]]
    assert (len(first.admissions), len(second.admissions)) == (1, 0)
    assert requests.flush() == []


def test_a_replica_gets_no_step_until_every_rank_has_joined_and_then_all_get_the_same():
    requests = Requests()
    requests.scheduler.handle(b"rank-1", Join(0, 1, 2, capacity_of()))
    early = requests.submit([1], 1)
    assert requests.flush() == []
    assert early.endings[0].kind == "unavailable"
    requests.scheduler.handle(b"rank-0", Join(0, 0, 2, capacity_of()))
    requests.submit([1], 1)
    steps = dict(requests.flush())
    assert steps[b"rank-0"] == steps[b"rank-1"]


def test_decodes_advance_in_every_step_of_a_long_prefill_and_short_prompts_pass_it():
    engine = engine_of()
    decoding = engine.submit(random_ids(3), 200)
    engine.turn()
    long = engine.submit(random_ids(1000), 1)
    for _ in range(3):
        engine.turn()
    short = engine.submit(random_ids(9), 2)
    while not long.endings:
        before = len(decoding.tokens)
        engine.turn()
        assert len(decoding.tokens) == before + 1
        assert short.endings or len(engine.steps) < 10
    assert max(sum(codec.unpack(step.counts)) for step in engine.steps) == 32
    engine.finish()


def test_small_requests_pass_a_big_one_which_still_starts_in_bounded_time():
    engine = engine_of(pages=40)
    engine.submit(random_ids(30), 20)
    engine.turn()
    big = engine.submit(random_ids(150), 2)
    smalls = []
    while not big.tokens:
        smalls.append(engine.submit(random_ids(6, len(smalls)), 4))
        engine.turn()
        assert len(smalls) < 200
    assert 0 < sum(bool(small.tokens) for small in smalls) <= waiting.OVERTAKES + 20  # while the first runs
    engine.finish()


def test_what_can_never_fit_is_refused_on_arrival():
    engine = engine_of(pages=10)
    refused = [engine.submit(random_ids(38), 3), engine.submit(random_ids(8), 20, seqs=2), engine.submit([], 1)]
    fits = engine.submit(random_ids(38), 2)
    engine.finish()
    assert [outcome.endings[0].kind for outcome in refused] == ["invalid"] * 3
    assert len(fits.tokens) == 2


def test_the_queue_is_bounded():
    engine = engine_of(max_waiting=3)
    outcomes = [engine.submit([1, 2], 2) for _ in range(5)]
    engine.finish()
    assert [outcome.endings[0] and outcome.endings[0].kind for outcome in outcomes] == [None] * 3 + ["overloaded"] * 2


def test_a_prefix_is_reused_within_its_scope_and_never_for_scoring():
    engine, prompt = engine_of(), random_ids(21)
    first = engine.generate(prompt, 8)
    assert first.cached_tokens == 0
    assert engine.generate(prompt, 1).cached_tokens == 20
    assert engine.generate(prompt[:20], 1).cached_tokens == 16
    assert engine.generate([*prompt, *first.tokens, 1], 1).cached_tokens == 28
    assert engine.generate([prompt[0] ^ 1, *prompt[1:]], 1).cached_tokens == 0
    assert engine.generate(prompt, 1, scope=b"tenant").cached_tokens == 0
    assert engine.generate(prompt, 1, score_prompt=True).cached_tokens == 0


def test_seqs_compute_and_hold_the_prompt_once():
    engine = engine_of(step_tokens=256)
    engine.submit(random_ids(101), 2, seqs=4)
    engine.turn()
    assert sum(codec.unpack(engine.steps[0].counts)) == 101 + 3
    [new] = engine.steps[0].admissions
    assert (new.prompt_tokens, [seq.output for seq in new.seqs]) == (101, [b""] * 4)
    assert engine.scheduler.load().kv_pages_in_use == 25 + 4
    engine.finish()


@pytest.mark.parametrize("turns", [0, 1, 6])
def test_an_abort_stops_the_work_at_any_stage_and_a_second_is_harmless(turns):
    engine = engine_of()
    outcome = engine.submit(random_ids(100), 500, seqs=2)
    for _ in range(turns):
        engine.turn()
    for _ in range(2):
        engine.scheduler.handle(CLIENT, Abort(outcome.id))
    engine.finish()
    assert len(engine.steps) <= turns + 2


def test_a_lost_tokenizer_takes_its_requests_with_it():
    engine = engine_of()
    engine.submit(random_ids(10), 500)
    engine.turn()
    engine.scheduler.handle(CLIENT, Lost("gone"))
    engine.scheduler.handle(CLIENT, Hello("tokenizer", 1))
    assert [message for peer, message in engine.scheduler.flush() if peer == CLIENT] == [engine.capacity]
    assert (engine.scheduler.load().running, engine.scheduler.load().kv_pages_in_use) == (0, 0)


def test_a_request_that_breaks_steps_fails_alone():
    class Allergic(FakeRunner):
        def launch(self, step):
            if any(new.sampling.seed == 13 for new in step.admissions):
                raise RuntimeError("sneeze")
            return super().launch(step)

    engine = engine_of(Allergic)
    before = engine.submit(random_ids(5), 20)
    engine.turn()
    poison, after = engine.submit(random_ids(6), 20, seed=13), engine.submit(random_ids(7), 20)
    engine.finish()
    assert "sneeze" in poison.endings[0].reason
    assert [before.tokens, after.tokens] == [engine.generate(random_ids(size), 20).tokens for size in (5, 7)]


def test_steps_fit_in_a_frame_however_many_long_cached_prompts_arrive():
    requests, prompt = Requests(), [7] * 131_000
    requests.scheduler.handle(b"worker", Join(0, 0, 1, Capacity(331, 1 << 17, "", 40_000, 16, 256, 1 << 17, 3)))
    for _ in range(140):
        requests.submit(prompt, 1)
    too_wide = requests.submit(prompt, 1, seqs=65)
    steps = [step for _, step in requests.flush()]
    assert all(codec.encode(step) for step in steps)
    assert len(steps[1].admissions) > 10
    assert too_wide.endings[0].kind == "invalid"


def test_priorities_order_the_queue_and_starve_nobody():
    engine, order = engine_of(slots=1), []
    outcomes = {priority: engine.submit([1], 1, priority=priority) for priority in (0, 7, -2)}
    for _ in range(4):
        engine.turn()
        order += [priority for priority, outcome in outcomes.items() if outcome.endings and priority not in order]
    assert order == [-2, 0, 7]
    humble, urgent = engine.submit([1], 1, priority=10**9), []
    while not humble.endings:
        urgent += [engine.submit([1], 1, priority=-1) for _ in range(2)]
        engine.turn()
    assert sum(bool(outcome.endings) for outcome in urgent) == waiting.JUMPS


def admitted(steps):
    counts = Counter()
    for peer, step in steps:
        counts[peer] += len(step.admissions)
    return counts


def test_a_replica_that_joins_takes_its_share_of_the_backlog_and_a_small_one_only_what_fits():
    requests = Requests()
    requests.scheduler.handle(b"first", Join(0, 0, 1, capacity_of(slots=2)))
    for length in (2, 2, 200, 2, 2, 2, 2):
        requests.submit(random_ids(length), 50)
    assert admitted(requests.flush()) == {b"first": 2}
    requests.scheduler.handle(b"second", Join(1, 0, 1, capacity_of(pages=20)))
    assert admitted(requests.flush()) == {b"second": 2}
    requests.scheduler.handle(b"first", Lost("killed"))
    requests.flush()
    assert requests.scheduler.load().running + requests.scheduler.load().waiting == 7


def test_requests_wait_out_an_outage_but_not_for_ever():
    requests = Requests()
    requests.scheduler = scheduler = SchedulerServer(100, recovery_timeout_s=60)
    scheduler.handle(b"worker", Join(0, 0, 1, capacity_of()))
    early = requests.submit([1], 5)
    scheduler.handle(b"worker", Lost("killed"))
    scheduler.now_s, late = 59, requests.submit([1], 5)
    requests.flush()
    assert (early.endings, late.endings) == ([], [])
    scheduler.now_s = 61
    refused = requests.submit([1], 5)
    requests.flush()
    assert [outcome.endings[0].kind for outcome in (early, refused)] == ["unavailable"] * 2


def test_ranks_of_different_starts_never_form_a_replica():
    requests = Requests()
    requests.scheduler.handle(b"old", Join(0, 0, 2, capacity_of(), "first start"))
    requests.scheduler.handle(b"new", Join(0, 1, 2, capacity_of(), "second start"))
    assert requests.scheduler.load().replicas == 0


def test_checkpoints_of_recurrent_states_do_not_make_a_cpus_whole_cache_resident():
    capacity = capacity_of(pages=20_000, step_tokens=400)
    capacity.spares_memory, capacity.state_pages = True, 30
    engine = Engine(FakeRunner(capacity), capacity)
    for seed in range(60):
        engine.generate(random_ids(20, seed), 14)
    states = [update.pages for step in engine.steps for update in step.state_updates]
    assert max(codec.unpack(b"".join(states))) < 128 + 20 * capacity.state_pages
    assert engine.generate(random_ids(20, 58), 1).cached_tokens == 16


@pytest.mark.parametrize("spares_memory", [False, True])
def test_a_cpus_cache_touches_no_more_pages_than_twice_those_that_were_live(spares_memory):
    capacity = capacity_of(pages=4000, step_tokens=400)
    capacity.spares_memory = spares_memory
    engine = Engine(FakeRunner(capacity), capacity)
    for seed in range(12):
        engine.generate(random_ids(800, seed), 1)
    highest = max(page for step in engine.steps for page in codec.unpack(step.new_pages)[3::4])
    assert highest <= 402 if spares_memory else highest == 2400
    assert engine.generate(random_ids(800, 11), 1).cached_tokens == 796

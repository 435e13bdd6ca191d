"""Pooling requests in the tokenizer and the scheduler, with a fake worker."""

import logging
import random

import numpy as np
import pytest

from octavo.protocol import limits
from octavo.protocol.errors import DeadlineError, GenerationError, OverloadedError, RequestError, UnavailableError
from octavo.protocol.logs import REQUESTS
from octavo.protocol.messages.control import AskStatus
from octavo.protocol.messages.requests import Abort, Generate, Options
from octavo.protocol.messages.steps import Join
from octavo.protocol.transport.sockets import Lost
from support.engine import CLIENT, WORKER
from support.pooling import Pooling, random_text, save_checkpoint


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {
        "bert": save_checkpoint(tmp_path_factory.mktemp("bert")),
        "qwen3": save_checkpoint(tmp_path_factory.mktemp("qwen3"), "qwen3"),
        "scorer": save_checkpoint(tmp_path_factory.mktemp("scorer"), "bert", "ForSequenceClassification", num_labels=1),
    }


@pytest.fixture
def start(folders):
    small = {"fake_workers": True, "task": "pooling", "step_tokens": 64, "max_sequences": 8}
    return lambda name="bert", **options: Pooling(folders[name], **small | options)


def texts(count, seed=0):
    generator = random.Random(seed)
    return [random_text(generator, 90) for _ in range(count)]


def assert_idle(ours):
    while ours.turn():
        pass
    load = ours.scheduler.load()
    assert ours.tokenizer.idle and load.running == load.waiting == load.kv_pages_in_use == 0
    assert ours.tokenizer._extra_inputs == 0 and not ours.tokenizer._by_input


@pytest.mark.parametrize("name", ["bert", "qwen3"])
def test_rows_keep_their_order_through_aborts_and_lost_workers(start, name):
    ours, generator, pool = start(name), random.Random(0), texts(40)
    alone = {text: ours.embed([text])[0] for text in pool}
    kept = {}
    for turn in range(150):
        inputs = generator.choices(pool, k=generator.choice([1, 3, 30]))
        kept[ours.send("embed", inputs, priority=generator.randint(0, 1))] = inputs
        for _ in range(generator.randint(0, 12)):
            ours.turn()
        if turn % 5 == 0:
            ours.tokenizer.handle_client(CLIENT, Abort(aborted := generator.choice(list(kept))))
            del kept[aborted]
        if turn % 40 == 0:
            ours.scheduler.handle(WORKER, Lost("it died"))
            ours.scheduler.handle(WORKER, Join(0, 0, 1, ours.capacity))
    for request_id, inputs in kept.items():
        assert np.array_equal(ours.rows(request_id), [alone[text] for text in inputs])
    assert_idle(ours)


def test_an_encoders_inputs_run_whole_in_full_steps_and_take_no_pages(start):
    ours = start(max_sequences=32)
    ours.embed(texts(100))
    for step in ours.steps:
        counts = np.frombuffer(step.counts, np.int32).tolist()
        assert counts == [new.prompt_tokens for new in step.admissions] and not step.new_pages
        assert sum(counts[:-1]) < 64
    assert sum(ours.last.token_counts) / len(ours.steps) > 64


def test_thousands_of_inputs_hold_up_a_later_request_for_a_few_steps_and_never_fill_the_queue(start):
    ours = start(max_waiting=16)
    large = [ours.send("embed", texts(2100, seed)) for seed in range(2)]
    for _ in range(20):
        ours.turn()
    ours.embed(["a query"])
    assert len(ours.steps) <= 20 + 8 and not any(map(ours.ending, large))
    assert [len(ours.rows(one)) for one in large] == [2100, 2100]
    assert_idle(ours)


def test_a_full_queue_refuses_only_the_newcomer(start):
    ours = start(max_waiting=4)
    *taken, last = (ours.send("embed", texts(9)) for _ in range(5))
    with pytest.raises(OverloadedError, match="--max-waiting"):
        ours.rows(last)
    assert len(ours.rows(taken[0])) == len(ours.rows(taken[1])) == 9


def test_a_deadline_a_lost_scheduler_and_a_lost_client_end_the_whole_request(start):
    ours = start()
    timed = ours.send("embed", texts(200), timeout_s=5)
    ours.turn()
    assert ours.tokenizer.next_work_s == 5
    ours.tokenizer.now_s = 6
    with pytest.raises(DeadlineError):
        ours.rows(timed)
    assert_idle(ours)
    ours.send("embed", texts(200))
    ours.turn()
    ours.tokenizer.handle_client(CLIENT, Lost("it left"))
    assert_idle(ours)
    ours = start()
    orphan = ours.send("embed", texts(200))
    ours.tokenizer.handle_scheduler(Lost("it died"))
    with pytest.raises(UnavailableError, match="the scheduler is gone"):
        ours.rows(orphan)


def test_an_input_that_makes_steps_fail_ends_only_its_request(start):
    ours = start()
    launch = ours.runner.launch
    ours.runner.launch = lambda step: 1 / 0 if any(new.prompt_tokens == 1 for new in step.admissions) else launch(step)
    bad, good = ours.send("embed", ["a", [7], "b"]), ours.send("embed", texts(9))
    assert len(ours.rows(good)) == 9
    with pytest.raises(GenerationError, match=r"input\[1\]: the engine failed twice"):
        ours.rows(bad)
    assert_idle(ours)


@pytest.mark.parametrize(
    ("name", "task", "inputs", "options", "message"),
    [
        ("bert", "score", [("a", "b")], {}, "model: this model cannot score or rerank pairs. It can only embed"),
        ("scorer", "embed", ["a"], {}, "model: this model cannot embed. It can only score or rerank pairs, and class"),
        ("bert", "embed", ["a", "x" * 95], {}, r"input\[1\]: has 97 tokens, and the limit is 96 tokens"),
        ("bert", "embed", ["x" * 200], {"truncate_prompt_tokens": 99}, r"input\[0\]: has 99 tokens"),
        ("bert", "embed", ["x" * (1 << 20) + "x"], {}, r"input\[0\]: has 1048577 characters"),
        ("bert", "embed", ["abc"], {"truncate_prompt_tokens": 2}, "own special tokens take 2"),
        ("bert", "embed", ["a"], {"truncation_side": "left"}, "truncation_side: would have no effect"),
        ("bert", "embed", [[5], []], {}, r"input\[1\]: has no tokens"),
        ("bert", "embed", [[300]], {}, r"input\[0\]: token id 300 is outside"),
        ("bert", "embed", [[5]], {"instruction": "query: "}, "it can have no prompt"),
        ("bert", "embed", [("a", "b")], {}, "must be one text"),
        ("bert", "embed", ["a"], {"dimensions": 33}, "dimensions: must be from 1 to 32"),
        ("bert", "embed", ["a"], {"use_activation": True}, "use_activation: would have no effect"),
        ("bert", "embed", ["a"], {"prompt_name": "query"}, "prompt_name: is not one of the model's prompts"),
        ("bert", "embed", ["a"] * (limits.POOLING_INPUTS + 1), {}, "input: has 16385 inputs"),
        ("scorer", "score", ["a"], {}, r"input\[0\]: must be a pair"),
        ("scorer", "classify", ["a"], {"normalize": True}, "normalize: would have no effect"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_request_is_refused_before_any_input_runs(start, name, task, inputs, options, message):
    ours = start(name)
    with pytest.raises(RequestError, match=message):
        ours.rows(ours.send(task, inputs, **options))
    assert not ours.steps


@pytest.mark.parametrize("limit", ["POOLING_CHARS", "POOLED_VALUES", "REQUEST_TOKENS"])
def test_each_limit_on_a_whole_request_counts_the_query_with_every_input(start, limit, monkeypatch):
    ours = start("scorer")
    monkeypatch.setattr(limits, limit, 100)
    with pytest.raises(RequestError, match=r"input: .*100"):
        ours.score([""] * 101, query="ab")


def test_token_ids_are_taken_as_they_are_and_truncation_keeps_their_special_tokens(start):
    ours = start()
    ours.embed([[9, 8, 7], [0, 9, 8, 7, 6, 2], [9, 8, 7, 6, 5]], truncate_prompt_tokens=4)
    prompts = [np.frombuffer(new.prompt, np.int32).tolist() for new in ours.steps[0].admissions]
    assert prompts == [[9, 8, 7], [0, 9, 8, 2], [9, 8, 7, 6]] and ours.last.token_counts == [3, 4, 4]


def test_generation_is_refused_with_what_the_model_can_do(start):
    ours = start()
    ours.tokenizer.handle_client(CLIENT, Generate(7, "Hello", Options(), False))
    with pytest.raises(RequestError, match=r"cannot generate text\. It can only embed"):
        ours.rows(7)


def test_a_request_counts_once_in_the_metrics_and_the_log(start, caplog, monkeypatch):
    monkeypatch.setattr(REQUESTS, "disabled", False)
    caplog.set_level(logging.INFO, REQUESTS.name)
    ours = start()
    ours.embed(["ab", "cde"])
    ours.tokenizer.handle_client(CLIENT, AskStatus(99, with_metrics=True))
    ours.turn()
    metrics, [line] = ours.updates[-1].metrics, [one for one in caplog.records if one.name == REQUESTS.name]
    assert (metrics.prompt_tokens, metrics.endings, sum(metrics.queued_s.counts)) == (9, {"stop": 1}, 1)
    assert (
        line.message == "pooling" and {"task": "embed", "inputs": 2, "prompt_tokens": 9}.items() <= line.fields.items()
    )

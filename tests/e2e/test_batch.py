import contextlib
import csv
import json
import os
import random
import shutil
import signal
import sqlite3
import subprocess
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from octavo.protocol.client.request_group import RequestGroup
from octavo.protocol.config import deployments
from octavo.protocol.errors import OctavoError
from octavo.protocol.messages.requests import Delta
from octavo.services.cli.app import app
from octavo.services.cli.progress import BatchProgress
from octavo.services.cli.targets import Target
from support.adapters import peft_tokens
from support.models import CHAT_TEMPLATE, llama2_style_tokenizer, reference_tokenizer
from support.servers import OCTAVO, Server, command, wait_until
from support.terminals import Terminal

STORED = Path(__file__).parents[1] / "services" / "batch-format-1"
CHAT, PLAIN = "/v1/chat/completions", "/v1/completions"


@pytest.fixture(autouse=True)
def _in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def batch(server, *arguments):
    """The command, without the time that a new interpreter takes."""
    app(["batch", *map(str, arguments), "--name", server.name], standalone_mode=False)


def write_requests(requests):
    lines = (
        {"custom_id": f"r{n}", "method": "POST", "url": url, "body": body} for n, (url, body) in enumerate(requests)
    )
    Path("in.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def results(name="out.jsonl", delimiter=","):
    with open(name, encoding="utf-8-sig", newline="") as file:
        return list(map(json.loads, file) if name.endswith("jsonl") else csv.DictReader(file, delimiter=delimiter))


def size(name="out.jsonl"):
    return os.path.getsize(name) if os.path.exists(name) else 0


def user(text):
    return [{"role": "user", "content": text}]


def test_each_openai_line_gets_what_the_route_gives_it(hashing_server):
    usual = {"model": "m", "max_tokens": 5, "seed": 1}
    requests = [
        (CHAT, usual | {"messages": user("slow"), "max_tokens": 500}),
        (CHAT, usual | {"messages": user("hi"), "n": 2, "logprobs": True}),
        (PLAIN, usual | {"prompt": ["one", "two"], "num_beams": 2}),
        (PLAIN, usual | {"prompt": "hi", "model": "gpt-4o"}),
        (PLAIN, usual | {"prompt": "hi", "temperature": float("nan")}),
        (PLAIN, usual | {"prompt": "\ud800"}),
        (CHAT, usual | {"messages": user("hi"), "colour": "red"}),
    ]
    write_requests(requests)
    batch(hashing_server, "in.jsonl", "out.jsonl")
    for number, (result, (url, body)) in enumerate(zip(results(), requests, strict=True)):
        status, expected = hashing_server.call(url, body)
        reply = result["response"]["body"]
        assert (result["custom_id"], result["response"]["status_code"]) == (f"r{number}", status)
        if number < 3:
            (ChatCompletion if url == CHAT else Completion).model_validate(reply)
            assert (reply["choices"], result["error"]) == (expected["choices"], None)
        else:
            assert reply == expected
            assert result["error"]["message"] == f"line {number + 1}: {expected['error']['message']}"
    batch(hashing_server, "in.jsonl", "out.tsv")
    table = results("out.tsv", "\t")
    assert [row["id"] for row in table] == ["r0", "r1", "r1", "r2", "r2", "r3", "r4", "r5", "r6"]
    assert len(json.loads(table[1]["details"])["logprobs"]["content"]) == 5


def test_flags_fill_in_what_a_body_leaves_out(hashing_server):
    write_requests([(PLAIN, {"prompt": "a"} | more) for more in ({}, {"max_tokens": 2}, {"max_completion_tokens": 4})])
    batch(hashing_server, "in.jsonl", "out.jsonl", "--max-new-tokens", 3)
    assert [one["response"]["body"]["usage"]["completion_tokens"] for one in results()] == [3, 2, 4]


def test_a_job_fails_if_all_of_its_rows_do(hashing_server):
    write_requests([(PLAIN, {"prompt": "a", "model": "gpt-4o"})])
    with pytest.raises(OctavoError, match=r"every row failed \(in.jsonl, line 1: model: 'gpt-4o' is not served"):
        batch(hashing_server, "in.jsonl", "out.jsonl")
    assert results()[0]["error"]["code"] == "model_not_found"


@pytest.mark.quick
def test_a_spreadsheet_goes_through_the_template_and_the_flags(hashing_server, capsys):
    Path("in.csv").write_text("Orders\n\nID;Item\n=a;tea, hot\nb;\nc;Zoë\n", encoding="utf-16", newline="\r\n")
    flags = ("--template", "Sell {item}", "--system", "Be brief", "--temperature", 0.5, "--seed", 3)
    batch(hashing_server, "in.csv", "out.csv", *flags, "--max-new-tokens", 9)
    first, bad, last = results("out.csv", ";")
    with hashing_server.sdk() as client:
        for row, prompt in ((first, "Sell tea, hot"), (last, "Sell Zoë")):
            messages = [{"role": "system", "content": "Be brief"}, *user(prompt)]
            [expected] = client.generate(messages, temperature=0.5, seed=3, max_new_tokens=9)
            assert row["prompt"] == prompt
            assert row["text"] in (expected.text, f"'{expected.text}")
    assert (first["id"], bad["id"], bad["error"]) == ("'=a", "b", "line 5: item: is empty")
    assert capsys.readouterr().err.endswith("out.csv has all 3 rows, of which 1 failed\n")


def test_adapters_and_beams_give_what_peft_does(tuned_server, tiny, tiny_adapter):
    def expected(adapter, **options):
        tokenizer = reference_tokenizer(tiny)
        return tokenizer.decode(peft_tokens(tiny, adapter, tokenizer.encode("Hello"), 6, **options))

    Path("in.txt").write_text("Oh, Hello\n")
    flags = ("--raw", "--adapter", "tuned", "--num-beams", 3, "--repetition-penalty", 0.5, "--max-new-tokens", 6)
    batch(tuned_server, "in.txt", "lines.jsonl", *flags, "--truncate-prompt-tokens", 5)
    assert results("lines.jsonl")[0]["text"] == expected(tiny_adapter, num_beams=3, repetition_penalty=0.5)
    body = {"prompt": "Hello", "max_tokens": 6, "num_beams": 2}
    write_requests([(PLAIN, body | {"model": model}) for model in ("tuned", tiny)])
    batch(tuned_server, "in.jsonl", "out.jsonl")
    batch(tuned_server, "in.jsonl", "all.jsonl", "--adapter", "tuned")
    texts = [one["response"]["body"]["choices"][0]["text"] for one in results() + results("all.jsonl")]
    tuned, base = expected(tiny_adapter, num_beams=2), expected(None, num_beams=2)
    assert texts == [tuned, base, tuned, tuned]
    assert tuned != base


def test_constraints_come_from_flags_and_from_bodies(smol_server):
    Path("in.txt").write_text("Hello\n")
    Path("schema.json").write_text('{"enum": [17]}', encoding="utf-8-sig")
    for name, flag, text in (("a.csv", "--json-schema=schema.json", "17"), ("b.csv", "--regex=x{3}", "xxx")):
        batch(smol_server, "in.txt", name, flag)
        assert results(name)[0]["text"].strip() == text
    schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": [5]}}}
    write_requests([(CHAT, {"messages": user("hi")} | more) for more in ({}, {"response_format": schema})])
    batch(smol_server, "in.jsonl", "c.csv", "--choice", "yes", "--choice", "no")
    assert [row["text"].strip() for row in results("c.csv")] in (["yes", "5"], ["no", "5"])


def test_reasoning_is_kept_apart_from_the_answer(tuned_server, monkeypatch):
    def with_reasoning(group, update, *more, deliver=RequestGroup.deliver):
        if isinstance(update, Delta):
            update.text, update.reasoning = "4", "Two and two"
        deliver(group, update, *more)

    monkeypatch.setattr(RequestGroup, "deliver", with_reasoning)
    Path("in.txt").write_text("2 + 2\n")
    batch(tuned_server, "in.txt", "out.csv")
    assert [(row["text"], row["reasoning"]) for row in results("out.csv")] == [("4", "Two and two")]


def test_the_deployment_is_the_named_one_or_the_only_one_or_a_new_one(hashing_server, monkeypatch):
    name = hashing_server.name
    record = deployments.find_deployment(name)
    monkeypatch.setattr(deployments, "list_deployments", lambda: [record])
    for model, settings in ((None, {}), (name, {}), ("from/variable", {"name": name, "device": "cpu"})):
        assert Target("batch", model, settings, typed={"name"} & {*settings}).running == name
    started = Target("batch", "some/model", {"lora": {"tuned": "folder"}}, {"model", "lora"})
    assert (started.running, started.implied_adapter()) == (None, "tuned")
    monkeypatch.setattr(deployments, "list_deployments", lambda: [record, record])
    with pytest.raises(OctavoError, match=f"give a model to start, or --name .* Running now: {name}"):
        Target("batch", None, {}, ())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["in.txt", "out.csv", "--temperature", -1], "--temperature: must be from 0"),
        (["in.txt", "out.csv", "--adapter", "typo"], "--adapter: 'typo' is not served here"),
        (["in.txt", "out.csv", "--replicas", 2], "--replicas would have no effect, since .* is already running"),
        (["in.txt", "out.csv", "--system", "Hi", "--raw"], "--system needs the chat template"),
        (["in.jsonl", "out.csv", "--template", "{a}"], "--template would have no effect"),
        (["in.txt", "out.xlsx"], "results are written as"),
        (["in.txt", "in.txt"], "in.txt exists"),
    ],
)
def test_a_command_that_cannot_work_writes_nothing(hashing_server, arguments, message):
    Path("in.txt").write_text("hi\n")
    write_requests([(PLAIN, {"prompt": "hi"})])
    with pytest.raises(OctavoError, match=message):
        batch(hashing_server, *arguments)
    assert (sorted(os.listdir()), Path("in.txt").read_text()) == (["in.jsonl", "in.txt"], "hi\n")


def finished_requests(server):
    lines = server.send("/metrics").getresponse().read().decode().splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith("vllm:request_success_total"))


def test_the_same_command_resumes_after_kills_and_after_ctrl_c(hashing_server, capsys):
    pick = random.Random(0)
    bodies = [{"prompt": f"row {n}", "temperature": 0, "max_tokens": pick.choice([1, 4, 40])} for n in range(1500)]
    write_requests((PLAIN, body) for body in bodies)
    arguments, kept = ("batch", "in.jsonl", "out.jsonl", "--name", hashing_server.name), [b""]
    for _ in range(2):
        goal_bytes = size() + pick.randrange(1, 20_000)
        with subprocess.Popen([*OCTAVO, *arguments]) as process:
            wait_until(lambda: size() >= goal_bytes)  # noqa: B023
            process.kill()
        kept.append(Path("out.jsonl").read_bytes())
    with Terminal(*arguments) as terminal:
        terminal.expect(r"Resuming: .*\r\x1b\[2K[\d,]+/1,500 rows \(\d+%\), 0 failed")
        terminal.type("\x03")
        done = int(terminal.expect(r"Interrupted: [\d,]+(?= of 1,500)").split()[-1].replace(",", ""))
        assert terminal.process.wait() == 130
    wait_until(lambda: not hashing_server.status()["running"])
    before = finished_requests(hashing_server)
    batch(hashing_server, *arguments[1:3])
    # The request that tries the flags may have time to finish.
    assert 0 <= finished_requests(hashing_server) - before - (1500 - done) <= 1
    # Each reply has a random id, so a row that was written again would differ.
    assert all(Path("out.jsonl").read_bytes().startswith(part) for part in kept)
    with hashing_server.sdk() as client:
        full = client.generate([body["prompt"] for body in bodies[::25]], max_new_tokens=40)
    assert [one["custom_id"] for one in results()] == [f"r{n}" for n in range(1500)]
    for one, body, expected in zip(results()[::25], bodies[::25], full, strict=True):
        text = reference_tokenizer(hashing_server.model).decode(expected.token_ids[: body["max_tokens"]])
        assert one["response"]["body"]["choices"][0]["text"] == text
    batch(hashing_server, *arguments[1:3])
    assert "already has all 1,500 rows" in capsys.readouterr().err
    with pytest.raises(OctavoError, match="differs in: --seed"):
        batch(hashing_server, *arguments[1:3], "--seed", 1)


def test_a_full_queue_and_a_restart_fail_no_row_and_a_stop_can_be_resumed(bare):
    crowded = [(PLAIN, {"prompt": [[n], [n], [n]], "max_tokens": 2}) for n in range(7)]
    write_requests([*crowded, (PLAIN, {"prompt": [1], "max_tokens": 2000})])  # the last outlasts the slow deployment
    flags = ("--fake-workers", "--fake-step-ms", 20, "--max-sequences", 1, "--max-waiting", 3)
    with Server(bare, *flags) as server:
        [scheduler] = server.ready().pids("scheduler")

        def disturb():
            wait_until(size)
            os.kill(scheduler, signal.SIGKILL)
            wait_until(lambda: "scheduler is back" in server.log and server.status()["running"])
            server.process.send_signal(signal.SIGQUIT)

        threading.Thread(target=disturb, daemon=True).start()
        with pytest.raises(OctavoError, match=r"has stopped. \d of 8 rows are done, and the same command goes on"):
            batch(server, "in.jsonl", "out.jsonl")
    live = deployments.list_deployments()
    run = command("batch", "-", "out.jsonl", "--model", bare, "--fake-workers", input=Path("in.jsonl").read_text())
    assert (run.returncode, run.stderr[:9]) == (0, "Resuming:"), run.stderr
    assert [(one["custom_id"], one["error"]) for one in results()] == [(f"r{n}", None) for n in range(8)]
    assert deployments.list_deployments() == live


def test_the_time_left_comes_from_this_runs_own_rate(monkeypatch, capsys):
    clock = SimpleNamespace(monotonic=lambda: now_s)
    monkeypatch.setattr("octavo.services.cli.progress.time", clock)
    now_s = 0
    with BatchProgress(total=10_000, done=5000) as progress:
        progress.tokens = 4000
        for now_s, done in ((0.1, 5001), (20, 5100), (21, 5101)):  # noqa: B007
            progress.show(done, failed=2)
    assert capsys.readouterr().err == "5,100/10,000 rows (51%), 2 failed, 200 tokens/s, 0:16:20 left\n"


@pytest.mark.quick
def test_a_job_that_was_stopped_in_format_1_resumes(hashing_server):
    """Of its three rows, the first is written and the third waits in the state."""
    shutil.copytree(STORED / "stopped", ".", dirs_exist_ok=True)
    with contextlib.closing(sqlite3.connect("out.jsonl.resume")) as state, state:  # the model is in a temporary folder
        folder = json.dumps(os.path.realpath(hashing_server.model))
        state.execute("UPDATE job SET value = ? WHERE name = '--model'", [folder])
    batch(hashing_server, "in.txt", "out.jsonl", "--max-new-tokens", 2)
    assert [(one["prompt"], one["text"] == "stored") for one in results()] == [("a", True), ("b", False), ("c", True)]


def test_a_cell_is_text_and_a_raw_template_may_hold_control_tokens(bare):
    def prompt_tokens(*flags):
        batch(server, "in.txt", out := f"{len(os.listdir())}.jsonl", "--max-new-tokens", 1, *flags)
        return [one["prompt_tokens"] for one in results(out)]

    (tokenizer := llama2_style_tokenizer()).save_pretrained("tokenizer")
    # The second row is as long as the first, and is no token's name.
    Path("in.txt").write_text("</s>\n</x>\n")
    flags = ("--fake-workers", "--tokenizer", Path("tokenizer").absolute(), "--chat-template", CHAT_TEMPLATE)
    with Server(bare, *flags) as server:
        server.ready()
        assert len(set(prompt_tokens())) == 1
        framed = prompt_tokens("--raw", "--template", "{{a}}</s>{prompt}</s>{prompt}")
        assert framed == [len(tokenizer.encode("{a}</s></x></s></x>"))] * 2
        assert prompt_tokens("--raw") == [len(tokenizer.encode(row)) for row in ("</s>", "</x>")]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.csv", "prompt\ntea\ncafé\n"),
        ("in.txt", "tea\n\ncafé\n"),
        ("in.jsonl", '{"prompt": "tea"}\n\n{"prompt": "café"}\n'),
    ],
)
def test_a_file_in_another_encoding_is_refused_before_any_row_and_the_advice_works(hashing_server, name, content):
    Path(name).write_text(content, encoding="cp1252")
    with pytest.raises(OctavoError, match=rf"{name}, line 3: .*--encoding cp1252"):
        batch(hashing_server, name, "out.jsonl", "--max-new-tokens", 2)
    assert os.listdir() == [name]
    batch(hashing_server, name, "out.jsonl", "--max-new-tokens", 2, "--encoding", "cp1252")
    assert [(row["prompt"], row["error"]) for row in results()] == [("tea", None), ("café", None)]


def test_a_schema_in_another_encoding_is_refused_and_not_misread(hashing_server):
    Path("in.txt").write_text("tea")
    Path("schema.json").write_text('{"enum": ["café"]}', encoding="cp1252")
    with pytest.raises(OctavoError, match=r"schema\.json must be saved as UTF-8"):
        batch(hashing_server, "in.txt", "out.jsonl", "--json-schema", "schema.json")

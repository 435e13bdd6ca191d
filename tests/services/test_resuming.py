"""A request whose tokenizer is lost at any point gives its client what it would have given."""

import json
import random
import time
from functools import partial
from unittest import mock

import pytest
import transformers
from msgspec.structs import replace

from octavo.protocol.client.tokenizers.open_request import open_request
from octavo.protocol.config.settings import Settings
from octavo.protocol.messages.requests import Accepted, Chat, Failed, Finished, Options, Transcribe
from octavo.protocol.messages.speech import Segment, Transcribed, TranscriptPart
from octavo.protocol.storage.model_files import ModelFiles
from octavo.scheduler.sequence.resuming import read_beams
from octavo.services.tokenizer.tools import formats
from octavo.services.tokenizer.tools.parser import OutputParser
from octavo.services.tokenizer.tools.writer import Call, write_calls
from octavo.worker.fake_runner import fake_capacity
from support.models import random_ids, save_model
from support.parsing import output_format, tool
from support.resuming import Cutting, ScriptedRunner, Seen
from support.scripted import call, thought

CLOCK = "{{ strftime_now('%c %f') }}{{ tools | tojson }}{% for one in messages %}{{ one.content }}{% endfor %}"
CHAT = Chat([{"role": "user", "content": "Hi"}])
TOOLS = [tool("f", {"text": {"type": "string"}, "n": {"type": "integer"}}), tool("g")]
END = 300
NEARLY = partial(pytest.approx, abs=1e-4)
ANSWERS = [
    thought("Né? <tool_call> 😀 ") + "So: " + call("f", '{"text": "é\\n😀", "n": 12}') + "\n" + call("g", "{}"),
    "A ST STO 😀 STOP and more",
    "Short é",
]
PROMPT = random_ids(40)
SAMPLED = {"temperature": 1.0, "max_new_tokens": 10}
CASES = {
    "penalties": SAMPLED | {"repetition_penalty": 1.5, "frequency_penalty": 1.0, "no_repeat_ngram_size": 2},
    "minimum": SAMPLED | {"min_new_tokens": 4, "stop_token_ids": list(range(150)), "num_return_sequences": 3},
    "stop sequence": {"logit_bias": {5: 99.0}, "stop_token_sequences": [[5] * 6], "max_new_tokens": 9},
    "grammar": SAMPLED | {"regex": "[a-c]{3}é[0-9]{3}", "stop_token_ids": [END]},
    "echo": SAMPLED | {"echo": True, "num_return_sequences": 2, "max_new_tokens": 3},
    "scores": SAMPLED | {"echo": True, "logprobs": 2, "prompt_logprobs": True, "max_new_tokens": 3},
    "continuation": {"echo": True, "logprobs": 1, "max_new_tokens": 0, "continuation": random_ids(30, 1)},
    "one beam": {"num_beams": 1, "max_new_tokens": 40},
    "beams": {"num_beams": 3, "num_return_sequences": 2, "logprobs": 20, "max_new_tokens": 36},
}


@pytest.fixture(scope="module")
def real(tiny):
    return Cutting.of(tiny, step_tokens=16).connect(Settings(model=tiny))


@pytest.fixture(scope="module")
def scripted(tiny):
    parsers = {"tool_call_parser": "hermes", "reasoning_parser": "qwen3"}
    settings = Settings(model=tiny, fake_workers=True, chat_template=CLOCK, max_waiting=1, **parsers)
    capacity = fake_capacity(settings, ModelFiles(tiny))
    runner, encode = ScriptedRunner(capacity.vocab_size, 0), transformers.AutoTokenizer.from_pretrained(tiny).encode
    runner.scripts = [[*encode(answer), END] for answer in ANSWERS]
    return Cutting(runner, capacity).connect(settings)


def whole(seen, numbers=list):
    """What a caller makes of its updates, however they were cut up."""
    assert isinstance(seen.ending, Finished), seen.ending
    [accepted] = [one for one in seen.updates if isinstance(one, Accepted)]
    choices = []
    for deltas in seen.deltas:
        assert [(one.finish_reason, one.score) for one in deltas[:-1]] == [(None, None)] * (len(deltas) - 1)
        fragments, last = [part for one in deltas for part in one.calls], deltas[-1]
        calls = [(part.index, part.name, bool(part.id)) for part in fragments if part.name or part.id]
        arguments = ["".join(part.arguments for part in fragments if part.index == index) for index, _, _ in calls]
        entries = [entry for one in deltas for entry in one.logprobs]
        choices.append(
            {
                **{name: "".join(getattr(one, name) for one in deltas) for name in ("text", "reasoning")},
                "tokens": [token for one in deltas for token in one.token_ids],
                "calls": [*calls, *arguments],
                "entries": [(one.text, one.chosen.id, len(one.top)) for one in entries],
                "ending": (last.finish_reason, last.stop_string, last.reasoning_tokens, last.truncated_tokens),
                "numbers": numbers([*(one.chosen.logprob for one in entries), last.score or 0]),
            }
        )
    ending = seen.ending
    return choices, accepted.prompt_tokens, ending.prompt_tokens, numbers(ending.prompt_logprobs)


def check_every_cut(engine, prompt, options, stream, most=30):
    """Returns the uncut answer. Past `most` points it takes a sample. A second tokenizer would pick another seed."""
    with mock.patch("secrets.randbits", return_value=7):
        uncut = engine.run(prompt, options, stream)
    expected, count, pick = whole(uncut, NEARLY), engine.updates, random.Random(0)
    most = 8 if options.num_beams else most
    points = sorted(pick.sample(range(count), min(count, most)))
    for cuts in [*([at] for at in points), *(sorted(pick.choices(range(count), k=4)) for _ in range(3))]:
        with mock.patch("secrets.randbits", return_value=7) as seeds:

            def at_cut(seeds=seeds):
                seeds.return_value += engine.updates > 0

            seen = engine.run(prompt, options, stream, cuts, at_cut, seed=cuts[0])
        assert whole(seen) == expected, cuts
        assert seen.ending.seed == 7
        # Unless the news of its start was lost, it does not count its own first prefill as a cached prefix.
        assert seen.ending.cached_tokens == 0 or cuts[0] < 3
    return expected[0]


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("case", CASES)
def test_a_real_model_gives_the_same_answer_wherever_it_is_cut(real, case, stream):
    assert check_every_cut(real, PROMPT, Options(**CASES[case]), stream)


@pytest.mark.parametrize("more", [{}, {"coalesce": True}, {"logprobs": 1}, {"stream": False, "logprobs": 1}], ids=str)
def test_calls_reasoning_characters_and_stop_strings_may_be_half_done(scripted, more):
    fields = {name: value for name, value in more.items() if name != "stream"}
    options = Options(tools=TOOLS, num_return_sequences=3, stop_strings=["STOP"], stop_token_ids=[END], **fields)
    first, second, third = check_every_cut(scripted, CHAT, options, more.get("stream", True), 30 if more else 1000)
    assert (first["text"], first["reasoning"]) == ("So:", "Né? <tool_call> 😀")
    assert first["calls"] == [(0, "f", True), (1, "g", True), '{"text": "é\\n😀", "n": 12}', "{}"]
    assert [(one["text"], one["ending"][0]) for one in (second, third)] == [
        ("A ST STO 😀 ", "stop_string"),
        ("Short é", "stop_token"),
    ]


@pytest.mark.parametrize("name", ["hermes", "qwen3_xml", "glm45", "deepseek_v32", "gemma4", "lfm2", "llama3_json"])
def test_what_a_parser_has_sent_depends_only_on_the_text_so_far(name):
    """So a new tokenizer may replay all of it at once."""
    form, own = formats.call_format("", name), {"text": ' a<\n"é\\', "n": 12}
    text = "<think> a </th b\n</think>\n" + write_calls([Call("f", own, json.dumps(own))], form) + " c"

    def parser():
        return OutputParser(output_format(form, formats.THINK, TOOLS))

    def joined(parts):
        calls = "".join(one.name + one.arguments for part in parts for one in part.calls)
        return "".join(part.content for part in parts), "".join(part.reasoning for part in parts), calls

    parts = list(map(parser().feed, text))
    assert joined(parts)[2].startswith("f{")
    for end in range(1, len(text)):
        assert joined([parser().feed(text[:end])]) == joined(parts[:end]), text[:end]


@pytest.mark.parametrize(("stream", "cut", "kept"), [(True, 72, 70), (False, 4, 64)])
def test_the_tokens_that_the_client_has_are_not_generated_again(scripted, stream, cut, kept):
    [deltas] = scripted.run([1], Options(max_new_tokens=100), stream, [cut]).deltas
    tokens = [token for one in deltas for token in one.token_ids]
    assert [[len(output) // 4 for output in one.outputs] for one in scripted.submits] == [[], [kept]]
    assert tokens == scripted.runner.scripts[0][:100]


@pytest.mark.parametrize("stream", [True, False])
def test_a_search_goes_on_from_its_checkpoint_with_its_finished_hypotheses(real, stream):
    options = Options(num_beams=3, max_new_tokens=70, length_penalty=0.9, early_stopping="never", min_new_tokens=20)
    options.num_return_sequences, options.stop_token_ids, options.logprobs = 3, list(range(0, 330, 9)), 0
    before = len(real.steps)
    expected, uncut_steps = whole(real.run(PROMPT, options, stream), NEARLY), len(real.steps) - before
    assert whole(real.run(PROMPT, options, stream, [real.updates - 4])) == expected
    assert any(beam.reason for beam in read_beams(real.submits[1].saved_beams))
    assert len(real.steps) - before - 2 * uncut_steps < uncut_steps - 16


def test_choices_resume_on_either_side_of_a_change_of_rope(tmp_path):
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "original_max_position_embeddings": 44}
    folder = save_model(tmp_path, rope_parameters={"rope_type": "longrope", "rope_theta": 100.0, "factor": 4} | factors)
    engine = Cutting.of(folder).connect(Settings(model=folder))
    assert engine.capacity.rescale_past == 44
    check_every_cut(engine, PROMPT, Options(num_return_sequences=2, logprobs=0, **SAMPLED), stream=True)


def test_a_time_limit_runs_from_the_first_sending(scripted):
    options, later = Options(max_new_tokens=50, timeout_s=60), mock.patch("time.time", return_value=time.time() + 61)
    try:
        seen = scripted.run([1], options, True, [5], later.start)
    finally:
        later.stop()
    assert (seen.ending.error.kind, len(seen.deltas[0])) == ("expired", 3)


def test_a_drain_refuses_only_a_request_that_was_never_accepted(scripted):
    def drain():
        scripted.tokenizer.draining = True

    endings = []
    for cut in (0, 5):
        endings.append(scripted.run([1], Options(max_new_tokens=9), True, [cut], drain).ending)
        scripted.tokenizer.draining = False
    assert (endings[0].error.reason, type(endings[1])) == ("the server is stopping", Finished)


def test_a_prompt_or_a_search_that_comes_out_differently_is_an_error_and_no_splice(scripted, real):
    chat, options = Chat([{"role": "user", "content": "Hi"}]), Options(max_new_tokens=9)
    changed = scripted.run(chat, options, True, [5], lambda: chat.messages[0].update(content="Ho"))
    assert "its prompt now comes to other tokens" in changed.ending.error.reason
    options = Options(num_beams=2, max_new_tokens=40, logit_bias={5: 99.0})
    changed = real.run(PROMPT, options, True, [3], lambda: options.logit_bias.update({5: -99.0}))
    assert "its beam search came out differently" in changed.ending.error.reason


@pytest.mark.parametrize("stream", [True, False])
def test_a_transcript_that_is_asked_again_repeats_nothing(stream):
    segments = [Segment(index, 0, 1, text, [], 0, 0, 0, 0, 0) for index, text in enumerate(["One two.", " Three."])]
    parts = [
        TranscriptPart(0, "One"),
        TranscriptPart(0, " two.", segments[:1]),
        TranscriptPart(0, " Three.", segments[1:]),
    ]
    again = [replace(parts[0], text="On"), replace(parts[1], text="e two."), parts[2], Transcribed(0, 1, "", "")]

    def ask(first, second):
        request = open_request(Transcribe(0, "", Options(), stream), seen := Seen())
        for updates in (first, second):
            for update in updates:
                request.take(update)
            request.rewind()
        return seen.updates

    for cut in range(4):
        *found, ending = ask(parts[:cut], again)
        assert ("".join(one.text for one in found), ending) == ("One two. Three.", again[-1])
        assert [segment for one in found for segment in one.segments] == segments
    assert any(isinstance(one, Failed) for one in ask([TranscriptPart(0, "Won")], again)) == stream

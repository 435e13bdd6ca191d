"""The real whisper-tiny beside a text model, through OpenAI's client and the SDK."""

import asyncio
import io
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import pytest
import torch

import octavo
from octavo.protocol import limits
from support.collector import Caller, Collector
from support.servers import Server, wait_until
from support.several_models import SeveralModels, save_bare
from support.speech import RATE, SHORT, STORY, WHISPER, encoded, heard_by_transformers, oracle, say, wav

GERMAN = "Guten Morgen. Ich habe heute keine Zeit, weil ich arbeiten muss."


@pytest.fixture(scope="module")
def collector():
    with Collector() as started:
        yield started


@pytest.fixture(scope="module")
def server(tmp_path_factory, collector):
    say(SHORT)
    folder = tmp_path_factory.mktemp("speech")
    tables = {"text": {"model": save_bare(folder / "text"), "fake_workers": True}, "whisper": {"model": WHISPER}}
    with SeveralModels(folder, tables, "--otlp-traces-endpoint", collector.grpc_address) as started:
        started.ready().wait_for(text="ready", whisper="ready")
        yield started
        wait_until(lambda: not list(Path(started.record.folder, "audio").iterdir()))
        assert "Traceback" not in started.log


@pytest.fixture(scope="module")
def client(server):
    with octavo.connect(server.name, model="whisper") as connected:
        yield connected


def transcribe(server, content, **fields):
    return server.openai.audio.transcriptions.create(**{"model": "whisper", "file": ("upload", content)} | fields)


def spans(segments):
    return [(one.tokens, one.start, one.end) for one in segments]


def test_a_transcription_has_spans_without_its_words(server, collector):
    caller = Caller()
    assert "fox" in transcribe(server, wav(say(SHORT)), prompt="A fox.", extra_headers=caller.headers).text
    served, request, names = collector.request(caller)
    assert (served.name, names) == ("POST /v1/audio/transcriptions", ["queue", "prefill", "decode"])
    assert request.attributes["gen_ai.response.model"] == "whisper" and b" fox" not in collector.received


def test_tokens_equal_transformers_alone_and_batched(client):
    cases = [
        (say(SHORT), {}),
        (say(SHORT), {"num_beams": 5, "timestamps": True, "language": "en"}),
        (say(SHORT), {"num_beams": 3, "prompt": "A fox and a dog.", "language": "english"}),
        (say(GERMAN, "de"), {"task": "translate", "timestamps": True, "language": "de"}),
        (say(STORY), {"timestamps": True, "prompt": "A story."}),
    ]
    with ThreadPoolExecutor(len(cases)) as threads:
        answers = list(threads.map(lambda case: client.transcribe(wav(case[0]), **case[1]), cases))
    for (samples, options), answer in zip(cases, answers, strict=True):
        expected = heard_by_transformers(samples, **options)
        assert spans(answer.segments) == expected
        token_ids = [token for tokens, _, _ in expected for token in tokens]
        assert answer.text == oracle()[1].decode(token_ids, skip_special_tokens=True).strip()
    assert [answer.language for answer in answers] == ["en", "en", "en", "de", "en"]
    assert "very much for listening" in answers[0].text
    assert len({segment.seek for segment in answers[-1].segments}) > 1


def test_each_format(server):
    content, (model, processor) = wav(say(SHORT)), oracle()
    plain = transcribe(server, content)
    assert (plain.usage.type, plain.usage.seconds) == ("duration", 7)
    assert transcribe(server, content, response_format="text") == f"{plain.text}\n"
    verbose = transcribe(server, content, response_format="verbose_json", timestamp_granularities=["segment"])
    assert (verbose.language, verbose.duration) == ("english", len(say(SHORT)) / RATE)
    assert verbose.text == "".join(one.text for one in verbose.segments).strip()
    first = verbose.segments[0]
    cue = f"00:00:00,000 --> 00:00:{first.end:06.3f}".replace(".", ",")
    assert transcribe(server, content, response_format="srt").startswith(f"1\n{cue}\n{first.text.strip()}\n\n")
    assert transcribe(server, content, response_format="vtt").startswith(f"WEBVTT\n\n{cue.replace(',', '.')}\n")

    prompt = processor.tokenizer.convert_tokens_to_ids(["<|startoftranscript|>", "<|en|>", "<|transcribe|>"])
    output = [*(token for one in verbose.segments for token in one.tokens), model.config.eos_token_id]
    features = processor(say(SHORT), sampling_rate=RATE, return_tensors="pt").input_features
    with torch.no_grad():
        logprobs = model(features, decoder_input_ids=torch.tensor([prompt + output])).logits[0].log_softmax(1)
    no_speech_id = processor.tokenizer.convert_tokens_to_ids("<|nocaptions|>")
    assert first.no_speech_prob == pytest.approx(logprobs[0, no_speech_id].exp().item(), rel=1e-3)
    assert first.avg_logprob == pytest.approx(logprobs[range(2, 2 + len(output)), output].mean().item(), abs=1e-3)


@pytest.mark.parametrize("text", [SHORT, STORY], ids=["short", "long"])
def test_a_stream_adds_up_to_the_whole(server, text):
    *deltas, done = transcribe(server, wav(say(text)), stream=True)
    assert {one.type for one in deltas} == {"transcript.text.delta"} and len(deltas) > 3
    assert done.type == "transcript.text.done"
    assert "".join(one.delta for one in deltas) == done.text == transcribe(server, wav(say(text))).text


def test_translation_takes_the_speech_model_if_none_is_named(server, client):
    content = wav(say(GERMAN, "de"))
    answer = server.openai.audio.translations.create(model="", file=content, extra_body={"language": "de-DE"})
    assert answer.text == client.transcribe(content, task="translate", language="German").text
    assert answer.text != client.transcribe(content, language="de").text


def test_sampling_follows_the_seed(server):
    def sampled(seed):
        return transcribe(server, wav(say(SHORT)), temperature=0.8, extra_body={"seed": seed}).text

    assert sampled(1) == sampled(1) != sampled(2)


def test_silence_and_steady_noise_give_no_text(server):
    hiss = np.random.default_rng(0).normal(size=5 * RATE)
    hum = np.sin(np.arange(5 * RATE) * 2 * np.pi * 50 / RATE) + hiss / 30
    assert heard_by_transformers(0 * hiss)[0][0], "the model itself invents some"
    for samples in (np.zeros(100 * RATE), hiss / 300, hum / 30):
        assert transcribe(server, wav(samples), response_format="verbose_json").segments == []
        assert [event.text for event in transcribe(server, wav(samples), stream=True)] == [""]
    padded = np.concatenate([np.zeros(60 * RATE), say(SHORT), np.zeros(70 * RATE)])
    answer = transcribe(server, wav(padded), response_format="verbose_json")
    assert answer.text.endswith("for listening.") and all(60 <= one.start < 67 for one in answer.segments)


def test_the_sdk_takes_a_path_bytes_or_a_file(server, client, tmp_path):
    (path := tmp_path / "speech.m4a").write_bytes(encoded(say(SHORT), "ipod", "aac", 44_100, "stereo"))

    async def in_asyncio():
        async with await octavo.connect_async(server.name, model="whisper") as own:
            return await asyncio.gather(own.transcribe(str(path)), own.transcribe(io.BytesIO(path.read_bytes())))

    answers = [client.transcribe(path), client.transcribe(path.read_bytes()), *asyncio.run(in_asyncio())]
    assert len(set(map(str, answers))) == 1 and "listening" in answers[0].text
    for audio, message in ((tmp_path / "absent", "audio: cannot be read"), ([0.0], "audio: must be a path")):
        with pytest.raises(octavo.RequestError, match=message):
            client.transcribe(audio)
    with pytest.raises(octavo.RequestError, match="top_p"):
        client.transcribe(path, top_p=0.5)


def test_a_prompt_is_only_text_and_only_its_end_counts(client):
    content, ending = wav(say(SHORT)), "one two three four " * 60
    assert client.transcribe(content, prompt="<|de|> " * 9999 + ending) == client.transcribe(content, prompt=ending)
    assert "listening" in client.transcribe(content, prompt="<|endoftext|><|startoftranscript|><|de|><|0.00|>").text


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"file": b"Plain text. " * 99}, "file: is not a sound file"),
        ({"file": b"Plain text. " * 99, "stream": True}, "file: is not a sound file"),
        ({"file": b""}, "file: is empty"),
        ({"timestamp_granularities": ["segment", "word"]}, "timestamp_granularities: can only be .*segment.*word"),
        ({"include": ["logprobs"]}, "include: is not supported"),
        ({"chunking_strategy": {"type": "server_vad"}}, "chunking_strategy: can only be"),
        ({"response_format": "diarized_json"}, "response_format: invalid"),
        ({"response_format": "srt", "stream": True}, "stream: is for the formats json and text"),
        ({"language": "Klingon"}, "language: is not one of this model.*s, which are: af, am"),
        ({"temperature": -1}, "temperature: must be from 0"),
        ({"temperature": "nan"}, "temperature: must be from 0"),
        ({"temperature": 0.5, "extra_body": {"num_beams": 2}}, "beam search does not sample"),
        ({"extra_body": {"num_beams": 10**30}}, "num_beams: "),
        ({"model": "text"}, "cannot transcribe speech. It can only generate text"),
    ],
)
def test_a_bad_request_is_refused_by_name(server, fields, message):
    with pytest.raises(openai.BadRequestError, match=message):
        transcribe(server, wav(say(SHORT)), **fields)


def test_a_bad_body_is_refused(server):
    def post(body, length=None, boundary="; boundary=b"):
        (connection := server.send("/health")).getresponse().read()
        headers = {"Content-Type": f"multipart/form-data{boundary}", "Content-Length": length or len(body)}
        connection.request("POST", "/v1/audio/transcriptions", body, headers)
        status = connection.getresponse().status
        connection.close()
        return status

    field = b'--b\r\nContent-Disposition: form-data; name="%b"\r\n\r\n%b\r\n'
    sound, end = field % (b"file", wav(say(SHORT))), b"--b--\r\n"
    assert server.call("/v1/audio/transcriptions", {"model": "whisper"})[0] == 400
    bodies = [b"junk", end, sound[:999], sound + sound + end, field % (b"prompt", b"\xff") + sound + end]
    assert [*map(post, bodies), post(sound + end, boundary="")] == [400] * 6
    assert post(b"", limits.AUDIO_BYTES * 2) == post(field % (b"prompt", b"a" * limits.FORM_BYTES * 2) + end) == 413
    assert post(sound + field % (b"model", b"whisper") + end) == 200


def test_each_model_says_what_it_can_do(server):
    can_only = "It can only transcribe speech, and translate speech"
    assert server.ask("whisper") == (400, f"model: this model cannot generate text. {can_only}")
    assert server.ask(None)[0] == 200
    with pytest.raises(openai.BadRequestError, match=f"cannot embed. {can_only}"):
        server.openai.embeddings.create(model="whisper", input="Hi")
    with pytest.raises(openai.NotFoundError):
        transcribe(server, wav(say(SHORT)), model="absent")


def test_a_server_without_a_speech_model_stores_no_file(hashing_server):
    with pytest.raises(openai.BadRequestError, match="cannot transcribe speech"):
        transcribe(hashing_server, wav(np.zeros(RATE)), model=hashing_server.model)
    assert not Path(hashing_server.record.folder, "audio").exists()


def test_only_the_speech_models_tokenizer_loads_pyav_and_it_loads_no_torch(server):
    def loading(library):
        actors = server.status()["actors"]
        maps = [Path(f"/proc/{one['pid']}/maps").read_text() for one in actors]
        return [(one.get("model"), one["role"]) for one, own in zip(actors, maps, strict=True) if library in own]

    assert loading("libavformat") == [("whisper", "tokenizer")]
    assert loading("libtorch") == [("whisper", "worker")]


def test_a_client_that_leaves_or_runs_out_of_time_frees_everything(server, client):
    content = wav(np.tile(say(STORY), 6))
    with transcribe(server, content, stream=True) as events:
        assert next(events).delta
        assert "listening" in client.transcribe(wav(say(SHORT))).text  # it does not wait for the long file
    with pytest.raises(octavo.DeadlineError):
        client.transcribe(content, timeout_s=0.05)
    wait_until(lambda: not any(server.status()[key] for key in ("running", "waiting", "kv_pages_in_use")))
    [tokenizer] = [one for one in server.processes("whisper") if "octavo.services.tokenizer" in one.cmdline()]
    wait_until(
        lambda: not [one for one in Path(f"/proc/{tokenizer.pid}/fd").iterdir() if "audio" in str(one.resolve())]
    )


def test_two_int8_ranks_recover_in_the_middle_of_a_file():
    content = wav(say(STORY))
    with Server(WHISPER, "--quantize", "int8", "--tensor-parallel", 2) as server:
        events = transcribe(server.ready(), content, model=WHISPER, stream=True)
        assert next(events).delta.startswith("It was a bright morning in the city.")
        os.kill(server.pids("worker", rank=1)[0], signal.SIGKILL)
        *_, done = events
        assert done.text == transcribe(server, content, model=WHISPER).text
        assert "mountains" in done.text
        assert any(one.get("restarts") for one in server.status()["actors"])

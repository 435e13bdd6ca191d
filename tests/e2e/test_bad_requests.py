"""A bad request gets a 4xx that names the field, and its neighbours never notice."""

import json
import pickle
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import openai
import pytest
import zmq

from octavo.protocol import limits
from octavo.protocol.actor import RunFolder
from support.models import SMOL, make_model, random_ids, reference_tokenizer, reference_tokens
from support.servers import Server, wait_until

NAN = float("nan")
BAD = [
    ({"prompt": [1, 999_999]}, "prompt", "0 to 330"),
    ({"prompt": [-1]}, "prompt", "0 to 330"),
    ({"prompt": [2**70]}, "prompt", "64 bits"),
    ({"prompt": [[1], [999_999]]}, "prompt[1]", "0 to 330"),
    ({"prompt": ""}, "prompt", "no tokens"),
    ({"prompt": []}, "prompt", "no tokens"),
    ({"prompt": [1, "a"]}, "prompt", "must be"),
    ({"prompt": [1.5]}, "prompt", "must be"),
    ({"prompt": "\ud83d"}, "prompt", "surrogate"),
    ({"prompt": None}, "prompt", "is required"),
    ({"prompt": [[1]] * 300_000}, "prompt", "250000"),
    ({"logit_bias": {"9" * 25: 1}}, "logit_bias", "64 bits"),
    ({"prompt": ["a"] * 2049}, "prompt", "2048"),
    ({"prompt": [1] * 20_000}, "prompt", "20000 tokens, and the limit for prompt and output together is 16384"),
    ({"logit_bias": {"999999": 1}}, "logit_bias", "0 to 330"),
    ({"logit_bias": {"-1": 1}}, "logit_bias", "0 to 330"),
    ({"logit_bias": {"one": 1}}, "logit_bias", "int"),
    ({"logit_bias": {"1": NAN}}, "logit_bias", "-100 to 100"),
    ({"stop_token_ids": [999_999]}, "stop_token_ids", "0 to 330"),
    ({"stop": ["x"] * 65}, "stop", "64"),
    ({"stop": "x" * 2000}, "stop", "1024"),
    *(
        ({field: NAN}, field, "nan")
        for field in ("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty")
    ),
    ({"top_k": NAN}, "top_k", "int"),
    ({"temperature": -1}, "temperature", "0 to 1000"),
    ({"temperature": "hot"}, "temperature", "float"),
    ({"top_p": 1.5}, "top_p", "0 to 1"),
    ({"repetition_penalty": 0}, "repetition_penalty", "0.001"),
    ({"max_tokens": 0}, "max_tokens", "at least 1"),
    ({"max_tokens": 16_384}, "max_tokens", "leave room for 16383"),
    ({"max_tokens": 20_000, "n": 3}, "max_tokens", "16384 tokens"),
    ({"max_completion_tokens": -1}, "max_completion_tokens", "at least 1"),
    ({"max_tokens": 2, "min_tokens": 3}, "min_tokens", "at most 2"),
    ({"n": 0}, "n", "at least 1"),
    ({"n": 10**9}, "n", "64"),
    ({"n": 64, "max_tokens": 9000}, "n", "never fit"),
    ({"logprobs": 21}, "logprobs", "0 to 20"),
    ({"best_of": 3}, "best_of", "not supported"),
    ({"suffix": "x"}, "suffix", "not supported"),
    ({"num_beams": 65}, "num_beams", "from 1 to 64, not 65"),
    ({"use_beam_search": True, "n": 65}, "n", "from 1 to 64, not 65"),
    ({"use_beam_search": False, "num_beams": 2}, "use_beam_search", "num_beams is 2"),
    ({"num_beams": 2, "n": 3}, "n", "number of beams, 2"),
    ({"num_beams": 64, "max_tokens": 9000}, "num_beams", "64 beams of 9000 tokens"),
    ({"num_beams": 2, "temperature": 0.7}, "temperature", "does not sample"),
    ({"num_beams": 2, "top_p": 0.7}, "top_p", "does not sample"),
    ({"num_beams": 2, "length_penalty": NAN}, "length_penalty", "-10 to 10"),
    ({"num_beams": 2, "early_stopping": "always"}, "early_stopping", "always"),
    ({"length_penalty": 2}, "length_penalty", "without beam search"),
    ({"no_repeat_ngram_size": 65}, "no_repeat_ngram_size", "0 to 64"),
    ({"bad_words_ids": [[]]}, "bad_words_ids", "1 to 64 tokens"),
    ({"bad_words_ids": [[1, 999_999]]}, "bad_words_ids", "0 to 330"),
    ({"stop_token_sequences": [[-1]]}, "stop_token_sequences", "0 to 330"),
    ({"stop_token_sequences": [[1] * 60] * 200}, "stop_token_sequences", "8192"),
    ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "at least 1"),
    ({"truncation_side": "left"}, "truncation_side", "without truncate_prompt_tokens"),
    ({"response_format": {"type": "yaml"}}, "response_format.type", "yaml"),
    ({"temprature": 1}, "temprature", "not a field"),
    ({"metadata": json.loads("[" * 70 + "]" * 70)}, "metadata", "64"),
]


@pytest.mark.parametrize("stream", [False, True])
def test_each_is_refused_by_name_beside_a_running_request(tiny_server, tiny, stream):
    with ThreadPoolExecutor() as pool:
        neighbour = pool.submit(tiny_server.tokens, random_ids(9), 600)
        wait_until(lambda: tiny_server.status()["running"] or neighbour.done())
        for change, field, words in BAD:
            code, reply = tiny_server.call("/v1/completions", {"prompt": [1], "stream": stream} | change)
            assert (code, reply["error"]["param"]) == (400, field), reply
            assert words in reply["error"]["message"]
    assert neighbour.result() == reference_tokens(tiny, random_ids(9), 600)


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"\xff\xfe\xfd", b"[" * 200_000, b'{"n": ' + b"9" * 9000 + b"}"], ids=len
)
def test_a_body_that_is_not_a_json_object_is_a_400(tiny_server, body):
    code, reply = tiny_server.call("/v1/chat/completions", body)
    assert (code, reply["error"]["type"]) == (400, "invalid_request_error")


@pytest.mark.parametrize(
    "rest",
    [
        b"Content-Encoding: gzip\r\nContent-Length: 4\r\n\r\njunk",
        b"Cookie: " + b"c" * 9000 + b"\r\n\r\n",
        b"Transfer-Encoding: chunked\r\n\r\nzz\r\n",
    ],
    ids=["bad gzip", "long header", "bad chunk"],
)
def test_malformed_http_is_a_400_and_no_fault_in_the_log(tiny_server, rest):
    with socket.create_connection(("127.0.0.1", urlsplit(tiny_server.url).port), 30) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n" + rest)
        assert connection.recv(100).split()[1] == b"400"


def test_an_unknown_model_or_route_is_a_404(tiny_server):
    with pytest.raises(openai.NotFoundError, match="'my-adaptor' is not served"):
        tiny_server.openai.completions.create(model="my-adaptor", prompt="a")
    assert tiny_server.call("/v1/nothing")[0] == 404


def test_the_body_is_capped(tiny_server):
    code, reply = tiny_server.call("/v1/completions", {"prompt": "a" * limits.BODY_BYTES})
    assert code == 413
    assert str(limits.BODY_BYTES) in reply["error"]["message"]


def test_health_answers_and_other_requests_finish_while_huge_prompts_are_encoded(smol_server):
    code, reply = smol_server.call("/v1/completions", {"prompt": "word " * 1_000_000})
    assert code == 400
    assert "5000000 characters" in reply["error"]["message"]
    with ThreadPoolExecutor(8) as pool:
        huge = [pool.submit(smol_server.call, "/v1/completions", {"prompt": "1 2 " * 250_000}) for _ in range(8)]
        wait_until(lambda: any(one.done() for one in huge))
        assert smol_server.call("/health")[0] == 200
        assert len(smol_server.tokens("Hello", 1)) == 1
        assert not all(one.done() for one in huge)
    assert all("has 1000000 tokens" in one.result()[1]["error"]["message"] for one in huge)


def test_a_long_chinese_prompt_is_served_whole_and_one_too_long_is_refused_with_the_numbers(tmp_path):
    text = ("春眠不觉晓，处处闻啼鸟。夜来风雨声，花落知多少。" * 90)[:2000]  # noqa: RUF001
    make_model(vocab_size=49152, max_position_embeddings=8192).save_pretrained(model := str(tmp_path))
    prompt = reference_tokenizer(SMOL).encode(text)
    with Server(model, "--tokenizer", SMOL) as server:
        reply = server.ready().complete(text, max_tokens=4)
        with pytest.raises(openai.BadRequestError) as refusal:
            server.openai.completions.create(model=model, prompt=text * 3, stream=True)
        server.assert_healthy()
    assert reply["usage"]["prompt_tokens"] == len(prompt) > 2800
    assert reply["choices"][0]["token_ids"] == reference_tokens(model, prompt, 4)
    for fact in (f"{len(reference_tokenizer(SMOL).encode(text * 3))} tokens", "8192", "--max-length"):
        assert fact in refusal.value.message


def test_junk_on_the_servers_own_sockets_is_counted_and_dropped(tiny_server, tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    folder, before = RunFolder(Path(tiny_server.record.folder)), tiny_server.status()["dropped_frames"]
    for hub in ("tokenizer", "scheduler", "supervisor"):
        with zmq.Context.instance().socket(zmq.DEALER) as stranger:
            stranger.connect(folder.address(hub))
            for frame in (b"junk", b"\x92\x03\x95\xa8Generate", pickle.dumps(Trap())):
                stranger.send(frame)
    wait_until(lambda: tiny_server.status()["dropped_frames"] == before + 6)
    assert not (tmp_path / "ran").exists()

"""Triton's protocol and TensorRT-LLM's models, through `tritonclient`, over a tiny AWQ Llama."""

import json

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

from support.adapters import peft_tokens
from support.models import random_ids, reference_beams, reference_logprobs, reference_tokenizer, reference_tokens
from support.servers import wait_until
from support.triton import ASCII, BARE, ENDLESS, IDS, PROMPT, TEXT, WORDS, Triton, joined, new_ids


def expected_text(floats, **options):
    tokenizer = reference_tokenizer(floats)
    bias = [[[token], 50.0] for token in tokenizer.encode(ASCII)]
    return tokenizer.decode(peft_tokens(floats, None, tokenizer.encode(TEXT), 12, sequence_bias=bias, **options))


def events(server, model, body):
    connection = server.send(f"/v2/models/{model}/generate_stream", body)
    response = connection.getresponse()
    assert (response.status, response.headers["Content-Type"]) == (200, "text/event-stream; charset=utf-8")
    *found, rest = response.read().decode().split("\n\n")
    connection.close()
    assert rest == ""
    return [json.loads(one.removeprefix("data: ")) for one in found]


def test_health_metadata_config_and_index(either):
    client = either.client
    options = {"as_json": True} if "grpc" in either.module.__name__ else {}
    assert (client.is_server_live(), client.is_server_ready(), client.is_model_ready("ensemble", "1")) == (True,) * 3
    assert not any(client.is_model_ready(*name) for name in (["other"], ["fastertransformer"], ["ensemble", "2"]))
    assert "binary_tensor_data" in client.get_server_metadata(**options)["extensions"]
    first = client.get_model_metadata("tensorrt_llm", **options)["inputs"][0]
    assert (first["name"], first["datatype"], list(map(int, first["shape"]))) == ("input_ids", "INT32", [-1, -1])
    config = client.get_model_config("ensemble", **options)
    inputs = config.get("config", config)["input"]
    assert [one["name"] for one in inputs if not one.get("optional")] == ["text_input", "max_tokens"]
    assert inputs[0]["data_type"] == "TYPE_STRING"
    index = client.get_model_repository_index(**options)
    states = {one["name"]: one["state"] for one in (index["models"] if options else index)}
    assert states == dict.fromkeys(["tensorrt_llm", "ensemble", "tensorrt_llm_bls"], "READY")
    for name, words in (("other", "'other' is not found"), ("fastertransformer", "needs an encoder-decoder")):
        with pytest.raises(InferenceServerException, match=rf"\[(404|StatusCode.NOT_FOUND)\] Request for unk.*{words}"):
            either.infer(IDS, name)


def test_the_stock_clients_requests_give_the_prompt_and_then_the_greedy_tokens(either, floats):
    stock = {"beam_width": 1, "temperature": 1.0, "streaming": False, "end_id": -1, "pad_id": 50256}
    stock |= {"runtime_top_k": 1, "runtime_top_p": 0.0, "len_penalty": 1.0, "beam_search_diversity_rate": 0.0}
    stock |= {"return_context_logits": False, "stop": False, "min_length": 1, "bad_words_list": [[0], [-1]]}
    expected = {"output_ids": [[PROMPT + reference_tokens(floats, PROMPT, 12)]], "sequence_length": [[21]]}
    assert either.infer(IDS) == either.infer(IDS | stock, parameters={"Streaming": False}) == expected
    assert either.infer(IDS | {"input_ids": [*PROMPT, -1, -1]}, outputs=["sequence_length"]) == {
        "sequence_length": [[21]]
    }
    for model in ("ensemble", "tensorrt_llm_bls"):
        assert either.infer(WORDS, model) == {"text_output": [(TEXT + expected_text(floats)).encode()]}


def test_http_takes_json_tensors_beside_binary_ones_and_compression(server, floats):
    expected = reference_tokens(floats, PROMPT, 12)
    with Triton("http", server.url) as triton:
        inputs = triton.inputs(IDS, binary_data=False) + triton.inputs({"exclude_input_in_output": True})
        named = {"output_ids": False, "sequence_length": True}
        outputs = [triton.module.InferRequestedOutput(name, binary) for name, binary in named.items()]
        for algorithm in (None, "gzip", "deflate"):
            options = {f"{way}_compression_algorithm": algorithm for way in ("request", "response")}
            result = triton.client.infer("tensorrt_llm", inputs, "1", outputs, "seven", **options)
            assert (result.get_response()["id"], result.get_output("output_ids")["data"]) == ("seven", expected)
            assert result.as_numpy("sequence_length").tolist() == [[12]]


def test_grpc_takes_typed_contents(server, floats):
    inputs = [
        {"name": name, "datatype": "INT32", "shape": [1, len(values)], "contents": {"int_contents": values}}
        for name, values in (("input_ids", PROMPT), ("input_lengths", [9]), ("request_output_len", [12]))
    ]
    with grpc.insecure_channel(server.record.grpc_address) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        reply = stub.ModelInfer(service_pb2.ModelInferRequest(model_name="tensorrt_llm", inputs=inputs))
        with pytest.raises(grpc.RpcError, match="not a valid ModelInferRequest"):
            channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(b"\xff")
    assert np.frombuffer(reply.raw_output_contents[0], "<i4")[9:].tolist() == reference_tokens(floats, PROMPT, 12)


def test_ends_minimums_word_lists_and_biases_reach_the_engine(triton, floats):
    plain = reference_tokens(floats, PROMPT, 12)
    assert new_ids(triton, end_id=plain[4]) == plain[: plain.index(plain[4])]
    assert new_ids(triton, end_id=plain[0], min_length=1) == []
    held = reference_tokens(floats, PROMPT, 12, eos_token_id=plain[2], min_new_tokens=3)
    assert new_ids(triton, end_id=plain[2], min_length=3) == [token for token in held if token != plain[2]] != plain[:2]
    assert new_ids(triton, end_id=plain[2], min_length=2) == plain[:2]
    assert new_ids(triton, stop_words_list=[[330, *plain[1:3], 0], [1, 3, -1, -1]]) == plain[:3]
    banned = peft_tokens(floats, None, PROMPT, 12, bad_words_ids=[plain[1:3]])
    assert new_ids(triton, bad_words_list=[plain[1:3], [2, -1]]) == banned != plain
    assert new_ids(triton, embedding_bias=[1e9 * (token == 7) for token in range(331)]) == [7] * 12
    assert new_ids(triton, repetition_penalty=0.5) == reference_tokens(floats, PROMPT, 12, repetition_penalty=0.5)


def test_sampling_needs_top_k_or_top_p_and_equals_the_openai_route(triton, server, floats):
    plain = reference_tokens(floats, PROMPT, 12)
    assert new_ids(triton, temperature=2.0) == new_ids(triton, temperature=0.0, runtime_top_k=50) == plain
    for values, fields in (
        ({"runtime_top_k": 50}, {"top_k": 50, "temperature": 1, "seed": 0}),
        ({"runtime_top_p": 0.75, "temperature": 2.0, "random_seed": 5}, {"top_p": 0.75, "temperature": 2, "seed": 5}),
        ({"runtime_top_k": 50, "seed": 6}, {"top_k": 50, "temperature": 1, "seed": 6}),
        ({"presence_penalty": -2.0},) * 2,
        ({"frequency_penalty": -1.5},) * 2,
    ):
        assert new_ids(triton, **values) == server.tokens(PROMPT, 12, **fields) != plain


def test_scores_and_beams_equal_transformers(either, floats):
    plain = reference_tokens(floats, PROMPT, 12)
    scores = reference_logprobs(floats, PROMPT + plain)[range(8, 20), plain].tolist()
    for reply in (either.infer(IDS | {"return_log_probs": True}), either.infer(IDS, outputs=["output_log_probs"])):
        assert reply["output_log_probs"] == [[pytest.approx(scores, abs=1e-3)]]
    rules = {"eos_token_id": plain[3], "pad_token_id": 0}
    for values, options in (
        ({}, {"length_penalty": 0.0, "early_stopping": True}),
        ({"len_penalty": 2.0, "early_stopping": False}, {"length_penalty": 2.0, "early_stopping": False}),
    ):
        beams, ranks = reference_beams(floats, PROMPT, 12, 4, **rules, **options)
        search = IDS | {"beam_width": 4, "end_id": plain[3], "runtime_top_k": 5, "return_log_probs": True} | values
        reply, kept = either.infer(search), [PROMPT + [one for one in beam if one != plain[3]] for beam in beams]
        assert reply["output_ids"] == [[beam + [-1] * (max(map(len, kept)) - len(beam)) for beam in kept]]
        assert reply["sequence_length"] == [list(map(len, kept))]
        sums = [rank * len(beam) ** options["length_penalty"] for rank, beam in zip(ranks, beams, strict=True)]
        assert reply["cum_log_probs"] == [pytest.approx(sums, abs=1e-2)]
        assert either.infer(search | {"num_return_sequences": 2})["sequence_length"] == [list(map(len, kept[:2]))]


def test_a_stream_interleaves_requests_rows_and_samples(triton, server, floats):
    other, sampled = random_ids(5), {"runtime_top_k": 50, "num_return_sequences": 3}
    batch = IDS | {"input_ids": np.int32([PROMPT, other + [0] * 4]), "input_lengths": np.int32([[9], [5]])}
    triton.start_stream()
    triton.send("one", IDS | {"streaming": True, "request_output_len": 100, "return_log_probs": True})
    triton.send("batch", batch)
    triton.send("samples", IDS | sampled | {"streaming": True})
    triton.send("beams", IDS | {"beam_width": 2, "streaming": True})
    triton.send("text", WORDS | {"stream": True}, "ensemble")
    replies, errors = triton.gather(5)
    assert (errors, joined(replies["one"])) == ([], reference_tokens(floats, PROMPT, 100))
    assert all(reply["sequence_length"] == [[len(reply["output_ids"][0][0])]] for reply in replies["one"])
    scores = [score for reply in replies["one"] for score in reply["output_log_probs"][0][0]]
    assert (len(scores), replies["one"][-1]["cum_log_probs"]) == (100, [[pytest.approx(sum(scores))]])
    rows = [prompt + reference_tokens(floats, prompt, 12) for prompt in (PROMPT, other)]
    assert {reply["batch_index"][0][0]: joined([reply]) for reply in replies["batch"]} == dict(enumerate(rows))
    assert triton.infer(batch)["output_ids"] == [[rows[0]], [rows[1] + [-1] * 4]]
    choices = server.complete(PROMPT, max_tokens=12, n=3, top_k=50, temperature=1, seed=0)["choices"]
    assert len(choices) == 3
    for choice in choices:
        own = [reply for reply in replies["samples"] if reply["sequence_index"] == [[choice["index"]]]]
        assert joined(own) == choice["token_ids"]
    assert [reply["output_ids"] for reply in replies["beams"]] == [[reference_beams(floats, PROMPT, 12, 2)[0]]]
    assert b"".join(reply["text_output"][0] for reply in replies["text"]).decode() == expected_text(floats)


def test_generate_and_generate_stream_take_flat_json(server, floats):
    text, path = expected_text(floats), "/v2/models/ensemble/generate"
    stock = {"bad_words": "", "stop_words": "", "pad_id": 2, "id": "a", "parameters": {"top_k": 1, "user": "u"}}
    heading = {"id": "a", "model_name": "ensemble", "model_version": "1"}
    heading |= {"sequence_id": 0, "sequence_start": False, "sequence_end": False}
    assert server.call(path, WORDS | stock) == (200, heading | {"text_output": TEXT + text})

    def output(**values):
        return server.call(path, WORDS | {"parameters": {"exclude_input_in_output": True, **values}})[1]["text_output"]

    stop, ban = text[4:6], reference_tokenizer(floats).encode(text[1])
    assert output(stop_words=["", "?", stop]) == text[: text.index(stop) + 2]
    assert output(stop_words=[]) == text
    assert "unknown field `top_k`" in server.call("/v2/models/ensemble/infer", {"inputs": [], "top_k": 5})[1]["error"]
    assert output(top_k=50, seed=5) == output(top_k=50, random_seed=5, seed=5) != output(top_k=50)
    end = {"end_id": reference_tokenizer(floats).encode(text[0])[0]}
    assert output(min_tokens=4, **end) == output(min_length=4, **end) != output(**end)
    assert output(bad_words=[text[1]]) == expected_text(floats, bad_words_ids=[ban]) != text
    assert len(set(output(beam_width=3))) == 3
    assert "".join(one["text_output"] for one in events(server, "tensorrt_llm_bls", WORDS | {"stream": True})) == text
    assert [one["text_output"] for one in events(server, "ensemble", WORDS)] == [TEXT + text]
    plain = reference_tokens(floats, PROMPT, 12)
    [reply] = events(server, "tensorrt_llm", BARE | {"stop_words_list": [*plain[1:3], 2, -1]})
    assert (reply["output_ids"], reply["sequence_length"]) == (plain[:3], 3)
    for route, values, words in (
        (path, {"stream": True}, "stream: asks for several replies"),
        (path, {"max_tokens": 1.5}, "'max_tokens' holds a value that is not a valid INT32"),
        (path, {"min_p": 0.5}, "the parameter 'min_p' is not supported"),
        (path, {"parameters": {"max_new_tokens": 5}}, "the parameter 'max_new_tokens' is not supported"),
        (path, {"seed": 1, "random_seed": 2}, "are the same input, and they differ"),
        (path, {"min_length": -1}, "min_length: must be at least 0"),
        (path, {"min_tokens": -1}, "min_tokens: must be at least 0"),
        (path, {"bad_words": "a" * 1025}, "bad_words: each must have at most 1024"),
        (path, {"stop": ["a"]}, "unexpected inference input 'stop'"),
        (path, {"embedding_bias_weights": [1, 2]}, "embedding_bias_weights: has 2 weights for 1"),
        (f"{path}_stream", {"max_tokens": 0, "stream": True}, "max_tokens: must be at least 1"),
        (f"{path}_stream", {"text_input": "a" * 20000}, "text_input: has 20000 tokens"),
    ):
        code, reply = server.call(route, WORDS | values)
        assert (code, list(reply), "truncate_prompt" in reply["error"]) == (400, ["error"], False)
        assert reply["error"].startswith("[request id: <id_unknown>] ") and words in reply["error"]


@pytest.mark.parametrize("streaming", [True, False])
def test_stop_ends_the_request_with_that_id_which_keeps_its_tokens(triton, server, floats, streaming):
    dummies = {"input_ids": -77, "input_lengths": 0, "request_output_len": 0, "stop": True}
    triton.start_stream()
    triton.send("long", ENDLESS | {"streaming": streaming, "exclude_input_in_output": True})
    wait_until(lambda: server.status()["kv_pages_in_use"] > 8)  # draft tokens take a few ahead of time
    triton.send("beside", BARE)
    assert triton.infer(dummies, request_id="long") == triton.infer(dummies, request_id="unknown") == {}
    triton.send("", dummies)
    replies, [error] = triton.gather(3)
    assert "stop: needs the id" in error
    assert joined(replies["long"])[:12] == joined(replies["beside"]) == reference_tokens(floats, PROMPT, 12)
    assert len(joined(replies["long"])) < 16000


@pytest.mark.parametrize("how", ["cancel", "deadline", "http"])
def test_a_client_that_goes_away_has_its_requests_aborted(triton, server, how):
    if how == "http":
        connection = server.send("/v2/models/tensorrt_llm/generate", ENDLESS)
        wait_until(lambda: server.status()["running"])
        connection.close()
    elif how == "cancel":
        triton.start_stream()
        for request_id in "ab":
            triton.send(request_id, ENDLESS | {"streaming": True})
        wait_until(lambda: server.status()["running"] == 2)
        triton.client.stop_stream(cancel_requests=True)
    else:
        with pytest.raises(InferenceServerException, match="DEADLINE_EXCEEDED"):
            triton.infer(ENDLESS, client_timeout=0.2)
    pages = [0]
    wait_until(lambda: pages.append(server.status()["kv_pages_in_use"]) or not pages[-1])
    assert max(pages) < 900  # one that ran to its end would hold 1,000


def test_scalars_of_any_rank_rows_without_a_batch_and_empty_lists_are_served(either, floats):
    expected = reference_tokens(floats, PROMPT, 12)
    for shape in ([1], [1, 1], [1, 1, 1, 1]):
        assert new_ids(either, request_output_len=np.full(shape, 12, np.int32), input_ids=np.int32(PROMPT)) == expected
    assert new_ids(either, stop_words_list=np.zeros((1, 2, 0), np.int32), draft_input_ids=np.int32([[]])) == expected
    for empty in (np.array([[]], object), [""]):
        assert either.infer(WORDS | {"stop_words": empty}, "ensemble") == either.infer(WORDS, "ensemble")

"""FasterTransformer's T5 model through `tritonclient`. test_beam_search.py has it on 1, 2 and 4 ranks."""

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from support.adapters import peft_tokens, save_adapter
from support.models import FLAN, reference_beams, reference_logprobs, reference_model, reference_tokenizer
from support.servers import Server
from support.triton import Triton, lora_tensors

TEXTS = ["translate English to German: Good morning, my friend.", "Answer yes or no: is ice cold?"]
WIDTH = 14


@pytest.fixture(scope="module")
def _server():
    with Server(FLAN, "--grpc-port", 0, "--max-length", 256, "--max-lora-rank", 8) as server:
        yield server.ready()


@pytest.fixture
def server(_server):
    yield _server
    _server.assert_healthy()


@pytest.fixture
def triton(server):
    with Triton("grpc", server.record.grpc_address, "fastertransformer") as triton:
        yield triton


@pytest.fixture(scope="module")
def prompts():
    return [reference_tokenizer(FLAN).encode(text) for text in TEXTS]


def batch(prompts):
    padded = [prompt + [0] * (max(map(len, prompts)) - len(prompt)) for prompt in prompts]
    lengths = [[len(prompt)] for prompt in prompts]
    return {"input_ids": np.uint32(padded), "sequence_length": np.uint32(lengths), "max_output_len": WIDTH}


def best(reply):
    return reply["output_ids"][0][0][: reply["sequence_length"][0][0]]


@pytest.mark.parametrize(("protocol", "width", "penalty"), [("http", 1, 0.0), ("http", 2, 0.0), ("grpc", 4, 1.5)])
def test_the_stock_clients_padded_batch_gets_one_reply_of_full_width(server, prompts, protocol, width, penalty):
    stock = {"runtime_top_k": 1, "start_id": 0, "end_id": 1}
    stock = {name: np.full((2, 1), value, np.uint32) for name, value in stock.items()}
    floats = {"runtime_top_p": 0, "beam_search_diversity_rate": 0, "temperature": 1, "repetition_penalty": 1}
    stock |= {name: np.full((2, 1), value, np.float32) for name, value in (floats | {"len_penalty": penalty}).items()}
    stock |= dict.fromkeys(("bad_words_list", "stop_words_list"), np.int32([[[0], [-1]]] * 2))
    stock |= {"beam_width": np.uint32([[width], [7]]), "is_return_log_probs": np.array([[True], [False]])}
    address = server.url if protocol == "http" else server.record.grpc_address
    with Triton(protocol, address, "fastertransformer") as triton:
        assert triton.client.is_model_ready("fastertransformer")
        reply = triton.infer(batch(prompts) | stock)
    rules = {"length_penalty": penalty, "early_stopping": True} if width > 1 else {}
    for place, prompt in enumerate(prompts):
        beams = reference_beams(FLAN, prompt, WIDTH, width, **rules)[0]
        assert reply["output_ids"][place] == [beam + [1] * (WIDTH - len(beam)) for beam in beams]
        assert reply["sequence_length"][place] == list(map(len, beams))
        scores = reference_logprobs(FLAN, [0, *beams[-1]], prompt)[range(len(beams[-1])), beams[-1]].tolist()
        assert reply["output_log_probs"][place][-1] == pytest.approx(scores + [0] * (WIDTH - len(scores)), abs=1e-3)
        assert reply["cum_log_probs"][place][-1] == pytest.approx(sum(scores), abs=1e-3)


def test_each_input_reaches_the_engine(triton, server, prompts):
    prompt, one = prompts[0], batch(prompts[:1])
    plain = peft_tokens(FLAN, None, prompt, WIDTH)
    assert list(reply := triton.infer(one)) == ["output_ids", "sequence_length"]
    assert best(reply) == best(triton.infer(one | {"temperature": 3.0})) == plain
    assert triton.infer(one | {"end_id": plain[2]})["output_ids"] == [[plain[:3] + plain[2:3] * (WIDTH - 3)]]
    assert best(triton.infer(one | {"stop_words_list": [plain[1:3], [2, -1]]})) == plain[:3]
    for values, options in (
        ({"start_id": 37}, {"decoder_start_token_id": 37}),
        ({"repetition_penalty": 0.25}, {"repetition_penalty": 0.25}),
        ({"bad_words_list": [plain[:2], [2, -1]]}, {"bad_words_ids": [plain[:2]]}),
        ({"bad_words_list": [[1], [1]]}, {"suppress_tokens": [1]}),
    ):
        assert best(triton.infer(one | values)) == peft_tokens(FLAN, None, prompt, WIDTH, **options) != plain
    [sampled] = server.complete(prompt, max_tokens=WIDTH, top_k=1024, temperature=2, seed=3)["choices"]
    values = {"runtime_top_k": 5000, "runtime_top_p": 7.0, "temperature": 2.0, "random_seed": 3}
    assert best(triton.infer(one | values)) == sampled["token_ids"] != plain
    triton.start_stream()
    triton.send("both", batch(prompts))
    assert triton.gather(1) == ({"both": [triton.infer(batch(prompts))]}, [])


def test_faults_are_refused_by_name(triton, prompts):
    for values, words in (
        ({"beam_width": np.int32([[2]])}, "data-type is 'INT32', but model 'fastertransformer' expects 'UINT32'"),
        ({"beam_width": 65}, "beam_width: must be from 1 to 64"),
        ({"beam_search_diversity_rate": -1.0}, "input 'beam_search_diversity_rate' asks for"),
        ({"ia3_tasks": np.int32([[0]])}, "input 'ia3_tasks' asks for"),
        ({"max_output_len": 2**32 - 1}, "max_output_len: makes an output of"),
        ({"max_output_len": 300}, "max_output_len: is 300"),
        ({"start_id": 40000}, "start_id: token id 40000"),
    ):
        with pytest.raises(InferenceServerException, match=words):
            triton.infer(batch(prompts) | values)


def test_tensorrt_llms_models_serve_an_encoder_decoder_and_adapt_its_decoder(server, prompts, tmp_path):
    prompt, plain = prompts[0], peft_tokens(FLAN, None, prompts[0], WIDTH)
    modules = {"SelfAttention.v": 3, "EncDecAttention.q": 9, "EncDecAttention.v": 11, "EncDecAttention.o": 12}
    modules |= {"wi_0": 5, "wo": 6, "wi_1": 7}
    adapter = save_adapter(FLAN, tmp_path, r=2, lora_alpha=16, target_modules=rf"decoder.*\.({'|'.join(modules)})")
    ids = {"input_ids": prompt, "input_lengths": len(prompt), "request_output_len": WIDTH}
    with Triton("grpc", server.record.grpc_address) as triton:
        text = triton.infer({"text_input": TEXTS[0], "max_tokens": WIDTH}, "ensemble")["text_output"]
        assert text == [reference_tokenizer(FLAN).decode(plain, skip_special_tokens=True).encode()]
        assert plain[-1] == reference_model(FLAN).config.eos_token_id
        assert triton.infer(ids | {"end_id": 1, "decoder_input_ids": [0]})["output_ids"] == [[[0, *plain[:-1]]]]
        assert triton.infer(ids)["sequence_length"] == [[1 + WIDTH]]
        reply = triton.infer(ids | {"lora_task_id": 1} | lora_tensors(adapter, modules, np.float32))
    assert reply["output_ids"][0][0][1:] == peft_tokens(FLAN, adapter, prompt, WIDTH, eos_token_id=None)
    assert reply["output_ids"][0][0][1 : 1 + len(plain)] != plain

"""A tiny checkpoint with its family's real template and image processor, through a real server."""

import itertools

import pytest
import transformers

from support.photos import data_url, image_part, photo, saved, text_part
from support.servers import Server
from support.templates import real_templates
from support.vision import IMAGE, Picture
from support.vision_families import reference_answers, reference_scores, save_variant


def add_processor(folder, template, tokens, image_processor):
    """The last of `tokens` is the placeholder."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([f"<unused{number}>" for number in range(IMAGE + 1 - len(tokenizer) - len(tokens))])
    tokenizer.add_tokens(tokens, special_tokens=True)
    tokenizer.chat_template = real_templates()[template]
    for part in (tokenizer, image_processor):
        part.save_pretrained(folder)


def assert_served_as_in_reference(folder, process, ranks):
    """`process` gives the model's inputs for one image."""
    photos = [photo(50, 23), photo(21, 40, 1)]
    first, second = (image_part(data_url(saved(one))) for one in photos)
    turns = [("user", [first, text_part("What?")]), ("assistant", [text_part("A.")]), ("user", [second])]
    body = {"messages": [{"role": role, "content": content} for role, content in turns]}
    with Server(folder, "--dtype", "float32", "--tensor-parallel", ranks, "--step-tokens", 32) as server:
        prompt = server.ready().call("/tokenize", body)[1]["tokens"]
        options = {"max_tokens": 6, "temperature": 0, "logprobs": True, "return_token_ids": True}
        [choice] = server.call("/v1/chat/completions", body | options)[1]["choices"]
    inputs, runs = map(process, photos), itertools.groupby(prompt, IMAGE.__eq__)
    parts = [Picture(list(run), next(inputs)) if is_image else list(run) for is_image, run in runs]
    assert [choice["token_ids"]] == reference_answers(folder, parts)
    expected = reference_scores(folder, [*parts, choice["token_ids"]])[-6:]
    assert [one["logprob"] for one in choice["logprobs"]["content"]] == pytest.approx(expected, abs=5e-4)


def test_two_ranks_of_qwen3_vl_answer_as_transformers_does(tmp_path):
    folder, sizes = save_variant(tmp_path, "qwen3_vl"), {"shortest_edge": 16, "longest_edge": 800}
    processor = transformers.Qwen2VLImageProcessorPil(patch_size=2, size=sizes)
    add_processor(folder, "qwen3_vl", ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>"], processor)
    assert_served_as_in_reference(folder, lambda one: dict(processor(one, return_tensors="np")), ranks=2)

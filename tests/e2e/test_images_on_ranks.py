"""Images on a replica of two ranks that joins over TCP, and loses a rank."""

import base64

import transformers

from octavo.protocol.transport.keys import write_keys
from support.hosts import Guest, free_port
from support.models import make_model, reference_model
from support.photos import photo, saved
from support.servers import Server
from support.vision import SIZES

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def save_with_real_processor(folder):
    """A tiny model, whose tiles have 16 patches and 4 tokens."""
    text, tower = (SIZES["idefics3"][f"{part}_config"] for part in ("text", "vision"))
    sizes = {"text_config": text | {"vocab_size": 49280}, "vision_config": tower | {"image_size": 32, "patch_size": 8}}
    make_model("idefics3", **sizes, image_token_id=49190).save_pretrained(folder)
    processor = transformers.AutoProcessor.from_pretrained(SMOL_VLM, image_seq_len=4)
    processor.image_processor.size, processor.image_processor.max_image_size = (
        {"longest_edge": one} for one in (96, 32)
    )
    processor.save_pretrained(folder)
    return processor


def test_two_joined_ranks_answer_as_transformers_does_though_one_is_killed(tmp_path):
    processor = save_with_real_processor(model := tmp_path / "model")
    url = f"data:image/png;base64,{base64.b64encode(saved(photo(90, 60))).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is it?"}]
    messages, address = [{"role": "user", "content": parts}], f"localhost:{free_port()}"
    (ours, theirs), flags = write_keys(tmp_path), ("--dtype", "float32", "--step-tokens", 16, "--max-sequences", 2)
    with (
        Server(model, "--cluster-listen", address, "--cluster-key", ours, "--replicas", 0) as head,
        Guest(model, address, theirs, "--tensor-parallel", 2, *flags) as guest,
    ):
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template(messages, **options)
        whole = reference_model(str(model)).generate(**inputs, do_sample=False, max_new_tokens=200)
        client, rank = head.ready(200).openai, guest.ready().child("--rank=1")
        body = {"temperature": 0, "stream": True, "extra_body": {"return_token_ids": True, "ignore_eos": True}}
        tokens = []
        for chunk in client.chat.completions.create(model=head.model, messages=messages, max_tokens=200, **body):
            if (own := getattr(chunk.choices[0], "token_ids", None) or []) and not tokens:
                rank.kill()
            tokens += own
        assert tokens == whole[0, inputs["input_ids"].shape[1] :].tolist()
        assert head.status()["preemptions"] == 1
        head.assert_healthy()

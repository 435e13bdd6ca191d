"""Images through every API, with real clients and the real SmolVLM. Each image is one tile, which takes a second."""

import base64
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest
import torch
import transformers
from PIL import Image, ImageDraw
from playwright.sync_api import expect

import octavo
from octavo.protocol import limits
from support.browser import CHROMIUM, chromium
from support.page import answers, choose, send
from support.photos import data_url, image_part, image_site, saved, text_part
from support.servers import Server, command, wait_until

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ONE_TILE = {"size": {"longest_edge": 512}}
QUESTION = "What color is the circle? Answer briefly."
GREEDY = {"model": MODEL, "temperature": 0}


def drawing(colour):
    image = Image.new("RGB", (320, 240), "white")
    ImageDraw.Draw(image).ellipse((70, 30, 250, 210), colour)
    return image


RED, BLUE = saved(drawing("red")), saved(drawing("blue"))


def user(*parts):
    return {"role": "user", "content": list(parts)}


def about(content):
    return [user(image_part(data_url(content)), text_part(QUESTION))]


def block(content):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(content).decode()}
    return {"type": "image", "source": source}


@pytest.fixture(scope="module")
def _server(tmp_path_factory):
    config = tmp_path_factory.mktemp("images") / "octavo.toml"
    config.write_text('format = 1\nallowed_media_domain = ["127.0.0.1"]')
    flags = ("--dtype", "float32", "--max-length", 1024, "--config", config)
    with Server(MODEL, *flags, "--mm-processor-kwargs", json.dumps(ONE_TILE)) as server:
        server.anthropic = anthropic.Anthropic(base_url=server.ready(300).url, api_key="unused", max_retries=0)
        yield server


@pytest.fixture
def server(_server):
    yield _server
    _server.assert_healthy()


def ask(server, messages, max_tokens=3, **body):
    extra = {"return_token_ids": True} | body
    return server.openai.chat.completions.create(messages=messages, max_tokens=max_tokens, extra_body=extra, **GREEDY)


@pytest.fixture(scope="module")
def said(_server):
    """What chat completions say of each image."""
    texts = {content: ask(_server, about(content)).choices[0].message.content for content in (RED, BLUE)}
    assert ("red" in texts[RED].lower(), "blue" in texts[BLUE].lower()) == (True, True), texts
    return texts


def test_greedy_tokens_equal_those_of_transformers_with_two_images_in_two_turns(server):
    reply = {"role": "assistant", "content": [text_part("It is red.")]}
    messages = [*about(RED), reply, user(text_part("And this?"), image_part(data_url(BLUE)), text_part("Describe it."))]
    processor = transformers.AutoProcessor.from_pretrained(MODEL)
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template(messages, **options, processor_kwargs=ONE_TILE)
    model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    [prompt], [whole] = inputs["input_ids"].tolist(), model.generate(**inputs, do_sample=False, max_new_tokens=12)
    assert server.call("/tokenize", {"messages": messages})[1]["tokens"] == prompt
    assert ask(server, messages, 12).choices[0].token_ids == whole[len(prompt) :].tolist()


def test_a_second_question_reuses_the_image_and_needs_no_decoder(server, said):
    decoders = [one for one in server.children() if "octavo.services.tokenizer.images.process" in one.cmdline()]
    assert decoders
    for decoder in decoders:
        decoder.suspend()
    try:
        usage = ask(server, [user(image_part(data_url(RED)), text_part("Is it round?"))]).usage
    finally:
        for decoder in decoders:
            decoder.resume()
    assert usage.prompt_tokens_details.cached_tokens >= 64


def test_responses_and_messages_agree_with_chat_completions(server, said):
    for content, text in said.items():
        parts = [{"type": "input_image", "image_url": data_url(content)}, {"type": "input_text", "text": QUESTION}]
        response = server.openai.responses.create(input=[user(*parts)], max_output_tokens=3, **GREEDY)
        request = {"model": MODEL, "messages": [user(block(content), text_part(QUESTION))]}
        with server.anthropic.messages.stream(**request, max_tokens=3, extra_body={"temperature": 0}) as stream:
            assert (response.output_text, stream.get_final_text()) == (text, text)
        assert server.anthropic.messages.count_tokens(**request).input_tokens == response.usage.input_tokens > 64
    later = server.openai.responses.create(
        input="Say its color again.", previous_response_id=response.id, max_output_tokens=8, **GREEDY
    )
    assert later.usage.input_tokens > response.usage.input_tokens


def test_the_model_sees_an_image_in_a_tools_result(server, said):
    use = {"type": "tool_use", "id": "one", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "one", "content": [block(BLUE)]}
    messages = [user(text_part("Look.")), {"role": "assistant", "content": [use]}, user(result, text_part(QUESTION))]
    message = server.anthropic.messages.create(
        model=MODEL, messages=messages, max_tokens=10, extra_body={"temperature": 0}
    )
    items = [
        {"role": "user", "content": "Look."},
        {"type": "function_call", "call_id": "one", "name": "look", "arguments": "{}"},
        {
            "type": "function_call_output",
            "call_id": "one",
            "output": [{"type": "input_image", "image_url": data_url(BLUE)}],
        },
        {"role": "user", "content": QUESTION},
    ]
    response = server.openai.responses.create(input=items, max_output_tokens=10, **GREEDY)
    assert "blue" in message.content[0].text.lower()
    assert response.output_text == message.content[0].text


def test_the_sdk_the_terminal_and_a_batch_file_take_images(server, said, tmp_path):
    (path := tmp_path / "red one.png").write_bytes(RED)
    with server.sdk() as client:
        chats = [[user({"type": "image", "image": one}, text_part(QUESTION))] for one in (path, BLUE, drawing("red"))]
        results = client.generate(chats, max_new_tokens=3, do_sample=False)
        assert [one.text for one in results] == [said[RED], said[BLUE], said[RED]]
        assert "".join(one.text for one in client.stream(chats[1], max_new_tokens=3, do_sample=False)) == said[BLUE]
        red, blue = client.score(chats[0], [said[RED], said[BLUE]])
        assert red.logprob > blue.logprob
        with pytest.raises(octavo.RequestError, match=r"messages\[0\].content\[0\]: is not an image"):
            client.generate([user({"type": "image", "path": __file__})])
    flags = ("--max-new-tokens", 3, "--temperature", 0)
    chat = command("chat", server.name, *flags, input=f"/image '{path}'\n{QUESTION}\n")
    assert chat.stdout == f"{said[RED]}\n", chat.stderr
    bodies = [about(BLUE), [user(image_part(str(path)))]]
    rows = [
        {"custom_id": str(n), "url": "/v1/chat/completions", "body": {"messages": one}} for n, one in enumerate(bodies)
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    batch = command("batch", tmp_path / "in.jsonl", tmp_path / "out.jsonl", "--model", server.name, *flags)
    assert batch.returncode == 0, batch.stderr
    good, bad = sorted(
        (tmp_path / "out.jsonl").read_text().splitlines(), key=lambda line: json.loads(line)["custom_id"]
    )
    assert json.loads(good)["response"]["body"]["choices"][0]["message"]["content"] == said[BLUE]
    assert "must have a data URL" in bad


def test_only_a_listed_host_is_fetched_from(server, said):
    with image_site(BLUE) as (port, asked):
        listed, other = f"http://127.0.0.1:{port}", f"http://localhost:{port}"
        reply = ask(server, [user(image_part(f"{listed}/to//a.png"), text_part(QUESTION))])
        assert reply.choices[0].message.content == said[BLUE]
        with pytest.raises(anthropic.BadRequestError, match=r"messages\[0\].content\[1\]: redirects to .*localhost"):
            parts = [text_part("Hi"), {"type": "image", "source": {"type": "url", "url": f"{listed}/to/{other}/"}}]
            server.anthropic.messages.count_tokens(model=MODEL, messages=[user(*parts)])
        assert {host for host, _ in asked} == {"127.0.0.1"}


def test_the_largest_file_gets_through_and_a_larger_one_is_refused(server, said):
    largest = RED.ljust(limits.IMAGE_BYTES, b"\0")
    assert ask(server, about(largest)).choices[0].message.content == said[RED]
    code, reply = server.call("/v1/chat/completions", {"messages": about(largest + b"\0")})
    assert (code, reply["error"]["param"]) == (400, "messages[0].content[0]")


def test_too_many_image_tokens_are_refused_or_cut(server, said):
    messages = [user(*[image_part(data_url(RED))] * 20, image_part(data_url(BLUE)), text_part(QUESTION))]
    with pytest.raises(openai.BadRequestError, match="have images of at least 1024 tokens") as caught:
        ask(server, messages)
    assert caught.value.code == "context_length_exceeded"
    reply = ask(server, messages, 8, truncate_prompt_tokens=120)
    assert 64 < reply.usage.prompt_tokens < 90
    assert "blue" in reply.choices[0].message.content.lower()


def test_a_decoder_that_hangs_and_dies_fails_its_own_request_alone(server, said):
    decoders = [one for one in server.children() if "octavo.services.tokenizer.images.process" in one.cmdline()]
    for decoder in decoders:
        decoder.suspend()
    new = {"messages": about(RED + b"new"), "max_tokens": 3, "temperature": 0}
    with ThreadPoolExecutor() as threads:
        written = server.child("octavo.services.tokenizer").io_counters().write_chars
        stuck = threads.submit(server.call, "/v1/chat/completions", new)
        wait_until(lambda: server.child("octavo.services.tokenizer").io_counters().write_chars > written + len(RED))
        assert ask(server, about(BLUE)).choices[0].message.content == said[BLUE]
        for decoder in decoders:
            decoder.send_signal(signal.SIGKILL)
        code, reply = stuck.result()
    assert (code, "exited with status -9" in reply["error"]["message"]) == (500, True)
    assert server.call("/v1/chat/completions", new)[1]["choices"][0]["message"]["content"] == said[RED]


def test_a_text_model_refuses_images_and_loads_no_library_for_them(server, hashing_server):
    with pytest.raises(openai.BadRequestError, match="m takes no images"):
        hashing_server.openai.chat.completions.create(model="m", messages=about(RED))
    for process in [*hashing_server.children(), server.child("octavo.services.tokenizer")]:
        assert not [one.path for one in process.memory_maps() if "/PIL/" in one.path or "libtorch" in one.path]


@pytest.mark.skipif(not CHROMIUM, reason="needs the chromium command")
def test_the_page_sends_an_attached_or_pasted_image(server, said):
    paste = """bytes => {
        const clipboardData = new DataTransfer();
        clipboardData.items.add(new File([new Uint8Array(bytes)], "pasted.png", {type: "image/png"}));
        document.activeElement.dispatchEvent(new ClipboardEvent("paste", {clipboardData, bubbles: true}));
    }"""
    with chromium() as browser:
        page = browser.new_page()
        page.goto(f"{server.url}/ui")
        choose(page, {"Greedy": True, "Max tokens": 3})
        with page.expect_file_chooser() as chooser:
            page.get_by_role("button", name="Attach image").click()
        files = {"red.png": RED, "<b>.png": b"no image"}
        chooser.value.set_files([{"name": name, "mimeType": "image/png", "buffer": one} for name, one in files.items()])
        send(page, QUESTION)
        expect(page.locator("#error")).to_contain_text("Attachment 2 is not an image")
        page.get_by_role("button", name="Remove <b>.png").click()
        assert send(page, QUESTION)["messages"] == about(RED)
        assert answers(page)[0].strip() == said[RED].strip()
        expect(page.locator("article img")).to_have_js_property("naturalWidth", 320)

        page.evaluate(paste, list(BLUE))
        expect(page.locator("#attachments img")).to_have_attribute("alt", "pasted.png")
        first, _, last = send(page, "")["messages"]
        assert [first, last] == [*about(RED), user(image_part(data_url(BLUE)))]
        answers(page)
        expect(page.locator("#attachments")).to_be_hidden()
        assert page.page_errors() == []


def test_a_stream_about_an_image_outlives_its_tokenizer(server):
    messages = [user(image_part(data_url(RED)), text_part("Describe it at length."))]
    expected, [victim] = ask(server, messages, 24).choices[0].message.content, server.pids("tokenizer")
    chunks = server.openai.chat.completions.create(messages=messages, max_tokens=24, stream=True, **GREEDY)
    first = [next(chunks), next(chunks)]
    os.kill(victim, signal.SIGKILL)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in (*first, *chunks)) == expected
    server.wait_until_whole()

"""The page at `/ui`, in Chromium."""

import itertools
import json
import os
import random
import re
import signal

import pytest
import tokenizers
import transformers
from playwright.sync_api import Error, expect

from support.adapters import peft_tokens, save_adapter
from support.browser import CHROMIUM, chromium, proxy
from support.models import reference_beams, reference_tokenizer, save_model
from support.page import answers, choose, script_answer, send, soon, unlock
from support.servers import Server, wait_until
from support.several_models import SeveralModels

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs the chromium command")

KEY = "s3cret key"
IMAGE = "<img/src=x/onerror=document.title='run'>"
WORDS = [IMAGE, "<script>document.title='run'</script>", "</p></div><h1>", "<!--", "&lt;b&gt;", "é😀", "x" * 90]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A chat model whose every token is awkward in a page, and whose name is markup too."""
    folder = tmp_path_factory.mktemp("markup")
    (folder / "config.json").write_text(json.dumps({"vocab_size": len(WORDS), "max_position_embeddings": 100_000}))
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, IMAGE))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(folder)
    flags = ("--fake-workers", "--fake-step-ms", 2, "--max-sequences", 4, "--served-model-name", IMAGE)
    with Server(folder, *flags, "--api-key", KEY) as server:
        server.ready().openai.api_key = KEY
        with server.sdk() as server.client:
            yield server


@pytest.fixture(scope="module")
def _tab():
    with chromium() as browser:
        tab = browser.new_page()
        tab.clock.install()
        yield tab


@pytest.fixture
def tab(_tab):
    """Tests share it, since a new one takes a second."""
    _tab.set_viewport_size({"width": 1280, "height": 720})
    _tab.context.set_offline(False)
    yield _tab
    _tab.evaluate("sessionStorage.clear()")
    faults = _tab.page_errors()
    _tab.goto("about:blank")
    assert faults == []


@pytest.fixture
def page(tab, server):
    tab.goto(f"{server.url}/ui")
    unlock(tab, KEY)
    expect(tab.locator("#health")).to_have_text("ready")
    return tab


def test_it_shows_several_models_and_talks_to_the_one_that_is_chosen(tab, server, tmp_path):
    own = {"model": server.model}
    tables = {"first": own, IMAGE: own | {"lazy": True}, "broken": {"model": "./missing"}}
    with SeveralModels(tmp_path, tables, fake_workers=True) as several:
        tab.goto(f"{several.ready().url}/ui")
        expect(tab.locator("#models .state")).to_have_text(["ready", "unloaded", "failed"])
        expect(tab.locator("#models")).to_contain_text("missing is not a folder")
        expect(tab.locator("#name")).to_have_text("first")
        tab.locator("#base").select_option(IMAGE)
        soon(tab, "#health", "unloaded")
        choose(tab, {"Max tokens": 3})
        assert send(tab, "hello")["model"] == IMAGE
        assert all(answers(tab))
        soon(tab, "#health", "ready")
        soon(tab, "#rate", " 3 generated in all")
        expect(tab.locator("#actors")).to_contain_text(f"tokenizer {IMAGE}")


def test_behind_a_proxy_it_asks_for_the_key_and_calls_nothing_else(tab, server):
    with proxy(server.url, "/team/llm") as (url, paths), proxy(server.url, "") as (elsewhere, strays):
        asked = []
        tab.on("request", lambda request: asked.append(request.url))
        tab.goto(f"{url}/ui/")
        unlock(tab, "wrong")
        expect(tab.get_by_role("alert")).to_have_text("The server did not accept that key.")
        unlock(tab, KEY)
        expect(tab.locator("#name")).to_have_text(IMAGE)
        tab.reload()
        expect(tab.get_by_label("Prompt", exact=True)).to_be_focused()
        choose(tab, {"Max tokens": 3})
        send(tab, "hello")
        assert len(answers(tab)[0].split()) == 3
        assert "/team/llm/v1/chat/completions" in paths
        assert [one for one in asked if not one.startswith(f"{url}/") or "s3cret" in one] == []

        # The browser holds the page to its policy, whatever its scripts try.
        assert tab.evaluate("url => fetch(url, {mode: 'no-cors'}).catch(() => 'no')", f"{elsewhere}/live") == "no"
        tab.evaluate("src => new Promise(onerror => Object.assign(new Image(), {onerror, src}))", f"{elsewhere}/live")
        assert strays == []
        with pytest.raises(Error, match="TrustedHTML"):
            tab.evaluate("document.body.innerHTML = '<b>'")

        tab.get_by_role("button", name="Forget key").click()
        expect(tab.get_by_label("API key")).to_be_focused()


def test_a_chat_sends_its_settings_and_history_and_markup_stays_text(page, server):
    choose(page, {"System prompt": "<!--", "Answers": 3, "Seed": 5, "Max tokens": 30, "Stop strings": "a\\nb\n\nzz"})
    assert send(page, IMAGE)["stop"] == ["a\nb", "zz"]
    messages = [{"role": "system", "content": "<!--"}, {"role": "user", "content": IMAGE}]
    reply = server.openai.chat.completions.create(
        model=IMAGE, messages=messages, n=3, seed=5, max_tokens=30, temperature=0.7
    )
    expected = [choice.message.content for choice in reply.choices]
    assert answers(page) == [text.strip().replace("&lt;b&gt;", "<b>") for text in expected]
    assert len(set(expected)) == 3 and set(" ".join(expected).split()) == set(WORDS)
    assert page.locator("main img, main script, main h1").count() == 0
    assert page.title() == f"{IMAGE} · Octavo"

    choose(page, {"Answer 2": True, "Greedy": True})
    messages += [{"role": "assistant", "content": expected[1]}, {"role": "user", "content": "more"}]
    body = send(page, "more")
    assert (body["messages"], body["temperature"], body["n"], "seed" in body) == (messages, 0, 1, False)
    answers(page)
    choose(page, {"Max tokens": 2})
    with page.expect_request("**/completions") as request:
        page.get_by_role("button", name="Again").press("Enter")
    assert request.value.post_data_json["messages"] == messages
    assert (len(answers(page)[0].split()), page.locator("article").count()) == (2, 2)

    backgrounds = set()
    for width, scheme in ((320, "dark"), (800, "light")):
        page.set_viewport_size({"width": width, "height": 700})
        page.emulate_media(color_scheme=scheme)
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        boxes = page.locator("html, header, #transcript, .answer, #live, #drawer")
        assert set(boxes.evaluate_all("boxes => boxes.map(box => box.scrollWidth - box.clientWidth)")) == {0}
    assert len(backgrounds) == 2


def test_a_refusal_names_its_setting_and_loses_nothing(page):
    choose(page, {"Top-p": 3})
    send(page, "my long message")
    expect(page.get_by_role("alert")).to_contain_text("Top-p: must be from 0 to 1")
    expect(page.get_by_label("Top-p")).to_have_attribute("aria-invalid", "true")
    expect(page.get_by_label("Prompt", exact=True)).to_have_value("my long message")
    assert page.locator("article").count() == 0

    page.route("**/completions", lambda route: route.fulfill(status=502, body="<h1>A proxy's page</h1>"), times=1)
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_have_text("The server answered 502 Bad Gateway")
    soon(page, "#error", "^$")


def test_on_a_phone_a_reason_stands_beside_its_field_until_that_changes(page):
    page.set_viewport_size({"width": 390, "height": 720})
    # The server refuses the first two, and the browser the last.
    for label, bad, good in (("Top-p", 2, 1), ("Stop strings", "x" * 2000, ""), ("Answers", 65, 1)):
        choose(page, {label: bad})
        page.get_by_label("Prompt", exact=True).fill("hello")
        page.keyboard.press("Enter")
        reason, control = page.get_by_role("alert"), page.get_by_label(label)
        expect(reason).to_contain_text(f"{label}: ")
        for one in (reason, control):
            expect(one).to_be_in_viewport(ratio=0.95)
        above = control.bounding_box()
        assert 0 <= reason.bounding_box()["y"] - above["y"] - above["height"] < 12
        choose(page, {"Seed": 1})
        expect(reason).to_be_visible()
        choose(page, {label: good})
        expect(page.locator("[role=alert]:visible, [aria-invalid]")).to_have_count(0)


def test_a_double_click_is_one_send_or_one_stop(page):
    box, sent = page.get_by_label("Prompt", exact=True), []
    page.route("**/completions", lambda route: (sent.append(route.request), route.continue_()))
    choose(page, {"Max tokens": 20_000})
    box.fill("hello")
    page.get_by_role("button", name="Send").dblclick(delay=30)
    expect(page.locator(".text")).not_to_be_empty()
    box.fill("half a dra")
    page.get_by_role("button", name="Stop").dblclick(delay=30)
    assert all(answers(page))
    assert (len(sent), box.input_value(), page.locator(".ending").all_text_contents()) == (1, "half a dra", ["stopped"])

    # The answer ends while Stop is held down.
    send(page, "more")
    expect(page.locator(".text").nth(1)).not_to_be_empty()
    box.fill("another dra")
    page.get_by_role("button", name="Stop").hover()
    page.mouse.down()
    page.keyboard.press("Escape")
    answers(page)
    page.mouse.up()
    assert (box.input_value(), page.locator("article").count()) == ("another dra", 2)
    page.unroute("**/completions")


def test_again_sends_a_refused_message_and_keeps_the_earlier_answer(page):
    choose(page, {"Max tokens": 3})
    for number, (label, bad) in enumerate([("Top-p", 2), ("Top-p", 2), ("Answers", 0)]):
        before = page.locator(".text").all_text_contents()
        choose(page, {label: bad})
        page.get_by_label("Prompt", exact=True).fill(f"message {number}")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_be_visible()
        choose(page, {label: 1})
        page.get_by_role("button", name="Again").click()
        new = answers(page)
        assert page.locator(".text").all_text_contents() == before + new
    assert page.locator(".asked").all_text_contents() == ["message 0", "message 1", "message 2"]


def test_too_long_a_chat_is_explained_in_the_pages_words_and_nothing_overlaps(page):
    alert, long = page.get_by_role("alert"), "a " * 100_000
    choose(page, {"Max tokens": 3})
    send(page, long)
    expect(alert).to_have_text(
        "This prompt is too long for the model: it has 100,000 tokens, and the limit is 100,000. Shorten it."
    )
    send(page, "hello")
    answers(page)
    choose(page, {"Max tokens": 99_999})
    send(page, "more")
    expect(alert).to_have_text(
        "This chat leaves room for 99,995 tokens of answer. Lower Max tokens, or press Clear to start a new chat."
    )
    page.get_by_role("heading", name="Settings").click()
    page.set_viewport_size({"width": 320, "height": 568})
    send(page, long)
    expect(alert).to_contain_text(re.compile("^This chat is too long .* press Clear"))
    for one in (alert, page.get_by_role("button", name="Send")):
        expect(one).to_be_in_viewport(ratio=1)
    for width, height in ((320, 568), (568, 320), (844, 320)):
        page.set_viewport_size({"width": width, "height": height})
        boxes = [page.locator(f"#{id}").bounding_box() for id in ("toolbar", "transcript", "error", "composer", "live")]
        assert all(upper["y"] + upper["height"] <= lower["y"] for upper, lower in itertools.pairwise(boxes))


def test_settings_outlive_a_reload(page):
    choose(page, {"System prompt": "Be\nbrief", "Temperature": "", "Top-k": 7, "Max tokens": 4, "Stop strings": "zz"})
    before = send(page, "hello")
    page.reload()
    assert send(page, "hello") == before
    choose(page, {"Beams": True, "Width": 2, "Completion": True})
    page.reload()
    expect(page.get_by_label("Width")).to_be_visible()
    assert send(page, "hello").items() >= {"prompt": "hello", "num_beams": 2}.items()


def test_markdown_is_formatted_however_it_arrives_and_can_be_copied(page, server):
    pieces = [
        "# Ti",
        "tle\n\nSome **bo",
        "ld**\n\n3. a\n\n4",
        ". b\r\n\r\n```py\nif a < b:\n",
        "\n    go()\n```\n\nx | y",
    ]
    pieces += ["\n-|-:\n1 | ", "2" * 200]
    whole = script_answer(page, ["".join(pieces)]).inner_html()
    text = script_answer(page, pieces)
    assert text.inner_html() == whole
    shown = [text.locator(tag).all_inner_texts() for tag in ("h1", "strong", "ol[start='3'] li", "th")]
    assert shown == [["Title"], ["bold"], ["a", "b"], ["x", "y"]]
    expect(text.locator("pre code")).to_have_css("font-family", re.compile("monospace"))
    expect(text.locator("td").last).to_have_css("text-align", "right")
    assert page.locator("#transcript").evaluate("box => box.scrollWidth - box.clientWidth") == 0

    # On plain HTTP, a page away from loopback has no `navigator.clipboard`.
    for host in ("127.0.0.1", "plain.test"):
        if host != "127.0.0.1":
            page.evaluate("sessionStorage.clear()")
            page.goto(f"{server.url.replace('127.0.0.1', host)}/ui")
            unlock(page, KEY)
            script_answer(page, ["".join(pieces)])
        for name, expected in (("Copy code", "if a < b:\n\n    go()\n"), ("Copy answer", "".join(pieces))):
            (button := page.get_by_role("button", name=name).last).click()
            expect(button).to_have_attribute("data-outcome", "Copied")
            (box := page.get_by_label("Prompt", exact=True)).fill("")
            page.keyboard.press("ControlOrMeta+V")
            expect(box).to_have_value(expected.replace("\r", ""))


def test_markdown_runs_no_script_and_loads_nothing(page, server):
    with proxy(server.url, "") as (elsewhere, strays):
        literal = [*WORDS[:4], "[a](javascript:document.title='run')", "[a](data:text/html,b)", "![a](/ui/icon.svg)"]
        literal += ["[a](/terminate)", f"<link rel=prefetch href={elsewhere}>", f"[a]: {elsewhere}"]
        text = script_answer(page, ["\n\n".join([*literal, f'![a picture]({elsewhere}/live "false title")'])])
        assert text.locator("p").all_text_contents() == [*literal, "a picture"]
        assert text.locator(":not(p)").evaluate_all("all => all.map(one => one.outerHTML)") == [
            f'<a href="{elsewhere}/live" title="{elsewhere}/live" target="_blank" rel="noreferrer">a picture</a>'
        ]
        assert (strays, page.title()) == ([], f"{IMAGE} · Octavo")

    pieces = ["**a**\n\n", ">" * 200 + " deep", " and more"]
    page.evaluate("setInterval(() => dispatchEvent(new Event('grown')), 300)")  # plain text does not dispatch it
    assert script_answer(page, pieces).text_content() == "".join(pieces)
    expect(page.locator(".format").last).to_contain_text("shown as plain text")


def test_reasoning_is_shown_apart_however_the_stream_is_cut(page):
    # Where the network cuts a stream cannot be chosen, so this stands in for it.
    serve = """pieces => {
        const real = fetch, body = new ReadableStream({start(stream) {
            for (const piece of pieces) stream.enqueue(new Uint8Array(piece));
            stream.close();
        }});
        window.fetch = async (url, options) => {
            if (!url.pathname.endsWith("/completions")) return real(url, options);
            window.fetch = real;
            return new Response(body);
        };
    }"""
    for seed, fields in enumerate([["reasoning_content"], ["reasoning"], ["reasoning_content", "reasoning"]]):
        deltas = [*(dict.fromkeys(fields, word) for word in WORDS), *({"content": f"{word}\n"} for word in WORDS)]
        events = [json.dumps({"choices": [{"index": 0, "delta": delta}]}, ensure_ascii=False) for delta in deltas]
        ending, error = (["[DONE]"], "") if seed else ([], "The connection was lost before the answer ended.")
        data = "".join(f": keep-alive\n\ndata: {event}\n\n" for event in events + ending).encode()
        cuts = sorted(random.Random(seed).sample(range(len(data)), len(data) // 2))
        page.evaluate(serve, [list(data[start:end]) for start, end in zip([0, *cuts], [*cuts, None], strict=True)])
        page.get_by_label("Prompt", exact=True).fill("think")
        page.keyboard.press("Enter")
        assert answers(page) == ["\n".join(WORDS).replace("&lt;b&gt;", "<b>")]
        assert page.locator("article details p").last.text_content() == "".join(WORDS)
        assert page.locator(".ending").last.text_content() == (error and f"failed: {error}")
    assert send(page, "next")["messages"][1] == {"role": "assistant", "content": "".join(f"{word}\n" for word in WORDS)}


def test_the_live_view_follows_load_a_stop_and_a_restart(page, server):
    choose(page, {"Completion": True, "Answers": 4, "Max tokens": 20_000})
    send(page, "hello")
    expect(page.locator(".text").first).not_to_be_empty()
    with server.openai.completions.create(model=IMAGE, prompt="x", n=4, max_tokens=1, stream=True):
        soon(page, "#queue", "1 running · 1 waiting")
    soon(page, "#rate b", "^[1-9]")
    soon(page, "#cache p", r"^[1-9][\d,]* of")
    soon(page, "#latency", r"Between tokens\s+[<\d.]+ ms\s+≤")
    page.keyboard.press("Escape")
    assert all(answers(page))
    assert page.locator(".ending").all_text_contents() == ["stopped"] * 4
    soon(page, "#cache p", "^0 of")

    choose(page, {"Answers": 1})
    send(page, "hello")
    expect(page.locator("article").nth(1).locator(".text")).not_to_be_empty()
    [scheduler] = (actor["pid"] for actor in server.client.status()["actors"] if actor["role"] == "scheduler")
    soon(page, "#actors", rf"scheduler\s+{scheduler}\s+ready")
    os.kill(scheduler, signal.SIGKILL)
    expect(page.locator(".ending").last).to_contain_text("scheduler")
    assert all(answers(page))
    soon(page, "#actors", r"scheduler 1 restart\s+\d+\s+ready")
    soon(page, "#health", "ready")
    soon(page, "#error", "^$")

    page.context.set_offline(True)
    soon(page, "#health", "unreachable")
    assert not re.search(r"\d", "".join(page.locator("#live td, #live figure").all_text_contents()))


def test_an_encoder_decoder_without_a_template_shows_its_beams_and_takes_an_adapter(tab, tmp_path):
    model = save_model(tmp_path / "t5", "t5")
    with Server(model, "--dtype", "float32", "--lora-slots", 1, "--max-length", 64, "--max-sequences", 4) as server:
        (worker := server.child("worker")).suspend()
        adapter = save_adapter(model, tmp_path / "adapter", target_modules="all-linear", lora_alpha=64)
        tab.goto(f"{wait_until(lambda: server.record).url}/ui")
        send(tab, "too soon")
        expect(tab.get_by_role("alert")).to_be_visible()
        tab.clock.fast_forward(10_000)
        expect(tab.locator("#health")).to_have_text("starting")
        expect(tab.get_by_role("alert")).to_be_visible()
        worker.resume()
        soon(tab, "#health", "ready")
        assert not tab.get_by_role("alert").is_visible()
        soon(tab, "#transcript", "reads your text and writes a new one")
        expect(tab.get_by_label("Chat")).to_be_disabled()
        expect(tab.get_by_label("Max tokens")).to_have_value("32")
        tokenizer = reference_tokenizer(model)
        prompt = tokenizer.encode("Good morning")

        choose(tab, {"Beams": True, "Width": 3, "Max tokens": 8})
        send(tab, "Good morning")
        beams, scores = reference_beams(model, prompt, 8, 3)
        assert answers(tab) == [tokenizer.decode(beam) for beam in beams]
        assert list(map(float, tab.locator(".score").all_text_contents())) == pytest.approx(scores, abs=1e-3)
        boxes = [box.bounding_box() for box in tab.locator(".answer").all()]
        assert (len({box["y"] for box in boxes}), len({box["x"] for box in boxes})) == (1, 3)

        with server.ready().sdk() as client:
            client.load_adapter("<b>tuned", adapter)
            soon(tab, "select[name=model]", "<b>tuned")
            tab.get_by_label("Adapter").select_option("<b>tuned")
            choose(tab, {"Greedy": True})
            send(tab, "Good morning")
            tuned, base = (tokenizer.decode(peft_tokens(model, one, prompt, 8)) for one in (adapter, None))
            assert answers(tab) == [tuned] != [base]
            client.unload_adapter("<b>tuned")
        tab.reload()
        soon(tab, "#transcript", "reads your text")
        send(tab, "Good morning")
        expect(tab.get_by_role("alert")).to_contain_text("'<b>tuned'")

"""Chat messages and templates, from the files that a user supplies to the token ids."""

import shutil
from pathlib import Path

import pytest

from octavo.protocol import limits
from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import RequestError, StartupError
from octavo.protocol.messages.capacity import Capacity
from octavo.protocol.messages.requests import Chat, Options
from octavo.protocol.storage.model_files import ModelFiles
from octavo.services.tokenizer.inputs.chat import Conversation
from octavo.services.tokenizer.inputs.prompts import PromptEncoder
from octavo.services.tokenizer.vocabulary import load_vocabulary
from support.models import llama2_style_tokenizer, make_model, reference_tokenizer

CAPACITY = Capacity(331, 500, "as set", 100, 16, 4, 64, 2)
TEMPLATE = """{{ bos_token }}{% for m in messages %}
{% if m.role == 'tool' %}{{ raise_exception('no tools here') }}{% endif %}
{{ m.role }}: {{ m.content }}é{% for call in m.tool_calls or [] %}{{ call.function.arguments | tojson }}{% endfor %}
{% endfor %}"""
HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    make_model().config.save_pretrained(folder)
    llama2_style_tokenizer().save_pretrained(folder)
    return str(folder)


def encode(folder, prompt, template=TEMPLATE, **options):
    vocabulary = load_vocabulary(Settings(model=folder, chat_template=template), ModelFiles(folder))
    given = prompt if isinstance(prompt, str) else Chat(prompt)
    return PromptEncoder(vocabulary, CAPACITY, None).encode(given, Options(**options)).token_ids


def reference(folder, messages):
    return reference_tokenizer(folder).apply_chat_template(messages, chat_template=TEMPLATE)["input_ids"]


def test_there_is_one_bos_whether_the_template_or_the_tokenizer_adds_it(folder):
    chat, plain = encode(folder, HELLO), encode(folder, "hello")
    assert (chat, plain) == (reference(folder, HELLO), reference_tokenizer(folder).encode("hello"))
    assert chat.count(1) == plain.count(1) == 1


@pytest.mark.parametrize(("side", "meant"), [(None, "left"), ("left", "left"), ("right", "right")])
def test_truncation_keeps_the_special_tokens_as_transformers_does(folder, side, meant):
    long, tokenizer = "hello world. " * 200, llama2_style_tokenizer()
    tokenizer.truncation_side = meant
    for text, asked, kept in ((long, 7, 7), (long, -1, 490), ("hello", 9, 9)):
        expected = tokenizer.encode(text, truncation=True, max_length=kept)
        options = {"truncate_prompt_tokens": asked, "truncation_side": side, "max_new_tokens": 10}
        assert encode(folder, text, **options) == expected
    with pytest.raises(RequestError, match="special tokens take 1"):
        encode(folder, long, truncate_prompt_tokens=1)


def test_every_valid_form_of_message_is_accepted(folder):
    def calling(arguments):
        return [{"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}]

    given = [
        {"role": "developer", "content": "be brief", "name": None},
        {"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
        {"role": "assistant", "content": None, "tool_calls": calling('{"x": 1}')},
    ]
    meant = [
        {"role": "system", "content": "be brief"},
        {"role": "user", "content": "a\nb"},
        {"role": "assistant", "content": "", "tool_calls": calling({"x": 1})},
    ]
    assert encode(folder, given) == reference(folder, meant)


@pytest.mark.parametrize(
    ("messages", "template", "cause"),
    [
        ([], TEMPLATE, "messages: must hold 1 to"),
        (HELLO, "{{ raise_exception('no chats here') }}", "no chats here"),
        ([{"role": "pirate", "content": "x"}], TEMPLATE, r"messages\[0\].role"),
        ([{"role": "user"}], TEMPLATE, r"messages\[0\].content"),
        ([{"role": "user", "content": 5}], TEMPLATE, r"messages\[0\].content"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], TEMPLATE, r"content\[0\]: only parts"),
        ([{"role": "assistant", "tool_calls": "x"}], TEMPLATE, "tool_calls"),
        ([{"role": "assistant", "tool_calls": [{"function": {"arguments": "{}"}}]}], TEMPLATE, "function.name"),
        (HELLO, None, "no chat template"),
        (HELLO, "{{ messages.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_other_forms_are_refused_with_the_reason(folder, messages, template, cause):
    with pytest.raises(RequestError, match=cause):
        encode(folder, messages, template)


def test_a_users_text_is_never_run_as_a_template(folder):
    assert "{{ 6 * 7 }}" in reference_tokenizer(folder).decode(
        encode(folder, [{"role": "user", "content": "{{ 6 * 7 }}"}])
    )


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_template_file_gives_the_same_ids_however_it_was_saved(folder, encoding, newline, tmp_path):
    (path := tmp_path / "chat.jinja").write_text(TEMPLATE + "\n", encoding=encoding, newline=newline)
    assert encode(folder, HELLO, str(path)) == reference(folder, HELLO)


@pytest.mark.parametrize(("template", "cause"), [("missing.jinja", "neither a file"), ("\n{% for %}", "line 2")])
def test_a_bad_template_stops_start_up(folder, template, cause):
    with pytest.raises(StartupError, match=cause):
        encode(folder, HELLO, template)


def test_a_folder_with_only_tokenizer_json_can_be_the_tokenizer(folder, tmp_path):
    shutil.copy(Path(folder, "tokenizer.json"), tmp_path)
    vocabulary = load_vocabulary(Settings(model=folder, tokenizer=str(tmp_path)), ModelFiles(folder))
    assert vocabulary.encode("hello", True) == reference_tokenizer(folder).encode("hello")


def test_a_template_that_runs_too_long_is_stopped_and_not_tried_on_other_shapes(tiny, monkeypatch):
    inner = "{% for other in messages[:9] if other.role == 'none' %}{% endfor %}"
    template = "{% for one in messages %}" + inner + "{{ one.content }}{% endfor %}"
    vocabulary = load_vocabulary(Settings(model=tiny, chat_template=template), ModelFiles(tiny))
    chat = Chat([{"role": role, "content": "a"} for role in ("user", "assistant") * 512])
    monkeypatch.setattr(limits, "TEMPLATE_TIME_S", -1)
    with pytest.raises(RequestError, match="too many for this chat template"):
        Conversation(chat, Options(), vocabulary)
    monkeypatch.undo()
    assert Conversation(chat, Options(), vocabulary).text == "a" * 1024

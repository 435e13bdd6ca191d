"""A model's tokenizer: encoding, chat templates, and the bytes that each token stands for."""

import inspect
import itertools
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import RequestError, StartupError
from octavo.protocol.messages.requests import Encoding
from octavo.protocol.storage.model_files import ModelFiles
from octavo.services.tokenizer.control_tokens import ControlTokens, encode_text
from octavo.services.tokenizer.gguf.tokenizer import load_gguf_tokenizer
from octavo.services.tokenizer.kimi import has_kimi_tokenizer, load_kimi_tokenizer
from octavo.services.tokenizer.tools.formats import Parsers

_SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja")
_OLDER_FILES = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "vocab.json", "merges.txt", "vocab.txt")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes printable bytes as themselves, and the others as the characters from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(0x100) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(0x100 + place): byte for place, byte in enumerate(others)}


def _decoder_types(decoder: dict[str, Any] | None) -> set[str]:
    return {decoder["type"]}.union(*map(_decoder_types, decoder.get("decoders", []))) if decoder else set()


class Vocabulary:
    """Wraps a `transformers` tokenizer. Its settings never change after this is built, so threads can share it."""

    def __init__(self, tokenizer: Any, parsers: Parsers | None = None, processor_template: str | None = None) -> None:
        self.tokenizer, self._backend = tokenizer, tokenizer.backend_tokenizer
        # The template for a chat with images, if the checkpoint's processor has one of its own.
        self.processor_template = processor_template
        self._backend.no_truncation()
        self._backend.no_padding()
        self.eos_token_id: int | None = tokenizer.eos_token_id
        added = self._backend.get_added_tokens_decoder()
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        self.parsers = parsers or Parsers()
        markers, turn_ends, message_ends = self.parsers.tokens(filter(None, map(self.template_for, (False, True))))
        self.marker_ids = {token.content: token_id for token_id, token in added.items() if token.content in markers}
        self.turn_end_ids = [token_id for token_id, token in added.items() if token.content in turn_ends]
        self.message_end_ids = {token_id for token_id, token in added.items() if token.content in message_ends}
        self.control_tokens = ControlTokens(self._backend, f"{tokenizer.chat_template} {tokenizer.special_tokens_map}")
        decoder = self._backend.decoder
        types = _decoder_types(json.loads(decoder.__getstate__()) if decoder else None)
        self._alphabet = _byte_level_alphabet() if "ByteLevel" in types else None
        self._has_byte_tokens = "ByteFallback" in types
        self._anchor = self.encode("a", add_special_tokens=False)
        # How many special tokens encoding adds before a text, and after it.
        marks = self._backend.encode("a", add_special_tokens=True).sequence_ids
        before = marks.index(0) if 0 in marks else 0
        self.frame = before, marks.count(None) - before
        # Some tokenizers, T5's among them, ask `transformers` to close up the spaces before punctuation.
        spaced = self.encode("a .", add_special_tokens=False)
        cleans = tokenizer.decode(spaced) != tokenizer.decode(spaced, clean_up_tokenization_spaces=False)
        self.clean_spaces: Callable[[str], str] | None = tokenizer.clean_up_tokenization if cleans else None
        self._bytes: dict[int, bytes] = {}
        words = self.encode("a a", add_special_tokens=False)
        self.drops_first_space = any(self.token_bytes(one, opens_text=True) != self.token_bytes(one) for one in words)
        # As keywords, these would steer `transformers`, and one would even replace the template.
        own = {*inspect.signature(tokenizer.apply_chat_template).parameters, "self", "conversations", "messages"}
        self._reserved_variables = own - {"documents"}

    @property
    def chat_template(self) -> str | None:
        return self.template_for(has_tools=False)

    def template_for(self, has_tools: bool) -> str | None:
        template: str | dict[str, str] | None = self.tokenizer.chat_template
        if isinstance(template, dict):
            return template.get("tool_use" if has_tools and "tool_use" in template else "default")
        return template

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return encode_text(self._backend, text, add_special_tokens)

    def framed(self, token_ids: list[int]) -> list[int]:
        """Adds the special tokens that the tokenizer puts around a plain prompt."""
        sample, (before, after) = self.encode("a", add_special_tokens=True), self.frame
        return sample[:before] + token_ids + sample[len(sample) - after :]

    def locate(self, text: str, add_special_tokens: bool) -> Encoding:
        [found] = self._backend.encode_batch([text], add_special_tokens=add_special_tokens)
        places = [0, *itertools.accumulate(len(char.encode()) for char in text)]
        encoding = Encoding(found.ids, [], [])
        for place in range(len(found)):  # `found.offsets` would hold the GIL for the whole text
            start, stop = found.token_to_chars(place) or (0, 0)
            encoding.starts.append(places[start])
            encoding.stops.append(places[stop])
        return encoding

    def names(self, token_ids: list[int]) -> list[str]:
        return [self._backend.id_to_token(token_id) or "" for token_id in token_ids]

    def all_token_bytes(self, vocab_size: int) -> list[bytes]:
        """Each token's bytes, for grammars. Special tokens get none, nor do those with llguidance's reserved FF."""
        hidden = self.special_ids.difference(self.marker_ids.values())
        encoded = (b"" if token_id in hidden else self.token_bytes(token_id) for token_id in range(vocab_size))
        return [b"" if b"\xff" in one else one for one in encoded]

    def render_chat(
        self,
        messages: list[dict[str, Any]],
        template: str | None = None,
        tools: list[dict[str, Any]] | None = None,
        variables: dict[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> str:
        """Applies the chat template, which `transformers` runs in Jinja's sandbox."""
        if reserved := sorted(self._reserved_variables.intersection(variables or ())):
            raise RequestError(f"cannot set {reserved[0]}, which is the server's to set", "chat_template_kwargs")
        own = {
            "chat_template": template,
            "tools": tools,
            "add_generation_prompt": add_generation_prompt and not continue_final_message,
            "continue_final_message": continue_final_message,
        }
        try:
            text: str = self.tokenizer.apply_chat_template(messages, tokenize=False, **own, **variables or {})
            text.encode()  # a template can make half of a surrogate pair, which no tokenizer takes
        except Exception as error:  # a template is a program, and may raise anything
            raise RequestError(f"the chat template refused them: {str(error)[:500]}", "messages") from None
        return text

    def token_bytes(self, token_id: int, opens_text: bool = False) -> bytes:
        """What the token adds to a text. SentencePiece drops the space of the token that opens one."""
        if opens_text and self._alphabet is None:
            return self._decode_token(token_id, [])
        if (known := self._bytes.get(token_id)) is None:
            known = self._bytes[token_id] = self._decode_token(token_id, self._anchor)
        return known

    def _decode_token(self, token_id: int, before: list[int]) -> bytes:
        piece: str | None = self._backend.id_to_token(token_id)
        if piece is None:
            return b""  # models pad their vocabulary past the tokenizer's
        if self._alphabet is not None:
            if all(char in self._alphabet for char in piece):
                return bytes(self._alphabet[char] for char in piece)
            return piece.encode()
        if self._has_byte_tokens and (match := _BYTE_TOKEN.fullmatch(piece)) and int(match[1], 16) >= 0x80:
            return bytes.fromhex(match[1])
        text: str = self._backend.decode([*before, token_id], skip_special_tokens=False)
        return text[len(self._backend.decode(before, skip_special_tokens=False)) :].encode()


def load_vocabulary(settings: Settings, model_files: ModelFiles) -> Vocabulary | None:
    """Loads the tokenizer. Returns None for random weights or fake workers without one, which serve token ids."""
    (parsers := Parsers(settings.tool_call_parser, settings.reasoning_parser)).check()
    files = ModelFiles(settings.tokenizer, anchor="tokenizer_config.json") if settings.tokenizer else model_files
    tokenizer = load_gguf_tokenizer(files.gguf) if files.gguf else _load_tokenizer(settings, files)
    if tokenizer is None:
        return None
    if settings.chat_template:
        tokenizer.chat_template = _read_template(settings.chat_template)
        return Vocabulary(tokenizer, parsers)
    processor_template = files.read_json("chat_template.json", required=False).get("chat_template")
    if not isinstance(processor_template, str | None):
        raise StartupError(f"the chat_template in chat_template.json of {files.model} must be a string")
    # A multimodal model may have only its processor's.
    tokenizer.chat_template = tokenizer.chat_template or processor_template
    return Vocabulary(tokenizer, parsers, processor_template)


def _load_tokenizer(settings: Settings, files: ModelFiles) -> Any:
    is_kimi = not files.fetch("tokenizer.json") and has_kimi_tokenizer(files)
    if not (is_kimi or files.has("tokenizer.json")) and not [name for name in _OLDER_FILES if files.fetch(name)]:
        if (settings.random_weights or settings.fake_workers) and not (settings.tokenizer or settings.chat_template):
            return None
        raise StartupError(f"{files.model} has no tokenizer files. Name a model that has with --tokenizer")
    for name in ("config.json", *_SETTINGS_FILES):  # AutoTokenizer picks its class from the first
        files.fetch(name)
    files.fetch_named_templates()
    from transformers import AutoTokenizer

    try:
        if is_kimi:
            tokenizer = load_kimi_tokenizer(files, _byte_level_alphabet())
        else:
            tokenizer = AutoTokenizer.from_pretrained(files.folder, local_files_only=True, trust_remote_code=False)
    except Exception as error:
        hint = ""
        if not (is_kimi or files.has("tokenizer.json")):
            hint = " (without tokenizer.json, it needs config.json, and a .model file needs the extra [sentencepiece])"
        raise StartupError(f"cannot load the tokenizer of {files.model}{hint}: {error}") from None
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise StartupError(f"{type(tokenizer).__name__} is not built on `tokenizers`. Name another with --tokenizer")
    return tokenizer


def _read_template(given: str) -> str:
    import jinja2

    if os.path.isfile(given):
        content = Path(given).read_bytes()
        try:
            given = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        except UnicodeDecodeError as error:
            raise StartupError(f"--chat-template: {given} must be saved as UTF-8 ({error})") from None
    if "{{" not in given and "{%" not in given:
        raise StartupError(f"--chat-template: {given[:200]!r} is neither a file nor a Jinja template")
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        render_jinja_template([], chat_template=given)  # compiles it, and renders nothing
    except jinja2.TemplateSyntaxError as error:
        raise StartupError(f"--chat-template, line {error.lineno}: {error.message}") from None
    return given

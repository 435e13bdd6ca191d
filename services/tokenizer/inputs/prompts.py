"""Encodes a prompt in any form as token ids that are known to be valid. It may run on any thread."""

import itertools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from octavo.protocol import limits
from octavo.protocol.errors import TOO_MANY_CHARS, TRUNCATION_HINT, RequestError
from octavo.protocol.messages.capacity import Capacity
from octavo.protocol.messages.requests import Chat, DecodedPrompt, Encoding, Options, Tokenize
from octavo.services.tokenizer.control_tokens import Mask
from octavo.services.tokenizer.inputs.chat import Conversation
from octavo.services.tokenizer.outputs.detokenizer import Detokenizer, decode_prompt
from octavo.services.tokenizer.outputs.echo import Echo
from octavo.services.tokenizer.params.validation import check_token_ids
from octavo.services.tokenizer.tools.parser import OutputFormat
from octavo.services.tokenizer.vocabulary import Vocabulary

Prompt = str | list[int] | Chat


class Encoded(NamedTuple):
    token_ids: list[int]
    truncated_tokens: int
    decoded: DecodedPrompt | None = None
    form: OutputFormat = OutputFormat()
    # The tokens to echo. A continuation is echoed instead of the prompt, and ends `token_ids` in a decoder-only model.
    echo: Echo | None = None


class PromptText(NamedTuple):
    """A prompt before it is encoded."""

    text: str
    # Renders the text again with its untrusted parts masked. None if all of it is trusted.
    masked: Callable[[Mask], str] | None = None
    form: OutputFormat = OutputFormat()

    def encode(self, vocabulary: Vocabulary, add_special_tokens: bool, suffix: str = "") -> list[int]:
        if (masked := self.masked) is None:
            return vocabulary.encode(self.text + suffix, add_special_tokens)
        token_ids = vocabulary.control_tokens.encode(self.text + suffix, lambda mask: masked(mask) + suffix)
        return vocabulary.framed(token_ids) if add_special_tokens else token_ids


def estimate_size(prompt: Prompt, options: Options) -> int:
    """About how many characters' worth of work the prompt is."""
    size = len(options.continuation or "") + 1000 * (len(options.tools) + len(options.chat_template_kwargs))
    size += 10 * len(options.untrusted_spans)
    if isinstance(prompt, Chat):
        return size + 10_000 * len(prompt.images) + sum(len(str(message)) + 100 for message in prompt.messages)
    return size + len(prompt)


def length_limit(capacity: Capacity) -> str:
    what = "an input, and for its output," if capacity.has_encoder else "prompt and output together"
    return f"the limit for {what} is {capacity.max_length} tokens, {capacity.max_length_advice}"


@dataclass(frozen=True)
class PromptEncoder:
    vocabulary: Vocabulary | None
    capacity: Capacity
    # The operator's own limit, if there is one.
    max_prompt_tokens: int | None
    trust_special_tokens: bool = False

    @property
    def max_tokens(self) -> int:
        fitting = self.capacity.max_length - (not self.capacity.has_encoder)
        return min(fitting, self.max_prompt_tokens or fitting)

    @property
    def limit(self) -> str:
        """Says what bounds a prompt."""
        if self.max_tokens == self.max_prompt_tokens:
            return f"the limit is {self.max_tokens} (--max-prompt-tokens)"
        return length_limit(self.capacity)

    def encode(self, prompt: Prompt, options: Options, omitted_tokens: int = 0) -> Encoded:
        """Encodes and truncates a prompt. `omitted_tokens` counts ids that the client cut from an overlong one."""
        field, frame = "messages" if isinstance(prompt, Chat) else "prompt", (0, 0)
        text = None
        _check_spans(prompt, options.untrusted_spans)
        if not isinstance(prompt, Chat):
            _refuse_chat_options(options)
        if isinstance(prompt, list):
            token_ids = prompt
        else:
            vocabulary = self.require_vocabulary(field)
            text = self._write(prompt, options, vocabulary)
            # A template writes its own special tokens, so adding the tokenizer's would double BOS.
            token_ids = text.encode(vocabulary, add_special_tokens=not isinstance(prompt, Chat))
            frame = (0, 0) if isinstance(prompt, Chat) else vocabulary.frame
        if not token_ids:
            raise RequestError("has no tokens, and at least 1 is needed", field)
        continuation: list[int] = []
        if options.continuation is not None:
            token_ids, continuation, frame = self._continue(text, token_ids, frame, options.continuation)
        kept = self._truncate(token_ids, frame, options)
        if len(kept) > self.max_tokens:
            asked = max(options.truncate_prompt_tokens or 0, 0)
            count = min(len(token_ids) + omitted_tokens, asked or sys.maxsize)
            raise RequestError(f"has {count} tokens, and {self.limit}{TRUNCATION_HINT}", field, count)
        check_token_ids(kept, self.capacity.vocab_size, field)
        describe = options.describe_prompt and not self.capacity.has_encoder
        decoded = decode_prompt(kept, self.vocabulary, options.skip_special_tokens) if describe else None
        echo = None
        if continuation:
            if len(continuation) > len(kept) - max(frame[0], 1) and not self.capacity.has_encoder:
                raise RequestError("leaves no token of the prompt from which to predict it", "continuation")
            echo = Echo(continuation, self.vocabulary, (0, 0), continues=not self.capacity.has_encoder)
        elif options.echo:
            echo = Echo(kept, self.vocabulary, frame, continues=False)
        truncated_tokens = len(token_ids) + omitted_tokens - len(kept)
        return Encoded(kept, truncated_tokens, decoded, text.form if text else OutputFormat(), echo)

    def _truncate(self, token_ids: list[int], frame: tuple[int, int], options: Options) -> list[int]:
        """Truncates a prompt. `frame` counts the special tokens before and after its text, which are kept."""
        limit = options.truncate_prompt_tokens
        if limit == -1:
            asked = options.default_new_tokens if options.max_new_tokens is None else options.max_new_tokens
            output = 0 if self.capacity.has_encoder else asked or 1
            limit = min(self.capacity.max_length - output, self.max_tokens)
            if limit < 1:
                return token_ids  # it is the output that does not fit, and that is what the refusal will name
        if limit is None or len(token_ids) <= limit:
            return token_ids
        before, after = frame
        if limit <= before + after:
            reason = f"leaves {limit} tokens, and the tokenizer's own special tokens take {before + after}"
            raise RequestError(reason, "truncate_prompt_tokens")
        # An encoder's instruction comes first, and a decoder goes on from the end.
        side = options.truncation_side or ("right" if self.capacity.has_encoder else "left")
        head = limit - after if side == "right" else before
        return token_ids[:head] + token_ids[len(token_ids) - (limit - head) :]

    def _write(self, prompt: str | Chat, options: Options, vocabulary: Vocabulary) -> PromptText:
        if isinstance(prompt, Chat):
            chat = Conversation(prompt, options, vocabulary)
            text = PromptText(chat.text, chat.masked, chat.form)
        else:
            spans = options.untrusted_spans
            text = PromptText(prompt, partial(_mask_spans, prompt, spans) if spans else None)
        self._check_chars(len(text.text), "messages" if isinstance(prompt, Chat) else "prompt")
        return text._replace(masked=None) if self.trust_special_tokens else text

    def _continue(
        self, text: PromptText | None, token_ids: list[int], frame: tuple[int, int], given: str | list[int]
    ) -> tuple[list[int], list[int], tuple[int, int]]:
        """Appends a continuation. Returns the new prompt, the tokens to score, and the new counts of special tokens."""
        has_encoder, (before, after) = self.capacity.has_encoder, frame
        head = token_ids if has_encoder else token_ids[: len(token_ids) - after]
        if isinstance(given, list):
            tail = given
        else:
            vocabulary = self.require_vocabulary("continuation")
            self._check_chars(len(given), "continuation")
            if text is None or has_encoder or not given:
                tail = vocabulary.encode(given, add_special_tokens=False)
            else:  # a token that spans the boundary belongs to the continuation
                whole = head[:before] + text.encode(vocabulary, add_special_tokens=False, suffix=given)
                differences = (at for at, (old, new) in enumerate(zip(head, whole, strict=False)) if old != new)
                boundary = next(differences, len(head))
                head, tail = whole[:boundary], whole[boundary:]
        maximum = self.capacity.max_length - 3 * has_encoder  # a start token, perhaps a forced one, and the one drawn
        if not 1 <= len(tail) <= maximum:
            raise RequestError(f"has {len(tail)} tokens, and must have 1 to {maximum}", "continuation")
        check_token_ids(tail, self.capacity.vocab_size, "continuation")
        return (head, tail, frame) if has_encoder else (head + tail, tail, (before, 0))

    def tokenize(self, request: Tokenize) -> list[Encoding]:
        vocabulary, texts = self.require_vocabulary("prompt"), request.texts
        if len(texts) > limits.TEXTS_TO_TOKENIZE:
            raise RequestError(f"has {len(texts)} texts, and the limit is {limits.TEXTS_TO_TOKENIZE}", "prompt")
        if request.chat:
            text = self._write(request.chat, request.options or Options(), vocabulary)
            # The client never sees the rendered text, so it has no use for offsets.
            encodings = [Encoding(text.encode(vocabulary, request.add_special_tokens), [], [])]
        else:
            self._check_chars(sum(map(len, texts)), "prompt")
            encodings = [vocabulary.locate(text, request.add_special_tokens) for text in texts]
        for encoding in encodings if request.with_names else ():
            encoding.names = vocabulary.names(encoding.token_ids)
        return encodings

    def detokenize(self, token_ids: list[int], skip_special_tokens: bool) -> str:
        if len(token_ids) > (maximum := max(limits.TOKENS_TO_DECODE_FLOOR, self.capacity.max_length)):
            raise RequestError(f"has length {len(token_ids)}, and the limit is {maximum}", "tokens")
        check_token_ids(token_ids, self.capacity.vocab_size, "tokens")
        text = Detokenizer(self.require_vocabulary("tokens"), continues=False, skip_special_tokens=skip_special_tokens)
        return "".join(map(text.feed, token_ids)) + text.flush()

    def require_vocabulary(self, field: str) -> Vocabulary:
        if self.vocabulary is None:
            raise RequestError("this deployment has no tokenizer, so it takes token ids only (see --tokenizer)", field)
        return self.vocabulary

    def _check_chars(self, chars: int, field: str) -> None:
        maximum = max(limits.PROMPT_CHARS_FLOOR, limits.PROMPT_CHARS_PER_TOKEN * self.capacity.max_length)
        if chars > maximum:
            reason = f"has {chars} {TOO_MANY_CHARS} {maximum} are read; {length_limit(self.capacity)}"
            raise RequestError(reason, field)


def _refuse_chat_options(options: Options) -> None:
    for field in ("tools", "chat_template_kwargs", "tool_choice", "reasoning_effort"):
        if (value := getattr(options, field)) and value not in ("none", "auto"):
            raise RequestError("needs the prompt to be chat messages", field)


def _check_spans(prompt: Prompt, spans: list[tuple[int, int]]) -> None:
    if not spans:
        return
    if not isinstance(prompt, str):
        raise RequestError("needs the prompt to be plain text", "untrusted_spans")
    edges = [0, *itertools.chain.from_iterable(spans), len(prompt)]
    if edges != sorted(edges):
        raise RequestError("must be in order and inside the prompt, and must not overlap", "untrusted_spans")


def _mask_spans(prompt: str, spans: list[tuple[int, int]], mask: Mask) -> str:
    edges = [0, *itertools.chain.from_iterable(spans), len(prompt)]
    pieces = [prompt[start:stop] for start, stop in itertools.pairwise(edges)]
    pieces[1::2] = map(mask, pieces[1::2])
    return "".join(pieces)

"""Encodes a pooling request's inputs as `sentence-transformers` does. It may run on any thread."""

from collections import deque
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from octavo.protocol import limits
from octavo.protocol.errors import TOO_MANY_CHARS, TRUNCATION_HINT, RequestError
from octavo.protocol.messages.capacity import Capacity
from octavo.protocol.messages.pooling import Pool, Text, TokenIds
from octavo.protocol.messages.sequences import PoolingParams
from octavo.protocol.transport import codec
from octavo.services.tokenizer.params.validation import check_token_ids
from octavo.services.tokenizer.pooling.processor import PoolingProcessor
from octavo.services.tokenizer.pooling.special_tokens import Frame, truncate
from octavo.services.tokenizer.pooling.template import PoolingTemplate
from octavo.services.tokenizer.vocabulary import Vocabulary

# About how many characters are encoded before other requests get their turn.
_TURN_CHARS = 1 << 15
# What an input costs besides its text, in characters.
_INPUT_CHARS = 32


class EncodedInput(NamedTuple):
    token_ids: bytes
    params: PoolingParams


class InputEncoder:
    """Encodes one request's inputs, a few in each turn, into `encoded`."""

    def __init__(self, model: PoolingProcessor, capacity: Capacity, request: Pool) -> None:
        self.encoded: deque[EncodedInput] = deque()
        self.token_counts: list[int] = []
        self._model, self._capacity, self._options, self._task = model, capacity, request.options, request.task
        self._unread, self._query = deque(request.inputs), request.query
        config, options, self._tokens, self._chars = model.config, request.options, 0, 0
        name = config.default_prompt_name if options.prompt_name is None else options.prompt_name
        default = "" if name is None else config.prompts[name]
        self._prompt = default if options.instruction is None else options.instruction
        self._limit, asked = model.prompts(capacity).max_tokens, options.truncate_prompt_tokens
        self._truncated_to = self._limit if asked == -1 else asked
        own_side = model.vocabulary.tokenizer.truncation_side if model.vocabulary else "right"
        self._side = options.truncation_side or own_side
        # Only the last token's state is read, so earlier ones need only their KV.
        self._reuses = config.modes == ("lasttoken",) and not capacity.is_encoder_only

    @property
    def done(self) -> bool:
        return not self._unread

    def next_turn(self) -> tuple[list[tuple[Text, ...]], int]:
        """Takes the inputs for the next call of `encode`. Also returns about how many characters they have."""
        inputs, size = [], 0
        while self._unread and size < _TURN_CHARS:
            texts: tuple[Text, ...] = one if isinstance(one := self._unread.popleft(), tuple) else (one,)
            inputs.append(texts if self._query is None else (self._query, *texts))
            size += sum(map(_length, inputs[-1])) + len(self._prompt) + _INPUT_CHARS
        self._chars += size - _INPUT_CHARS * len(inputs)
        if self._chars > limits.POOLING_CHARS:
            raise RequestError(f"has over {limits.POOLING_CHARS} characters in all, which is the limit", "input")
        return inputs, size

    def encode(self, inputs: list[tuple[Text, ...]]) -> None:
        for texts in inputs:
            self._check(texts, field := f"input[{len(self.token_counts)}]")
            if self._task == "score":
                query = self._start(texts[0], self._options.max_tokens_per_query, field)
                texts = query, self._start(texts[1], self._options.max_tokens_per_doc, field)
            template = self._model.template
            if template and (len(texts) == 2 or (self._model.config.template == "all" and isinstance(texts[0], str))):
                token_ids, params = self._with_template(template, texts, field), PoolingParams(0, None, self._reuses)
            else:
                token_ids, params = self._plain(texts, field)
            self._check_length(len(token_ids), field)
            check_token_ids(token_ids, self._capacity.vocab_size, field)
            self.encoded.append(EncodedInput(codec.pack(token_ids), params))
            self.token_counts.append(len(token_ids))

    def _check(self, texts: tuple[Text, ...], field: str) -> None:
        if len(texts) not in {"embed": (1,), "score": (2,), "classify": (1, 2)}[self._task]:
            wanted = "a pair" if self._task == "score" and len(texts) == 1 else "one text, and not a pair"
            raise RequestError(f"must be {wanted}", field)
        most = max(limits.PROMPT_CHARS_FLOOR, limits.PROMPT_CHARS_PER_TOKEN * self._limit)
        if (length := sum(map(_length, texts)) + len(self._prompt)) <= most:
            return
        if all(isinstance(text, TokenIds) for text in texts):
            raise RequestError(f"has {length} tokens, and at most {most} are read; {self._why_limit}", field, length)
        raise RequestError(f"has {length} {TOO_MANY_CHARS} {most} are read; {self._why_limit}", field)

    def _check_length(self, tokens: int, field: str) -> None:
        self._tokens += tokens
        if not tokens:
            raise RequestError("has no tokens, and at least 1 is needed", field)
        if tokens > self._limit:
            raise RequestError(f"has {tokens} tokens, and {self._why_limit}{TRUNCATION_HINT}", field, tokens)
        if self._tokens > limits.REQUEST_TOKENS:
            raise RequestError(f"has over {limits.REQUEST_TOKENS} tokens in all, which is the limit", "input")

    @property
    def _why_limit(self) -> str:
        if self._limit == self._model.settings.max_prompt_tokens:
            return f"the limit is {self._limit} (--max-prompt-tokens)"
        return f"the limit is {self._limit} tokens, {self._capacity.max_length_advice}"

    def _plain(self, texts: tuple[Text, ...], field: str) -> tuple[list[int], PoolingParams]:
        is_pair, prompt = len(texts) == 2, self._prompt if isinstance(texts[0], str) else ""
        if self._prompt and not prompt and (self._options.instruction or self._options.prompt_name):
            raise RequestError("is token ids, which are taken as they are, so it can have no prompt", field)
        first = self._query_ids if self._query is not None else self._token_ids(texts[0], prompt, field)
        second = self._token_ids(texts[1], "", field) if is_pair else []
        frame = self._model.frames.get((is_pair, self._options.add_special_tokens), Frame())
        if not is_pair and isinstance(texts[0], TokenIds):
            first, frame = _without_frame(first, frame)
        if self._must_cut(len(first) + len(second) + frame.tokens):
            first, second = truncate(first, second, self._room(frame.tokens), self._side)
        token_ids, second_segment = frame.around(first, second)
        skipped = min(self._prompt_tokens, len(token_ids) - 1) if prompt else 0
        return token_ids, PoolingParams(skipped, second_segment, self._reuses)

    def _with_template(self, template: PoolingTemplate, texts: tuple[Text, ...], field: str) -> list[int]:
        strings = [text for text in texts if isinstance(text, str)]
        if len(strings) < len(texts) or len(texts) not in template.endings:
            wanted = "a pair of texts" if 2 in template.endings else "one text"
            raise RequestError(f"must be {wanted}, for the model's chat template", field)
        if self._prompt and not template.takes_instruction:
            raise RequestError("would have no effect, since the chat template has no place for it", "instruction")
        if not self._options.add_special_tokens:
            raise RequestError("cannot be false, since the chat template writes them", "add_special_tokens")
        token_ids, ending = template.encode(strings, self._prompt), template.endings[len(texts)]
        if not self._must_cut(len(token_ids)):
            return token_ids
        # The model answers at the end of the template, so that is always kept.
        return truncate(token_ids[: len(token_ids) - len(ending)], [], self._room(len(ending)), self._side)[0] + ending

    def _start(self, text: Text, most_tokens: int | None, field: str) -> Text:
        """The part of the text that its first tokens cover."""
        if most_tokens is None:
            return text
        if isinstance(text, TokenIds):
            return TokenIds(text.packed[: 4 * most_tokens])
        if len(utf8 := text.encode()) < most_tokens:
            return text
        stops = self._vocabulary(field).locate(text, add_special_tokens=False).stops
        return utf8[: stops[most_tokens - 1]].decode() if len(stops) > most_tokens else text

    def _must_cut(self, tokens: int) -> bool:
        return self._truncated_to is not None and tokens > self._truncated_to

    def _room(self, special_tokens: int) -> int:
        assert self._truncated_to
        if self._truncated_to <= special_tokens:
            reason = f"leaves {self._truncated_to} tokens, and the model's own special tokens take {special_tokens}"
            raise RequestError(reason, "truncate_prompt_tokens")
        return self._truncated_to - special_tokens

    @cached_property
    def _query_ids(self) -> list[int]:
        assert self._query is not None
        query = self._start(self._query, self._options.max_tokens_per_query, "query")
        return self._token_ids(query, self._prompt, "query")

    @cached_property
    def _prompt_tokens(self) -> int:
        """How many tokens pooling leaves out: the prompt's, and the special ones before it."""
        if self._model.config.include_prompt:
            return 0
        vocabulary = self._vocabulary("instruction")
        token_ids = vocabulary.encode(self._prompt, self._options.add_special_tokens)
        return len(token_ids) - (not vocabulary.special_ids.isdisjoint(token_ids[-1:]))

    def _token_ids(self, text: Text, prompt: str, field: str) -> list[int]:
        if isinstance(text, TokenIds):
            return codec.unpack(text.packed).tolist()
        return self._vocabulary(field).encode(prompt + text, add_special_tokens=False)

    def _vocabulary(self, field: str) -> Vocabulary:
        return self._model.prompts(self._capacity).require_vocabulary(field)


def _length(text: Text) -> int:
    return len(text) if isinstance(text, str) else len(text.packed) // 4


def _without_frame(token_ids: list[int], frame: Frame) -> tuple[list[int], Frame]:
    """Splits off the special tokens that ids already have at their ends, so that truncation keeps them."""

    def found(part: list[int], special: Sequence[int]) -> Sequence[int]:
        return special if part == special else ()

    before = found(token_ids[: len(frame.before)], frame.before)
    inner = token_ids[len(before) :]
    after = found(inner[len(inner) - len(frame.after) :], frame.after)
    return inner[: len(inner) - len(after)], Frame(before, (), after)

"""From a prompt in any form to token ids that are known to be valid. It may run on any thread."""

from dataclasses import dataclass
from typing import NamedTuple

from octavo.protocol import limits
from octavo.protocol.errors import TRUNCATION_HINT, RequestError
from octavo.protocol.requests import Chat, DecodedPrompt, Encoding, Options, Tokenize
from octavo.protocol.sequences import Capacity
from octavo.services.tokenizer.chat import normalise_messages
from octavo.services.tokenizer.detokenizer import decode_prompt
from octavo.services.tokenizer.truncation import truncate
from octavo.services.tokenizer.vocabulary import Vocabulary

Prompt = str | list[int] | Chat


class Encoded(NamedTuple):
    token_ids: list[int]
    truncated_tokens: int
    decoded: DecodedPrompt | None = None


def rough_size(prompt: Prompt) -> int:
    """About how many characters' worth of work the prompt is."""
    if isinstance(prompt, Chat):
        return sum(len(str(message.get("content"))) + 100 for message in prompt.messages)
    return len(prompt)


def check_token_ids(token_ids: list[int], vocab_size: int, field: str) -> None:
    if token_ids and not 0 <= min(token_ids) <= max(token_ids) < vocab_size:
        bad = next(token_id for token_id in token_ids if not 0 <= token_id < vocab_size)
        raise RequestError(f"token id {bad} is outside the vocabulary, which is 0 to {vocab_size - 1}", field)


def length_limit(capacity: Capacity) -> str:
    what = "an input, and for its output," if capacity.has_encoder else "prompt and output together"
    return f"the limit for {what} is {capacity.max_length} tokens, {capacity.max_length_advice}"


@dataclass(frozen=True)
class Prompts:
    vocabulary: Vocabulary | None
    capacity: Capacity
    # The operator's own limit, if there is one.
    max_prompt_tokens: int | None

    @property
    def most_tokens(self) -> int:
        fitting = self.capacity.max_length - (not self.capacity.has_encoder)
        return min(fitting, self.max_prompt_tokens or fitting)

    def encode(self, prompt: Prompt, options: Options) -> Encoded:
        field, frame = "messages" if isinstance(prompt, Chat) else "prompt", (0, 0)
        if isinstance(prompt, list):
            token_ids = prompt
        else:
            vocabulary = self._require_vocabulary(field)
            text = _render(prompt, vocabulary) if isinstance(prompt, Chat) else prompt
            self._check_chars(len(text), field)
            # A template writes its own special tokens, so adding the tokenizer's would double BOS.
            token_ids = vocabulary.encode(text, add_special_tokens=not isinstance(prompt, Chat))
            frame = (0, 0) if isinstance(prompt, Chat) else vocabulary.frame
        if not token_ids:
            raise RequestError("has no tokens, and at least 1 is needed", field)
        kept = truncate(token_ids, frame, options, self.capacity, self.most_tokens)
        if len(kept) > self.most_tokens:
            limit = length_limit(self.capacity)
            if self.most_tokens == self.max_prompt_tokens:
                limit = f"the limit is {self.most_tokens} (--max-prompt-tokens)"
            raise RequestError(f"has {len(kept)} tokens, and {limit}{TRUNCATION_HINT}", field, len(kept))
        check_token_ids(kept, self.capacity.vocab_size, field)
        describe = options.describe_prompt and not self.capacity.has_encoder
        decoded = decode_prompt(kept, self.vocabulary, options.skip_special_tokens) if describe else None
        return Encoded(kept, len(token_ids) - len(kept), decoded)

    def tokenize(self, request: Tokenize) -> list[Encoding]:
        vocabulary = self._require_vocabulary("prompt")
        if len(request.texts) > limits.TEXTS_TO_TOKENIZE:
            raise RequestError(f"has {len(request.texts)} texts, and the limit is {limits.TEXTS_TO_TOKENIZE}", "prompt")
        self._check_chars(sum(map(len, request.texts)), "prompt")
        return [vocabulary.locate(text, request.add_special_tokens) for text in request.texts]

    def _require_vocabulary(self, field: str) -> Vocabulary:
        if self.vocabulary is None:
            raise RequestError("this deployment has no tokenizer, so it takes token ids only (see --tokenizer)", field)
        return self.vocabulary

    def _check_chars(self, chars: int, field: str) -> None:
        most = max(limits.PROMPT_CHARS_FLOOR, limits.PROMPT_CHARS_PER_TOKEN * self.capacity.max_length)
        if chars > most:
            reason = f"has {chars} characters, and at most {most} are read; {length_limit(self.capacity)}"
            raise RequestError(reason, field)


def _render(chat: Chat, vocabulary: Vocabulary) -> str:
    if (template := vocabulary.chat_template) is None:
        raise RequestError("this model has no chat template. Send a plain prompt, or set --chat-template", "messages")
    return vocabulary.render_chat(normalise_messages(chat.messages, template))

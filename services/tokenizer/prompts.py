"""From a prompt in any form to token ids that are known to be valid. It may run on any thread."""

from typing import NamedTuple

from octavo.protocol import limits
from octavo.protocol.errors import RequestError
from octavo.protocol.requests import Chat, Options
from octavo.protocol.sequences import Capacity
from octavo.services.tokenizer.chat import normalise_messages
from octavo.services.tokenizer.truncation import truncate
from octavo.services.tokenizer.vocabulary import Vocabulary

Prompt = str | list[int] | Chat


class Encoded(NamedTuple):
    token_ids: list[int]
    truncated_tokens: int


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


def encode_prompt(prompt: Prompt, options: Options, vocabulary: Vocabulary | None, capacity: Capacity) -> Encoded:
    field, limit, frame = "messages" if isinstance(prompt, Chat) else "prompt", length_limit(capacity), (0, 0)
    if isinstance(prompt, list):
        token_ids = prompt
    elif vocabulary is None:
        raise RequestError("this deployment has no tokenizer, so it takes token ids only (see --tokenizer)", field)
    else:
        text = _render(prompt, vocabulary) if isinstance(prompt, Chat) else prompt
        most_chars = max(limits.PROMPT_CHARS_FLOOR, limits.PROMPT_CHARS_PER_TOKEN * capacity.max_length)
        if len(text) > most_chars:
            raise RequestError(f"has {len(text)} characters, and at most {most_chars} are read; {limit}", field)
        # A template writes its own special tokens, so adding the tokenizer's would double BOS.
        token_ids = vocabulary.encode(text, add_special_tokens=not isinstance(prompt, Chat))
        frame = (0, 0) if isinstance(prompt, Chat) else vocabulary.frame
    if not token_ids:
        raise RequestError("has no tokens, and at least 1 is needed", field)
    kept = truncate(token_ids, frame, options, capacity)
    if len(kept) > capacity.max_length - (not capacity.has_encoder):
        raise RequestError(f"has {len(kept)} tokens, and {limit}. truncate_prompt_tokens can cut it", field)
    check_token_ids(kept, capacity.vocab_size, field)
    return Encoded(kept, len(token_ids) - len(kept))


def _render(chat: Chat, vocabulary: Vocabulary) -> str:
    if (template := vocabulary.chat_template) is None:
        raise RequestError("this model has no chat template. Send a plain prompt, or set --chat-template", "messages")
    return vocabulary.render_chat(normalise_messages(chat.messages, template))

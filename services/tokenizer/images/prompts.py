"""Encodes a chat that has images: expands their placeholders, finds their spans, and truncates around them."""

from dataclasses import dataclass, field
from typing import NamedTuple

from octavo.protocol.errors import RequestError
from octavo.protocol.messages.images import PromptImage
from octavo.protocol.messages.requests import Chat, Options
from octavo.services.tokenizer.control_tokens import Mask
from octavo.services.tokenizer.images.families import Family
from octavo.services.tokenizer.images.messages import Processed
from octavo.services.tokenizer.inputs.chat import Conversation
from octavo.services.tokenizer.inputs.prompts import PromptEncoder, PromptText
from octavo.services.tokenizer.vocabulary import Vocabulary


class _Span(NamedTuple):
    image: PromptImage
    # All of the image's tokens, with those that open and close it.
    start: int
    stop: int


@dataclass(frozen=True, kw_only=True)
class ImagePromptEncoder(PromptEncoder):
    """Encodes one chat. After `encode`, `placed` has the images that the prompt holds."""

    family: Family
    # In the order of `Chat.images`.
    images: list[Processed]
    placed: list[PromptImage] = field(default_factory=list)
    # In the order of the prompt, which reshaping may change.
    _shown: list[Processed] = field(default_factory=list)

    def _write(self, prompt: str | Chat, options: Options, vocabulary: Vocabulary) -> PromptText:
        assert isinstance(prompt, Chat)
        family = self.family
        chat = Conversation(prompt, options, vocabulary, family.placeholder)
        self._check_chars(len(chat.text), "messages")
        self._shown[:] = [self.images[index] for index in chat.image_order()]

        def masked(mask: Mask) -> str:
            def mask_placeholders(text: str) -> str:
                """Not even a trusted message may hold one, since no image would go with it."""
                for token in (family.placeholder, family.image_token):
                    text = text.replace(token, mask(token))
                return text

            text = chat.masked(mask_placeholders if self.trust_special_tokens else mask, mask_placeholders)
            if (count := text.count(family.placeholder)) != len(self._shown):
                reason = f"hold {len(self._shown)} images, and the chat template wrote {family.placeholder}"
                raise RequestError(f"{reason} {count} times", "messages")
            return self._expand(text)

        # If this copy has a placeholder that was typed, it differs from the masked one, which is then the one encoded.
        return PromptText(self._expand(chat.text), masked, chat.form)

    def _expand(self, text: str) -> str:
        first, *rest = text.split(self.family.placeholder, len(self._shown))
        return first + "".join(image.text + after for image, after in zip(self._shown, rest, strict=False))

    def _truncate(self, token_ids: list[int], frame: tuple[int, int], options: Options) -> list[int]:
        """Leaves out the whole of an image that the cut would pass through."""
        spans, room = self._find_spans(token_ids), len(super()._truncate(token_ids, frame, options))
        start, stop = (0, room) if options.truncation_side == "right" else (len(token_ids) - room, len(token_ids))
        for span in spans:
            start = span.stop if span.start < start < span.stop else start
            stop = span.start if span.start < stop < span.stop else stop
        if start >= stop:
            raise RequestError("leaves only part of an image, which cannot be cut", "truncate_prompt_tokens")
        for span in spans:
            if start <= span.image.start < stop:
                span.image.start -= start
                self.placed.append(span.image)
        return token_ids[start:stop]

    def _find_spans(self, token_ids: list[int]) -> list[_Span]:
        vocabulary, token = self.require_vocabulary("messages"), self.family.image_token
        image_id = vocabulary.encode(token, add_special_tokens=False)[-1]
        places = [place for place, token_id in enumerate(token_ids) if token_id == image_id]
        if len(places) != (wanted := sum(image.embeddings for image in self._shown)):
            raise RequestError(f"have {len(places)} tokens {token}, and their images need {wanted}", "messages")
        spans, taken = [], 0
        for image in self._shown:
            start, stop = places[taken], places[(taken := taken + image.embeddings) - 1] + 1
            before, after = (
                len(vocabulary.encode(text, add_special_tokens=False)) + self.family.template_margin
                for text in (image.text.partition(token)[0], image.text.rpartition(token)[2])
            )
            placed = PromptImage(image.digest, start, stop - start, image.inputs)
            spans.append(_Span(placed, max(start - before, 0), min(stop + after, len(token_ids))))
        return spans

"""Turns a tokenized request into the scheduler's `Submit`, and into the state that decodes its output."""

import logging
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import ErrorInfo, GenerationError, RequestError, ServingError
from octavo.protocol.messages.capacity import Capacity
from octavo.protocol.messages.requests import Accepted, Chat, Generate, ModelInfo, Options
from octavo.protocol.messages.sequences import Submit
from octavo.services.tokenizer.grammar.constraints import (
    GrammarSpec,
    build_grammar_spec,
    constrained_defaults,
    content_part,
)
from octavo.services.tokenizer.inputs.prompts import Encoded, PromptEncoder
from octavo.services.tokenizer.inputs.submission import build_submit, prefill_only
from octavo.services.tokenizer.outputs.choices import Choice, make_choice
from octavo.services.tokenizer.outputs.detokenizer import Detokenizer, decode_prompt
from octavo.services.tokenizer.params.beam_search import plan_beam_search
from octavo.services.tokenizer.params.defaults import ModelDefaults
from octavo.services.tokenizer.tools.parser import OutputFormat, OutputParser
from octavo.services.tokenizer.vocabulary import Vocabulary

log = logging.getLogger(__name__)


class Prepared(NamedTuple):
    submit: Submit
    choices: list[Choice]
    accepted: Accepted
    # If set, it must be compiled to give `submit.grammar`.
    spec: GrammarSpec | None


@dataclass(frozen=True)
class InputProcessor:
    settings: Settings
    vocabulary: Vocabulary | None
    defaults: ModelDefaults
    config_digest: str
    commit: str | None
    has_image_processor: bool = field(default=False, kw_only=True)

    def prompts(self, capacity: Capacity) -> PromptEncoder:
        settings = self.settings
        return PromptEncoder(self.vocabulary, capacity, settings.max_prompt_tokens, settings.trust_special_tokens)

    def prepare(self, own_id: int, request: Generate, encoded: Encoded, capacity: Capacity) -> Prepared:
        vocabulary, (prompt, _, decoded, form, echo) = self.vocabulary, encoded
        options = prefill_only(request.options) if request.options.max_new_tokens == 0 else request.options
        model = self._defaults_for(options, is_chat := isinstance(request.prompt, Chat))
        opens = options.decode_alone or is_chat or capacity.has_encoder
        opens = opens or vocabulary is None or vocabulary.special_ids.issuperset(prompt)
        if spec := build_grammar_spec(options, form, bool(opens and vocabulary and vocabulary.drops_first_space)):
            if vocabulary is None or self.settings.fake_workers:
                lack = "the workers are fake" if vocabulary else "this deployment has no tokenizer"
                raise RequestError(f"cannot be enforced, since {lack}", spec.field)
            model = constrained_defaults(options, model)
        search = plan_beam_search(options, model.options, capacity.slots)
        continuation = echo.token_ids if echo and options.continuation is not None else []
        submit = build_submit(own_id, prompt, options, search, model, capacity, continuation)
        choices, shown = [], model.with_stop_strings(request.options)
        if shown.stop_strings and vocabulary is None:
            raise RequestError("the model's default cannot be matched, since there is no tokenizer", "stop_strings")
        for _ in range(options.num_return_sequences):
            detokenizer = self._detokenizer(options, opens, form, spec is not None)
            choices.append(choice := make_choice(shown, detokenizer, search))
            if any(form) and not echo:
                choice.parser = OutputParser(form, plain_content=content_part(options) is not None)
        if options.describe_prompt and capacity.has_encoder:
            decoded = decode_prompt([model.start_token_id], vocabulary, options.skip_special_tokens)
        return Prepared(submit, choices, Accepted(request.id, len(prompt), submit.sampling.seed, decoded), spec)

    def _detokenizer(self, options: Options, opens: bool, form: OutputFormat, constrained: bool) -> Detokenizer | None:
        if self.vocabulary is None:
            return None
        text = Detokenizer(self.vocabulary, not opens, options.skip_special_tokens)
        marker_ids = self.vocabulary.marker_ids
        if constrained:  # the text must be just what the grammar saw
            text.clean_spaces = None
            text.skipped_ids -= set(marker_ids.values())
        elif any(form):
            text.skipped_ids -= {marker_ids[marker] for marker in form.markers if marker in marker_ids}
        return text

    def info(self, capacity: Capacity) -> ModelInfo:
        lacks_processor = capacity.images is not None and not self.has_image_processor
        return ModelInfo(
            model=self.settings.public_model_name,
            max_length=capacity.max_length,
            vocab_size=capacity.vocab_size,
            max_waiting=self.settings.max_waiting,
            has_chat_template=bool(self.vocabulary and self.vocabulary.chat_template),
            layer_shapes=capacity.layer_shapes,
            has_encoder=capacity.has_encoder,
            eos_token_ids=self._defaults_for(Options(), is_chat=False).eos_token_ids,
            max_prompt_tokens=self.prompts(capacity).max_tokens,
            max_sequences=capacity.slots,
            step_tokens=capacity.step_tokens,
            cache_tokens=capacity.cache_tokens,
            page_tokens=capacity.page_tokens,
            commit=self.commit,
            device_type=capacity.device_type,
            dtype=capacity.dtype,
            takes_images=self.has_image_processor and capacity.images is not None,
            why_no_images="it has no image processor that Octavo knows" if lacks_processor else capacity.why_no_images,
        )

    def _defaults_for(self, options: Options, is_chat: bool) -> ModelDefaults:
        vocabulary = self.vocabulary
        model = self.defaults.for_request(options, vocabulary.eos_token_id if vocabulary else None, is_chat)
        if not (is_chat and vocabulary and vocabulary.turn_end_ids):
            return model
        # A checkpoint's own list may lack a token that ends its family's calls, or hold one that stands within a turn.
        ends = dict.fromkeys([*model.eos_token_ids, *vocabulary.turn_end_ids])
        return replace(model, eos_token_ids=[one for one in ends if one not in vocabulary.message_end_ids])


def as_error_info(error: Exception) -> ErrorInfo:
    if isinstance(error, ServingError):
        return error.info()
    log.error("a request could not be prepared", exc_info=error)
    return GenerationError(f"{type(error).__name__}: {error}").info()

"""A model's text side: from a request to what the scheduler is sent, and the facts that clients are told."""

import logging
from dataclasses import dataclass
from typing import NamedTuple

from octavo.protocol.errors import GenerationError, Problem, ServingError
from octavo.protocol.requests import Accepted, Chat, Generate, Options, Serving
from octavo.protocol.sequences import Capacity, Submit
from octavo.protocol.settings import Settings
from octavo.services.tokenizer.choices import Choice, make_choice
from octavo.services.tokenizer.defaults import ModelDefaults
from octavo.services.tokenizer.detokenizer import Detokenizer, decode_prompt
from octavo.services.tokenizer.prompts import Encoded, Prompts
from octavo.services.tokenizer.searches import plan_search
from octavo.services.tokenizer.submission import build_submit
from octavo.services.tokenizer.vocabulary import Vocabulary

log = logging.getLogger(__name__)


class Prepared(NamedTuple):
    submit: Submit
    choices: list[Choice]
    accepted: Accepted


@dataclass(frozen=True)
class TextModel:
    settings: Settings
    vocabulary: Vocabulary | None
    defaults: ModelDefaults
    config_digest: str
    commit: str | None

    def prompts(self, capacity: Capacity) -> Prompts:
        return Prompts(self.vocabulary, capacity, self.settings.max_prompt_tokens)

    def prepare(self, own_id: int, request: Generate, encoded: Encoded, capacity: Capacity) -> Prepared:
        vocabulary, options, (prompt, _, decoded) = self.vocabulary, request.options, encoded
        model = self._defaults_for(options, is_chat := isinstance(request.prompt, Chat))
        search = plan_search(options, model.options, capacity.slots)
        submit = build_submit(own_id, prompt, options, search, model, capacity)
        opens = options.decode_alone or is_chat or capacity.has_encoder
        opens = opens or vocabulary is None or vocabulary.special_ids.issuperset(prompt)
        choices = []
        for _ in range(options.choices):
            detokenizer = Detokenizer(vocabulary, not opens, options.skip_special_tokens) if vocabulary else None
            choices.append(make_choice(options, detokenizer, search))
        if options.describe_prompt and capacity.has_encoder:
            decoded = decode_prompt([model.start_token_id], vocabulary, options.skip_special_tokens)
        return Prepared(submit, choices, Accepted(request.id, len(prompt), submit.sampling.seed, decoded))

    def serving(self, capacity: Capacity) -> Serving:
        return Serving(
            model=self.settings.public_model_name,
            max_length=capacity.max_length,
            vocab_size=capacity.vocab_size,
            max_waiting=self.settings.max_waiting,
            has_chat_template=bool(self.vocabulary and self.vocabulary.chat_template),
            layer_shapes=capacity.layer_shapes,
            has_encoder=capacity.has_encoder,
            eos_token_ids=self._defaults_for(Options(), is_chat=False).eos_token_ids,
            max_prompt_tokens=self.prompts(capacity).most_tokens,
            max_sequences=capacity.slots,
            cache_tokens=capacity.pages * capacity.page_tokens,
            commit=self.commit,
            device_type=capacity.device_type,
            dtype=capacity.dtype,
        )

    def _defaults_for(self, options: Options, is_chat: bool) -> ModelDefaults:
        return self.defaults.for_request(options, self.vocabulary.eos_token_id if self.vocabulary else None, is_chat)


def as_problem(error: Exception) -> Problem:
    if isinstance(error, ServingError):
        return error.problem()
    log.error("a request could not be prepared", exc_info=error)
    return GenerationError(f"{type(error).__name__}: {error}").problem()

"""Checks a pooling request's options against the model, and describes the model to clients."""

from dataclasses import dataclass
from typing import Self

from msgspec.structs import replace
from tokenizers import normalizers

from octavo.protocol import limits
from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import RequestError
from octavo.protocol.messages.capacity import Capacity
from octavo.protocol.messages.pooling import Pool, PoolingInfo, wrong_task
from octavo.protocol.messages.requests import ModelInfo, Options
from octavo.protocol.pooling.config import PoolingConfig
from octavo.protocol.pooling.reader import model_digest
from octavo.protocol.storage.model_files import ModelFiles
from octavo.services.tokenizer.inputs.processor import InputProcessor
from octavo.services.tokenizer.params.defaults import ModelDefaults
from octavo.services.tokenizer.params.validation import validate_options
from octavo.services.tokenizer.pooling.special_tokens import Frame
from octavo.services.tokenizer.pooling.template import PoolingTemplate, choose_template
from octavo.services.tokenizer.vocabulary import Vocabulary

_AS_IN_GENERATION = ("truncate_prompt_tokens", "truncation_side", "priority", "timeout_s", "cache_salt")


@dataclass(frozen=True)
class PoolingProcessor(InputProcessor):
    config: PoolingConfig
    template: PoolingTemplate | None
    # By whether the input is a pair, and whether special tokens are added. Empty without a tokenizer.
    frames: dict[tuple[bool, bool], Frame]

    @classmethod
    def load(cls, settings: Settings, files: ModelFiles, vocabulary: Vocabulary | None, config: PoolingConfig) -> Self:
        template, frames = None, {}
        if vocabulary:
            tokenizer, both = vocabulary.tokenizer, (False, True)
            if config.lower_case:
                backend = tokenizer.backend_tokenizer
                own = [] if backend.normalizer is None else [backend.normalizer]
                backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
            frames = {(is_pair, adds): Frame.probe(tokenizer, is_pair, adds) for is_pair in both for adds in both}
            is_qwen3 = files.read_json("config.json").get("model_type") == "qwen3" and not settings.chat_template
            template = choose_template(vocabulary, config, settings.trust_special_tokens, is_qwen3)
        defaults, digest = ModelDefaults([], Options()), model_digest(settings, files, config)
        return cls(settings, vocabulary, defaults, digest, files.commit, config, template, frames)

    def info(self, capacity: Capacity) -> ModelInfo:
        info = super().info(capacity)
        return replace(info, max_length=info.max_prompt_tokens, pooling=self.abilities(capacity))

    def abilities(self, capacity: Capacity) -> PoolingInfo:
        config = self.config
        return PoolingInfo(
            tasks=config.tasks,
            width=min(capacity.pooled_width, config.dimensions or capacity.pooled_width),
            labels=config.labels,
            modes=config.modes,
            prompts=config.prompts,
            default_prompt_name=config.default_prompt_name,
            normalizes=config.normalizes,
            activation=config.activation,
        )

    def validate(self, request: Pool, capacity: Capacity) -> None:
        """Makes the checks that need no input to be read."""
        options, width = request.options, capacity.pooled_width
        if reason := wrong_task(request.task, abilities := self.abilities(capacity)):
            raise RequestError(reason, "model")
        validate_options(Options(**{name: getattr(options, name) for name in _AS_IN_GENERATION}))
        for name in ("use_activation",) if request.task == "embed" else ("dimensions", "normalize"):
            if getattr(options, name) is not None:
                raise RequestError(f"would have no effect, since the task is to {request.task}", name)
        for name in ("max_tokens_per_query", "max_tokens_per_doc"):
            if (most := getattr(options, name)) is not None and (most < 1 or request.task != "score"):
                raise RequestError("must be at least 1, and is only for scoring pairs", name)
        if options.dimensions is not None and not 1 <= options.dimensions <= width:
            raise RequestError(f"must be from 1 to {width}, not {options.dimensions}", "dimensions")
        if options.prompt_name is not None and options.instruction is not None:
            raise RequestError("cannot be given together with a prompt's name", "instruction")
        if options.prompt_name is not None and options.prompt_name not in self.config.prompts:
            known = f"These are: {', '.join(self.config.prompts)}" if self.config.prompts else "It has none"
            raise RequestError(f"is not one of the model's prompts. {known}", "prompt_name")
        if not 0 < (count := len(request.inputs)) <= limits.POOLING_INPUTS:
            raise RequestError(f"has {count} inputs, and must have from 1 to {limits.POOLING_INPUTS}", "input")
        if (values := count * (options.dimensions or abilities.width)) > limits.POOLED_VALUES:
            raise RequestError(f"would give {values} numbers, and the limit is {limits.POOLED_VALUES}", "input")

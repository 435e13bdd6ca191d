"""What a checkpoint says about generating from it: its special token ids, and its default options."""

import json
import logging
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from octavo.protocol.config.nested import flat_overrides, with_text_defaults
from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import RequestError, StartupError, blame_field
from octavo.protocol.messages.requests import Options
from octavo.protocol.messages.sampling import GREEDY_VALUES
from octavo.protocol.storage.model_files import ModelFiles
from octavo.services.tokenizer.params import generation_config
from octavo.services.tokenizer.params.generation_config import CheckpointOptions
from octavo.services.tokenizer.params.validation import validate_options

log = logging.getLogger(__name__)

_OVERRIDE = "--override-generation-config"
# Old releases of `transformers` wrote this default into every configuration, and did not take it as a choice.
_LIBRARY_MAX_LENGTH = 20
_NO_OPTIONS, _NO_CHECKPOINT_OPTIONS = Options(), CheckpointOptions()


@dataclass(frozen=True)
class ModelDefaults:
    eos_token_ids: list[int]
    options: Options
    # For an encoder-decoder: what its decoder starts from, and the tokens forced first and at the length limit.
    start_token_id: int = 0
    first_token_id: int | None = None
    last_token_id: int | None = None
    checkpoint: CheckpointOptions = _NO_CHECKPOINT_OPTIONS
    # The operator's limit on the length of every answer.
    max_new_tokens: int | None = None

    def for_request(self, options: Options, tokenizer_eos: int | None, is_chat: bool) -> "ModelDefaults":
        own = self if options.model_defaults else replace(self, options=_NO_OPTIONS, checkpoint=_NO_CHECKPOINT_OPTIONS)
        # A chat turn also ends at the tokenizer's EOS, which fine-tunes often leave out of the model's own list.
        if tokenizer_eos is not None and (is_chat or not self.eos_token_ids):
            own = replace(own, eos_token_ids=[*self.eos_token_ids, tokenizer_eos])
        if options.decoder_start_token_id is not None:
            own = replace(own, start_token_id=options.decoder_start_token_id)
        return own

    def under_grammar(self) -> "ModelDefaults":
        """A copy without the defaults that could leave a grammar no token to allow, or end its answer early."""
        declined = dict.fromkeys(("num_beams", "min_new_tokens", "no_repeat_ngram_size", "bad_words_ids"))
        kept = {name: getattr(self.checkpoint, name) for name in ("do_sample", "max_length", "sequence_bias")}
        options = msgspec.structs.replace(self.options, stop_strings=[], **declined)
        return replace(self, options=options, checkpoint=CheckpointOptions(**kept))

    def with_stop_strings(self, options: Options) -> Options:
        """Applies the checkpoint's stop strings, unless the request has its own, as `transformers` does."""
        if options.stop_strings or not self.options.stop_strings:
            return options
        return msgspec.structs.replace(options, stop_strings=self.options.stop_strings)


def read_defaults(settings: Settings, files: ModelFiles) -> ModelDefaults:
    config, file = with_text_defaults(files.read_json("config.json")), "generation_config.json"
    overrides, hf_overrides = settings.override_generation_config, flat_overrides(settings.hf_overrides)
    if not (stored := files.read_json(file, required=False)):  # older checkpoints keep these beside the architecture
        stored, file = config | hf_overrides, "config.json"
        if stored.get("force_bos_token_to_be_generated"):
            stored["forced_bos_token_id"] = stored.get("bos_token_id")
    _check_overrides(overrides)

    def token_ids(*names: str) -> list[int]:
        """The ids under the first of these keys that is set."""
        sources = (hf_overrides, stored, config)
        found = (
            (name, source.get(name)) for name in names for source in ([overrides] if name in overrides else sources)
        )
        name, value = next((pair for pair in found if pair[1] is not None), ("", []))
        try:
            return msgspec.convert(value if isinstance(value, list) else [value], list[int])
        except msgspec.ValidationError:
            raise StartupError(f"the model's {name} must be an id or a list of ids, not {value!r}") from None

    values = dict(stored) if settings.model_defaults else {}
    if overrides.keys() & GREEDY_VALUES.keys() and not values.get("do_sample"):
        values.pop("do_sample", None)  # or they would do nothing
    values |= overrides
    values = {name: value for name, value in values.items() if value is not None}
    first, last = (min(token_ids(f"forced_{end}_token_id"), default=None) for end in ("bos", "eos"))
    has_encoder = config.get("is_encoder_decoder") or config.get("model_type") in ("t5", "mt5", "bart")
    if has_encoder:
        values = _for_encoder_decoder(values)
    else:
        if values.get("max_length") == _LIBRARY_MAX_LENGTH and "max_length" not in overrides:
            del values["max_length"]
        if "forced_eos_token_id" in values:  # it may be a list, of which `generate` takes the lowest
            values["forced_eos_token_id"] = last
    options, checkpoint = _read_options(values, file, overrides)
    limit = overrides.get("max_new_tokens")
    defaults = ModelDefaults(token_ids("eos_token_id"), options, checkpoint=checkpoint, max_new_tokens=limit)
    if not has_encoder:
        return defaults
    start = [*token_ids("decoder_start_token_id", "bos_token_id", "pad_token_id"), 0][0]
    return replace(defaults, start_token_id=start, first_token_id=first, last_token_id=last)


def _check_overrides(overrides: dict[str, Any]) -> None:
    known = {*generation_config.APPLIED, *generation_config.UNSUPPORTED, *generation_config.WITHOUT_EFFECT}
    if unknown := sorted(overrides.keys() - known):
        supported = ", ".join(generation_config.APPLIED)
        raise StartupError(f"{_OVERRIDE}: {unknown[0][:100]!r} is not supported. These are: {supported}")


def _for_encoder_decoder(values: dict[str, Any]) -> dict[str, Any]:
    """Adapts an encoder-decoder's config. Its lengths count the start token, and its forced tokens always apply."""
    lengths = {
        f"{end}_new_tokens": length - 1
        for end in ("min", "max")
        if isinstance(length := values.get(f"{end}_length"), int) and length > 1
    }
    read = ("min_length", "max_length", "forced_bos_token_id", "forced_eos_token_id")
    return lengths | {name: value for name, value in values.items() if name not in read}


def _read_options(values: dict[str, Any], file: str, overrides: dict[str, Any]) -> tuple[Options, CheckpointOptions]:
    def refusal(name: str, fault: object) -> StartupError:
        if name in overrides:
            return StartupError(f"{_OVERRIDE}: {fault}")
        remedy = f"{_OVERRIDE} '{json.dumps({name: None})}' leaves it out, and --no-model-defaults the whole file"
        return StartupError(f"{file}: {fault}. {remedy}")

    for name in generation_config.unsupported_fields(values):
        beside = "" if name in generation_config.UNSUPPORTED else " with beam search"
        raise refusal(name, f"{name} is {json.dumps(values[name])[:100]}, which is not supported{beside}")
    given = {name: values[name] for name in generation_config.REQUEST_DEFAULTS if name in values}
    try:
        validate_options(options := msgspec.convert(given, Options))
        checkpoint = msgspec.convert(values, CheckpointOptions)
    except (msgspec.ValidationError, RequestError) as error:
        fault = error if isinstance(error, RequestError) else blame_field(error)
        raise refusal((fault.field or "sequence_bias").partition("[")[0], fault) from None
    if in_force := given | msgspec.to_builtins(checkpoint):
        source = f"{file} and {_OVERRIDE}" if overrides else f"{file}, which --no-model-defaults switches off"
        log.info("defaults from %s: %.2000s", source, in_force)
    if given.get("top_k") == 1:
        log.warning("the model's default top_k is 1, so a request's temperature does nothing unless it sets top_k too")
    return options, checkpoint


def setting(name: str, options: Options, defaults: Options, neutral: Any) -> Any:
    """The request's value, or else the checkpoint's, or else the neutral one."""
    if (value := getattr(options, name)) is None:
        value = getattr(defaults, name)
    return neutral if value is None else value

"""What a checkpoint says about generating from it: its special token ids, and its default options."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from octavo.protocol.errors import RequestError, StartupError, blame_field
from octavo.protocol.model_files import ModelFiles
from octavo.protocol.requests import Options
from octavo.protocol.settings import Settings
from octavo.services.tokenizer.ranges import check_ranges

log = logging.getLogger(__name__)

_FROM_CHECKPOINT = (
    *("temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty", "max_new_tokens"),
    *("min_new_tokens", "num_beams", "length_penalty", "early_stopping", "no_repeat_ngram_size", "bad_words_ids"),
)


@dataclass(frozen=True)
class ModelDefaults:
    eos_token_ids: list[int]
    options: Options
    # For an encoder-decoder: what its decoder starts from, and the tokens forced first and at the length limit.
    start_token_id: int = 0
    first_token_id: int | None = None
    last_token_id: int | None = None

    def for_request(self, options: Options, tokenizer_eos: int | None, is_chat: bool) -> "ModelDefaults":
        own = self if options.model_defaults else replace(self, options=Options())
        # A chat turn also ends at the tokenizer's EOS, which fine-tunes often leave out of the model's own list.
        if tokenizer_eos is not None and (is_chat or not self.eos_token_ids):
            own = replace(own, eos_token_ids=[*self.eos_token_ids, tokenizer_eos])
        if options.decoder_start_token_id is not None:
            own = replace(own, start_token_id=options.decoder_start_token_id)
        return own


def read_defaults(settings: Settings, files: ModelFiles) -> ModelDefaults:
    config, file = files.read_json("config.json"), "generation_config.json"
    generation = files.read_json(file, required=False)

    def token_ids(*names: str) -> list[int]:
        """Those of the first of these keys that is set."""
        found = ((name, source.get(name)) for name in names for source in (settings.hf_overrides, generation, config))
        name, value = next((pair for pair in found if pair[1] is not None), ("", []))
        try:
            return msgspec.convert(value if isinstance(value, list) else [value], list[int])
        except msgspec.ValidationError:
            raise StartupError(f"the model's {name} must be an id or a list of ids, not {value!r}") from None

    if not (config.get("is_encoder_decoder") or config.get("model_type") in ("t5", "mt5", "bart")):
        return ModelDefaults(token_ids("eos_token_id"), _read_options(settings, generation, file))
    if not generation:  # older checkpoints keep these settings beside the architecture
        generation, file = config, "config.json"
    # Their lengths count the token that the decoder starts from.
    lengths = {
        f"{end}_new_tokens": length - 1
        for end in ("min", "max")
        if isinstance(length := generation.get(f"{end}_length"), int) and length > 1
    }
    options = _read_options(
        settings, lengths | {key: value for key, value in generation.items() if value is not None}, file
    )
    start = [*token_ids("decoder_start_token_id", "bos_token_id", "pad_token_id"), 0][0]
    first, last = (next(iter(token_ids(f"forced_{end}_token_id")), None) for end in ("bos", "eos"))
    return ModelDefaults(token_ids("eos_token_id"), options, start, first, last)


def _read_options(settings: Settings, stored: dict[str, Any], file: str) -> Options:
    given = {
        name: stored[name] for name in _FROM_CHECKPOINT if settings.model_defaults and stored.get(name) is not None
    }
    try:
        check_ranges(options := msgspec.convert(given, Options))
    except (msgspec.ValidationError, RequestError) as error:
        fault = error if isinstance(error, RequestError) else blame_field(error)
        raise StartupError(f"{file}: {fault}. --no-model-defaults leaves it unread") from None
    if given:
        log.info("defaults from %s, which --no-model-defaults switches off: %s", file, given)
    if given.get("top_k") == 1:
        log.warning("the model's default top_k is 1, so a request's temperature does nothing unless it sets top_k too")
    return options


def setting(name: str, options: Options, defaults: Options, neutral: Any) -> Any:
    """The request's value, or else the checkpoint's, or else the neutral one."""
    return next(value for value in (getattr(options, name), getattr(defaults, name), neutral) if value is not None)

"""What a checkpoint says about generating from it: its EOS ids, and its sampling defaults."""

import logging
from dataclasses import dataclass

import msgspec

from octavo.protocol.errors import RequestError, StartupError, blame_field
from octavo.protocol.model_files import ModelFiles
from octavo.protocol.requests import Options
from octavo.protocol.settings import Settings
from octavo.services.tokenizer.ranges import check_ranges

log = logging.getLogger(__name__)

_FROM_CHECKPOINT = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "max_new_tokens")


@dataclass(frozen=True)
class ModelDefaults:
    eos_token_ids: list[int]
    options: Options


def read_defaults(settings: Settings, files: ModelFiles) -> ModelDefaults:
    generation = files.read_json("generation_config.json", required=False)
    sources = (settings.hf_overrides, generation, files.read_json("config.json"))
    eos: object = next((source["eos_token_id"] for source in sources if source.get("eos_token_id") is not None), [])
    given = {name: generation[name] for name in _FROM_CHECKPOINT if generation.get(name) is not None}
    if not settings.model_defaults:
        given = {}
    try:
        eos_token_ids = msgspec.convert(eos if isinstance(eos, list) else [eos], list[int])
    except msgspec.ValidationError:
        raise StartupError(f"the model's eos_token_id must be an id or a list of ids, not {eos!r}") from None
    try:
        check_ranges(options := msgspec.convert(given, Options))
    except (msgspec.ValidationError, RequestError) as error:
        fault = error if isinstance(error, RequestError) else blame_field(error)
        raise StartupError(f"generation_config.json: {fault}. --no-model-defaults leaves it unread") from None
    if given:
        log.info("defaults from generation_config.json, which --no-model-defaults switches off: %s", given)
    if given.get("top_k") == 1:
        log.warning("the model's default top_k is 1, so a request's temperature does nothing unless it sets top_k too")
    return ModelDefaults(eos_token_ids, options)

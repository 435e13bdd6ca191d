"""What a Whisper checkpoint says about its features, its special tokens and its languages."""

from dataclasses import dataclass
from typing import Any, Self, TypeVar

import msgspec
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import RequestError, StartupError, blame_field
from octavo.protocol.messages.speech import SpeechTask
from octavo.protocol.storage.model_files import ModelFiles

T = TypeVar("T")
FRAMES_PER_POSITION = 2


class FeatureConfig(msgspec.Struct, frozen=True):
    """preprocessor_config.json."""

    feature_size: int = 80
    sampling_rate: int = 16_000
    hop_length: int = 160
    chunk_length: int = 30
    n_fft: int = 400

    @property
    def window_samples(self) -> int:
        return self.chunk_length * self.sampling_rate

    @property
    def window_frames(self) -> int:
        return self.window_samples // self.hop_length

    def seconds(self, frames: int) -> float:
        return frames * self.hop_length / self.sampling_rate


class SpeechGenerationConfig(msgspec.Struct, frozen=True):
    """Whisper's own fields of generation_config.json."""

    no_timestamps_token_id: int
    prev_sot_token_id: int | None = None
    is_multilingual: bool = True
    lang_to_id: dict[str, int] = {}
    task_to_id: dict[str, int] = {}
    max_initial_timestamp_index: int | None = None
    # A checkpoint that was tuned to one language names it in either of these.
    language: str | None = None
    forced_decoder_ids: list[tuple[int, int | None]] | None = None
    no_speech_threshold: float | None = None
    logprob_threshold: float | None = None
    condition_on_prev_tokens: bool | None = None


@dataclass(frozen=True)
class SpeechConfig:
    features: FeatureConfig
    generation: SpeechGenerationConfig
    # Each language's token, by its code. An English-only model has none.
    language_ids: dict[str, int]

    @classmethod
    def read(cls, settings: Settings, files: ModelFiles) -> Self:
        features = _read(files, "preprocessor_config.json", FeatureConfig)
        generation = _read(files, "generation_config.json", SpeechGenerationConfig)
        model = files.read_json("config.json") | settings.hf_overrides
        wanted = (model.get("num_mel_bins", 80), FRAMES_PER_POSITION * model.get("max_source_positions", 1500))
        if (found := (features.feature_size, features.window_frames)) != wanted:
            raise StartupError(f"preprocessor_config.json gives {found} mel bins and frames, and config.json {wanted}")
        if generation.condition_on_prev_tokens and settings.model_defaults:
            remedy = "--no-model-defaults leaves it out"
            raise StartupError(f"generation_config.json: condition_on_prev_tokens is not supported. {remedy}")
        if not settings.model_defaults:
            declined = dict.fromkeys(("language", "forced_decoder_ids", "no_speech_threshold", "logprob_threshold"))
            generation = msgspec.structs.replace(generation, **declined)
        languages = generation.lang_to_id if generation.is_multilingual else {}
        return cls(features, generation, {name.strip("<|>"): token_id for name, token_id in languages.items()})

    @property
    def first_timestamp_id(self) -> int:
        return self.generation.no_timestamps_token_id + 1

    @property
    def no_speech_id(self) -> int:
        return self.generation.no_timestamps_token_id - 1

    def language_code(self, given: str) -> str:
        """Takes a code, a name in English or a locale. It is empty if the language is to be detected."""
        if not (name := (given or self.generation.language or "").strip("<|> ").lower()):
            forced_id = dict(self.generation.forced_decoder_ids or ()).get(1)
            return self.code_of(forced_id) if self.language_ids else "en"
        code: str = TO_LANGUAGE_CODE.get(name) or name.replace("_", "-").partition("-")[0]
        if code not in (known := self.language_ids or ["en"]):
            raise RequestError(f"is not one of this model's, which are: {', '.join(sorted(known))}", "language")
        return code

    def code_of(self, token_id: int | None) -> str:
        return next((code for code, own_id in self.language_ids.items() if own_id == token_id), "")

    def task_tokens(self, language: str, task: SpeechTask, timestamps: bool) -> list[int]:
        """What follows the decoder's start token."""
        token_ids = [self.language_ids[language]] if self.language_ids else []
        if token_ids and task in self.generation.task_to_id:
            token_ids.append(self.generation.task_to_id[task])
        return token_ids if timestamps else [*token_ids, self.generation.no_timestamps_token_id]


def language_name(code: str) -> str:
    name: str = LANGUAGES.get(code, code)
    return name


def _read(files: ModelFiles, name: str, kind: type[T]) -> T:
    stored: dict[str, Any] = files.read_json(name)
    try:
        return msgspec.convert(stored, kind)
    except msgspec.ValidationError as error:
        raise StartupError(f"{name}: {blame_field(error)}") from None

"""Builds the scheduler's requests for a window of sound, and describes a speech model to clients."""

from dataclasses import dataclass
from typing import Self

from msgspec.structs import replace

from octavo.protocol import limits
from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import RequestError, StartupError
from octavo.protocol.messages.capacity import Capacity
from octavo.protocol.messages.requests import ModelInfo, Options, Transcribe
from octavo.protocol.messages.sampling import SamplingParams, TimestampRules
from octavo.protocol.messages.sequences import Submit
from octavo.protocol.messages.speech import SpeechInfo, SpeechTask
from octavo.protocol.messages.token_lists import TokenSequences
from octavo.protocol.storage.model_files import ModelFiles
from octavo.protocol.transport import codec
from octavo.services.tokenizer.inputs.processor import InputProcessor
from octavo.services.tokenizer.inputs.submission import cache_scope
from octavo.services.tokenizer.params.beam_search import plan_beam_search
from octavo.services.tokenizer.params.defaults import read_defaults
from octavo.services.tokenizer.params.sampling import build_sampling
from octavo.services.tokenizer.speech.config import FRAMES_PER_POSITION, SpeechConfig
from octavo.services.tokenizer.speech.features import FeatureExtractor
from octavo.services.tokenizer.vocabulary import Vocabulary, load_vocabulary

# It lifts every language above all other tokens, and costs the logits next to no precision.
_LANGUAGE_BIAS = 100.0
# What the start token predicts is one of about a hundred languages, or that there is no speech.
_START_ALTERNATIVES = 128


@dataclass(frozen=True)
class SpeechProcessor(InputProcessor):
    vocabulary: Vocabulary
    abilities: SpeechInfo
    config: SpeechConfig
    extractor: FeatureExtractor

    @classmethod
    def load(cls, settings: Settings, files: ModelFiles, tasks: tuple[SpeechTask, ...]) -> Self:
        if settings.fake_workers or (vocabulary := load_vocabulary(settings, files)) is None:
            raise StartupError("a speech model needs its tokenizer, and workers that are not fake")
        config, defaults = SpeechConfig.read(settings, files), read_defaults(settings, files)
        origin = (files.config_digest(settings.hf_overrides), files.commit)
        return cls(
            settings, vocabulary, defaults, *origin, SpeechInfo(tasks), config, FeatureExtractor(config.features)
        )

    def info(self, capacity: Capacity) -> ModelInfo:
        return replace(super().info(capacity), speech=self.abilities)

    def encode_prompt(self, text: str, capacity: Capacity) -> list[int]:
        """The end of the text, as speech that came before. It takes at most half of the decoder's context."""
        if not (text := text.strip()):
            return []
        if (mark := self.config.generation.prev_sot_token_id) is None:
            raise RequestError("needs a prev_sot_token_id, which the model's generation_config.json lacks", "prompt")
        most = max(capacity.max_length // 2 - 1, 1)
        text = f" {text[-most * limits.PROMPT_CHARS_PER_TOKEN :]}"
        return [mark, *self.vocabulary.control_tokens.encode(text, lambda mask: mask(text))[-most:]]

    def detection(self, options: Options) -> Submit:
        """A request whose one token is the language. It leaves the encoder's output cached for the transcription."""
        sampling = SamplingParams(logit_bias=dict.fromkeys(self.config.language_ids.values(), _LANGUAGE_BIAS))
        return self._submit([self.defaults.start_token_id], 1, 1, sampling, options)

    def transcription(
        self, request: Transcribe, prompt: list[int], language: str, timestamps: bool, capacity: Capacity
    ) -> Submit:
        """A request for any window's tokens. Its scores give the chance of no speech, and the mean log-probability."""
        config, options = self.config, request.options
        model = self.defaults.for_request(options, self.vocabulary.eos_token_id, is_chat=False)
        task_ids = config.task_tokens(language, request.task, timestamps)
        token_ids = [*prompt, model.start_token_id, *task_ids]
        search = plan_beam_search(options, model.options, capacity.slots)
        width = search.width if search else 1
        if (longest := capacity.longest(len(token_ids), width, capacity.audio_positions)) < capacity.max_length:
            reason = f"is {width}, and the KV cache of {capacity.cache_tokens} tokens is too small (--kv-cache-tokens)"
            raise RequestError(reason, "num_beams")
        if (room := longest - len(token_ids)) < 1:
            raise RequestError(f"leaves no room in the context of {longest} tokens (--max-length)", "prompt")
        sampling = build_sampling(options, model, capacity.vocab_size, len(token_ids), [])
        # With nothing after the start token, its alternatives are those of the first token that is generated.
        sampling = replace(sampling, logprobs=limits.TOP_LOGPROBS if not task_ids else None if width > 1 else 0)
        if timestamps:
            initial = config.generation.max_initial_timestamp_index
            count = capacity.vocab_size if initial is None else initial + 1
            banned = sampling.banned_sequences + TokenSequences.singles([config.generation.no_timestamps_token_id])
            rules = TimestampRules(config.first_timestamp_id, count, model.eos_token_ids[0])
            sampling = replace(sampling, timestamps=rules, banned_sequences=banned)
        submit = self._submit(token_ids, width, min(room, model.options.max_new_tokens or room), sampling, options)
        submit.beams, submit.score_prompt = search.rules if search and width > 1 else None, bool(task_ids)
        submit.first_scored, submit.prompt_alternatives = len(prompt) + 1, _START_ALTERNATIVES
        return submit

    def _submit(self, prompt: list[int], seqs: int, tokens: int, sampling: SamplingParams, options: Options) -> Submit:
        submit = Submit(0, codec.pack(prompt), seqs, tokens, sampling, cache_scope(options.cache_salt))
        submit.encoder_width, submit.priority = (
            FRAMES_PER_POSITION * self.config.features.feature_size,
            options.priority,
        )
        return submit

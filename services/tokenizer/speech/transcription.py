"""One file's transcription. Its windows go one after another, since each starts where the last one's speech ended."""

import codecs
import math
import zlib
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from octavo.protocol.messages.capacity import Capacity
from octavo.protocol.messages.requests import Transcribe
from octavo.protocol.messages.sampling import INT64_MAX
from octavo.protocol.messages.sequences import PromptScores, Submit, Tokens
from octavo.protocol.messages.speech import Segment, Transcribed, TranscriptPart
from octavo.services.tokenizer.speech.config import language_name
from octavo.services.tokenizer.speech.features import Recording, Window
from octavo.services.tokenizer.speech.processor import SpeechProcessor
from octavo.services.tokenizer.speech.segments import Span, segment_starts, split_window

# Whisper's own. A window has no speech if the model says so, and its text is also unsure or repeats itself.
_NO_SPEECH_THRESHOLD, _LOGPROB_THRESHOLD, _COMPRESSION_RATIO_THRESHOLD = 0.6, -1.0, 2.4
# For a window whose level is steady, the model's word counts from this chance on, however sure its text is.
_STEADY_NO_SPEECH_THRESHOLD = 0.2
# The windows' worth of a file that one turn scans.
_SCANNED_BLOCKS = 4


@dataclass
class _Output:
    """What the engine has said about the present window."""

    token_ids: list[int] = field(default_factory=list)
    logprob: float = 0.0
    no_speech_prob: float | None = None
    # How many of the tokens have been sent as text.
    sent: int = 0


class Transcription:
    """Call `read` until there is a `window`. Then send each `submit`, feed its events, and call `end_submit`."""

    def __init__(self, request: Transcribe, model: SpeechProcessor, capacity: Capacity) -> None:
        self._request, self._model, self._capacity, self._config = request, model, capacity, model.config
        self._language = self._config.language_code(request.language)
        self._detects = not self._language
        # The last request to the scheduler. Building one now refuses bad options before the file is read.
        self._sent = self._build([], self._language or next(iter(self._config.language_ids)), True)
        self.recording = Recording(Path(request.audio_path), model.extractor)
        self.window: Window | None = None
        self.was_cut = False
        self._prompt: list[int] = []
        self._seek = self._segments = 0
        self._output = _Output()
        self._utf8, self._has_text = codecs.getincrementaldecoder("utf-8")("replace"), False

    @property
    def is_done(self) -> bool:
        return self.recording.is_scanned and self._seek >= self.recording.frames

    @property
    def _has_timestamps(self) -> bool:
        return self._request.timestamps or self.recording.is_long

    def read(self) -> None:
        """Does a bounded share of the decoding. It is slow, so it is for a thread."""
        if not self.recording.is_scanned:
            self.recording.scan(_SCANNED_BLOCKS)
            if not self.recording.is_scanned:
                return
            assert isinstance(self._request.prompt, str)
            self._prompt = self._model.encode_prompt(self._request.prompt, self._capacity)
        if (window := self.recording.window(self._seek)).is_inaudible:
            self._seek += window.frames
        else:
            self.window = window

    def submit(self, own_id: int) -> Submit:
        assert self.window
        if not self._language:
            self._sent = self._model.detection(self._request.options)
        else:
            self._sent = self._build(self._prompt, self._language, self._has_timestamps)
        if self._language and self._detects:  # it goes first, while the encoder's output is still cached
            self._sent.priority = max(self._sent.priority - 1, -INT64_MAX)
        self._output = _Output()
        return replace(self._sent, id=own_id, encoder_input=self.window.features)

    def feed(self, event: Tokens | PromptScores) -> TranscriptPart | None:
        """Returns the text that a stream can be sure of by now."""
        output = self._output
        if isinstance(event, PromptScores):
            self._note_start(event.top_ids[0], event.top_logprobs[0])
            return None
        if event.scores:
            self._note_start(event.scores[0].top_ids, event.scores[0].top_logprobs)
        output.token_ids += event.token_ids
        output.logprob += sum(one.logprob for one in event.scores)
        if event.score is not None and (rules := self._sent.beams):
            output.logprob = event.score * len(output.token_ids) ** rules.length_penalty
        self.was_cut |= event.finish_reason == "length" and bool(self._language)
        if not (self._request.stream and self._language) or self._is_silent(has_bad_text=True):
            return None
        ends = segment_starts(output.token_ids, self._config.first_timestamp_id)
        text = self._take_text(max(ends, default=0) if self._has_timestamps else len(output.token_ids))
        return TranscriptPart(self._request.id, text) if text else None

    def end_submit(self) -> TranscriptPart | None:
        """Returns the window's segments and the rest of its text. After a detection, the window stays."""
        assert self.window
        output, frames = self._output, self.window.frames
        if not self._language:
            self._language = self._config.code_of(output.token_ids[0])
            return None
        avg_logprob, spans = output.logprob / len(output.token_ids), list[Span]()
        is_unsure = avg_logprob < (self._config.generation.logprob_threshold or _LOGPROB_THRESHOLD)
        ratio = _compression_ratio(self._text_bytes(output.token_ids))
        if self._is_silent(is_unsure or ratio > _COMPRESSION_RATIO_THRESHOLD):
            self._language = "" if self._detects else self._language
        else:
            ends = self._sent.sampling.end_token_ids
            token_ids = output.token_ids[:-1] if output.token_ids[-1] in ends else output.token_ids
            spans, self._detects = [Span(token_ids, 0, frames)], False
            if self._has_timestamps:
                spans, frames = split_window(token_ids, self._config.first_timestamp_id, frames)
        text = self._take_text(sum(len(span.token_ids) for span in spans), final=True) if spans else ""
        part = TranscriptPart(self._request.id, text, self._make_segments(spans, avg_logprob, ratio))
        self._seek, self.window = self._seek + frames, None
        return part

    def ending(self) -> Transcribed:
        return Transcribed(self._request.id, self.recording.duration_s, self._language, language_name(self._language))

    def _build(self, prompt: list[int], language: str, timestamps: bool) -> Submit:
        return self._model.transcription(self._request, prompt, language, timestamps, self._capacity)

    def _note_start(self, top_ids: list[int], top_logprobs: list[float]) -> None:
        """The first alternatives that come are the start token's."""
        if self._output.no_speech_prob is None:
            logprobs = dict(zip(top_ids, top_logprobs, strict=True))
            self._output.no_speech_prob = math.exp(logprobs.get(self._config.no_speech_id, -math.inf))

    def _is_silent(self, has_bad_text: bool) -> bool:
        assert self.window
        chance = self._output.no_speech_prob or 0.0
        if self.window.is_steady and chance > _STEADY_NO_SPEECH_THRESHOLD:
            return True
        return has_bad_text and chance > (self._config.generation.no_speech_threshold or _NO_SPEECH_THRESHOLD)

    def _text_bytes(self, token_ids: list[int]) -> bytes:
        end_id = self._model.defaults.eos_token_ids[0]  # special tokens and timestamps come after it
        return b"".join(self._model.vocabulary.token_bytes(one) for one in token_ids if one < end_id)

    def _take_text(self, end: int, final: bool = False) -> str:
        output = self._output
        text, output.sent = self._utf8.decode(self._text_bytes(output.token_ids[output.sent : end]), final), end
        text = text if self._has_text else text.lstrip()
        self._has_text |= bool(text)
        return text

    def _make_segments(self, spans: list[Span], avg_logprob: float, ratio: float) -> list[Segment]:
        segments, no_speech_prob = [], self._output.no_speech_prob or 0.0
        of_window = (self._seek, self._sent.sampling.temperature, avg_logprob, ratio, no_speech_prob)
        for span in spans:
            times_s = (self._config.features.seconds(self._seek + frame) for frame in (span.start, span.end))
            start_s, end_s = (round(min(one, self.recording.duration_s), 3) for one in times_s)
            text = self._text_bytes(span.token_ids).decode(errors="replace")
            segments.append(Segment(self._segments, start_s, end_s, text, span.token_ids, *of_window))
            self._segments += 1
        return segments


def _compression_ratio(text: bytes) -> float:
    return len(text.strip()) / len(zlib.compress(text.strip()))

"""Whisper's log-mel features, of a file of any length, in the memory of about two windows."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from transformers.audio_utils import mel_filter_bank, window_function

from octavo.services.tokenizer.speech.config import FeatureConfig
from octavo.services.tokenizer.speech.decoding import Samples, decode

# [frames, mel bins], each the decimal logarithm of a power.
Frames = NDArray[np.float32]

# Features keep this many powers of ten below the whole file's peak.
_DYNAMIC_RANGE = 8.0
# About 70 dB below a tone at full scale.
_INAUDIBLE = -4.7
# Syllables make the level swing. It is averaged over this many frames, and then varies by less than 4 dB in noise.
_SYLLABLE_FRAMES, _STEADY_SWING = 10, 0.4


class Window(NamedTuple):
    # float32, as the encoder takes them.
    features: bytes
    # How many frames it moves on by if all its speech is transcribed.
    frames: int
    is_inaudible: bool
    # Its level hardly changes, as that of hiss or hum.
    is_steady: bool


class FeatureExtractor:
    """`WhisperFeatureExtractor`, for samples that come a block at a time."""

    def __init__(self, config: FeatureConfig) -> None:
        self.config, bins = config, (1 + config.n_fft // 2, config.feature_size)
        filters = mel_filter_bank(*bins, 0.0, 8000.0, config.sampling_rate, norm="slaney", mel_scale="slaney")
        self._filters, self._taper = filters.astype(np.float32), window_function(config.n_fft).astype(np.float32)

    def frames(self, blocks: Iterator[Samples]) -> Iterator[Frames]:
        """A short file is filled up to one window with silence. Both ends are then mirrored, to centre the frames."""
        config, edge = self.config, self.config.n_fft // 2
        held, total = np.empty(0, np.float32), 0
        is_mirrored = False
        for block in itertools.chain(blocks, [None]):
            more = np.zeros(max(config.window_samples - total, 0), np.float32) if block is None else block
            held, total = np.concatenate([held, more]), total + len(more)
            if len(held) < config.n_fft and block is not None:
                continue
            held = np.pad(held, (edge * (not is_mirrored), edge * (block is None)), "reflect")
            spans = np.lib.stride_tricks.sliding_window_view(held, config.n_fft)[:: config.hop_length]
            held, is_mirrored = held[len(spans) * config.hop_length :], True
            yield self._log_mel(spans[:-1] if block is None else spans)

    def _log_mel(self, spans: Samples) -> Frames:
        spectrum = np.fft.rfft(spans * self._taper)
        power = np.square(spectrum.real) + np.square(spectrum.imag)
        frames: Frames = np.log10(np.maximum(power @ self._filters, np.float32(1e-10)))
        return frames


class Recording:
    """A sound file. Every feature depends on the file's peak, so a long one is read twice: to scan, and in windows."""

    def __init__(self, path: Path, extractor: FeatureExtractor) -> None:
        self._path, self._extractor, self._config = path, extractor, extractor.config
        self.is_scanned = False
        self.frames, self._peak = 0, -np.inf
        self._block_sizes: list[int] = []
        self._blocks = extractor.frames(_measured(self._decode(), self._block_sizes))
        # The frames that have been read and are still needed, and the number of the first.
        self._held, self._held_from = np.empty((0, self._config.feature_size), np.float32), 0

    @property
    def duration_s(self) -> float:
        return sum(self._block_sizes) / self._config.sampling_rate

    @property
    def is_long(self) -> bool:
        return self.frames > self._config.window_frames

    def scan(self, blocks: int) -> None:
        """Scans about as many windows' worth. It raises `RequestError` for a file that cannot be used."""
        for block in itertools.islice(self._blocks, blocks):
            self.frames, self._peak = self.frames + len(block), max(self._peak, float(block.max(initial=-np.inf)))
            self._held, blocks = self._held[:0] if self.is_long else np.concatenate([self._held, block]), blocks - 1
        if blocks:
            self.is_scanned = True
            if self.is_long:
                self._blocks = self._extractor.frames(self._decode())

    def window(self, seek: int) -> Window:
        """The window from that frame on. `seek` must not go back."""
        config = self._config
        end = min(seek + config.window_frames, self.frames)
        while self._held_from + len(self._held) < end:
            self._held = np.concatenate([self._held, next(self._blocks)])
        self._held, self._held_from = self._held[seek - self._held_from :], seek
        own = self._held[: end - seek]
        features = np.zeros((config.window_frames, config.feature_size), np.float32)
        features[: len(own)] = (np.maximum(own, self._peak - _DYNAMIC_RANGE) + 4) / 4
        heard = own[: max(sum(self._block_sizes) // config.hop_length - seek, 0)]
        return Window(features.tobytes(), len(own), heard.max(initial=-np.inf) < _INAUDIBLE, _is_steady(heard))

    def remove(self) -> None:
        """Closes the file and removes it, since its client may have died. For a large one that takes a while."""
        self._blocks = iter(())
        self._path.unlink(missing_ok=True)

    def _decode(self) -> Iterator[Samples]:
        return decode(self._path, self._config.sampling_rate, self._config.window_samples)


def _measured(blocks: Iterator[Samples], sizes: list[int]) -> Iterator[Samples]:
    for block in blocks:
        sizes.append(len(block))
        yield block


def _is_steady(frames: Frames) -> bool:
    """Whether nothing stands out from the usual level. The ends are left out, since a recording may click there."""
    levels = frames.mean(axis=1)[: len(frames) // _SYLLABLE_FRAMES * _SYLLABLE_FRAMES]
    levels = levels.reshape(-1, _SYLLABLE_FRAMES).mean(axis=1)[1:-1]
    return len(levels) < 2 or bool(levels.max() - np.quantile(levels, 0.1) < _STEADY_SWING)

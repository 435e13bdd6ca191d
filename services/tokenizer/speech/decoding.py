"""Decodes a sound file with FFmpeg, a block at a time, to one channel at the model's rate."""

import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from octavo.protocol import limits
from octavo.protocol.errors import RequestError, StartupError

try:
    import av
except ImportError as error:
    raise StartupError(f"a speech model needs PyAV: pip install 'octavo[audio]' ({error})") from None

Samples = NDArray[np.float32]

# Each of these holds its sound itself. Others, such as playlists and `concat`, name further files or URLs to open.
_CONTAINERS = "wav,w64,aiff,au,caf,mp3,aac,amr,flac,ogg,mov,matroska,asf,mpeg"
_NOT_SOUND = "is not a sound file. WAV, MP3, FLAC, Ogg, M4A and WebM are among those that work"
_FULL_SCALE = 1 << 15


def decode(path: Path, rate: int, block_samples: int) -> Iterator[Samples]:
    """Yields the first sound track. As FFmpeg's own program does, it skips a packet that is damaged."""
    total = 0
    with path.open("rb") as file, _open(file) as container:
        if not container.streams.audio:
            raise RequestError("has no sound track", "file")
        try:
            # Joined files may change their rate or their channels on the way.
            for _, frames in itertools.groupby(_frames(container), _layout):
                for block in _resample(_mix_many_channels(frames), rate, block_samples):
                    if (total := total + len(block)) > limits.AUDIO_S * rate:
                        raise RequestError(f"is longer than the limit of {limits.AUDIO_S // 3600} hours", "file")
                    yield block
        except av.FFmpegError as error:
            raise RequestError(f"cannot be decoded after {total / rate:.0f} s: {error.strerror}", "file") from None
    if not total:
        raise RequestError("holds no sound that can be decoded", "file")


def _open(file: BinaryIO) -> Any:
    allowed = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none", "codec_whitelist": _audio_decoders()}
    try:
        return av.open(file, "r", container_options=allowed, metadata_errors="ignore")
    except (av.FFmpegError, OSError):  # a header may make it seek to before the file's start
        raise RequestError(_NOT_SOUND, "file") from None


@functools.cache
def _audio_decoders() -> str:
    """Opening a file decodes a little of every track that it may, and a video's frames can take gigabytes."""
    names = []
    for name in av.codecs_available:
        try:
            codec = av.Codec(name, "r")
        except ValueError:  # it only encodes
            continue
        names += [codec.name] * (codec.type == "audio")
    return ",".join(names)


def _frames(container: Any) -> Iterator[Any]:
    track = container.streams.audio[0]
    if track.codec_context is None:
        raise RequestError("has a sound track in a codec that is not known", "file")
    for packet in container.demux(track):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            continue


def _layout(frame: Any) -> tuple[int, str, str]:
    if not limits.LEAST_SAMPLE_RATE <= frame.sample_rate <= limits.MOST_SAMPLE_RATE:
        bounds = f"{limits.LEAST_SAMPLE_RATE} to {limits.MOST_SAMPLE_RATE}"
        raise RequestError(f"has {frame.sample_rate} samples a second, and must have from {bounds}", "file")
    return frame.sample_rate, frame.format.name, frame.layout.name


def _mix_many_channels(frames: Iterator[Any]) -> Iterator[Any]:
    """FFmpeg mixes by each channel's place in a room. It would drop some microphones' tracks, or refuse them all."""
    interleaver = None
    for frame in frames:
        if (channels := frame.layout.nb_channels) <= 2:
            yield frame
            continue
        interleaver = interleaver or av.AudioResampler(frame.format.packed)
        for packed in interleaver.resample(frame):
            samples = packed.to_ndarray().reshape(1, -1, channels)
            mixed = av.AudioFrame.from_ndarray(samples.mean(axis=2).astype(samples.dtype), packed.format.name, "mono")
            mixed.sample_rate = packed.sample_rate
            yield mixed


def _resample(frames: Iterator[Any], rate: int, block_samples: int) -> Iterator[Samples]:
    """It goes through 16 bits, as Whisper's own code does, so the channels are averaged and no sample is NaN."""
    resampler = av.AudioResampler("s16", "mono", rate, block_samples)
    for frame in itertools.chain(frames, [None]):
        if frame is not None:
            frame.pts = None
        for block in resampler.resample(frame):
            yield block.to_ndarray()[0] / np.float32(_FULL_SCALE)

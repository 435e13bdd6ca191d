"""Decoding sound files, their features, and the formats of a transcript."""

import socket
import subprocess
import sys
import tracemalloc

import av
import numpy as np
import pytest
import transformers

from octavo.protocol import limits
from octavo.protocol.client.speech import Transcript
from octavo.protocol.errors import RequestError
from octavo.protocol.messages.speech import Segment
from octavo.services.serving.openai.speech import as_text
from octavo.services.tokenizer.speech.config import FeatureConfig
from octavo.services.tokenizer.speech.decoding import decode
from octavo.services.tokenizer.speech.features import FeatureExtractor, Recording
from support.speech import RATE, encoded, wav

EXTRACTOR = FeatureExtractor(FeatureConfig())


def tone(seconds=1, rate=RATE):
    return np.sin(np.arange(seconds * rate) * 2 * np.pi * 440 / rate).astype(np.float32) / 2


@pytest.fixture
def samples_of(tmp_path):
    def read(content):
        (tmp_path / "upload").write_bytes(content)
        return np.concatenate(list(decode(tmp_path / "upload", RATE, 5000)))

    return read


def scanned(path):
    recording = Recording(path, EXTRACTOR)
    while not recording.is_scanned:
        recording.scan(2)
    return recording


def assert_is_the_tone(samples, seconds=1):
    assert len(samples) / RATE == pytest.approx(seconds, abs=0.15)
    assert np.abs(np.fft.rfft(samples)).argmax() * RATE / len(samples) == pytest.approx(440, abs=3)
    assert 0.04 < samples.std() < 0.4


@pytest.mark.parametrize(
    ("container", "codec", "rate", "layout"),
    [
        ("wav", "pcm_s24le", 192_000, "stereo"),
        ("wav", "pcm_f32le", 11_025, "7.1"),
        ("wav", "pcm_mulaw", 8000, "mono"),
        ("wav", "pcm_u8", 8000, "quad"),
        ("mp3", "libmp3lame", 44_100, "stereo"),
        ("flac", "flac", 96_000, "5.1"),
        ("ogg", "libopus", 48_000, "7.1"),
        ("ipod", "aac", 22_050, "mono"),
        ("ipod", "alac", 44_100, "stereo"),
        ("webm", "libopus", 48_000, "stereo"),
    ],
)
def test_each_format_is_decoded(samples_of, container, codec, rate, layout):
    assert_is_the_tone(samples_of(encoded(tone(), container, codec, rate, layout)))


@pytest.mark.parametrize("channels", [2, 3, 9, 70])
def test_all_channels_are_averaged(samples_of, channels):
    only_last = np.zeros((RATE, channels), "<i2")
    only_last[:, -1] = tone() * 32768
    samples = samples_of(wav(tone(), channels=channels)[:44] + only_last.tobytes())
    np.testing.assert_allclose(samples, tone() / channels, atol=1e-4)


def test_joined_and_truncated_files_give_what_they_hold(samples_of):
    parts = [encoded(tone(), "mp3", "libmp3lame", *own) for own in ((44_100, "stereo"), (22_050, "mono"))]
    assert len(samples_of(b"".join(parts))) / RATE == pytest.approx(2, abs=0.2)
    for whole in (wav(tone(4)), encoded(tone(4), "mp3", "libmp3lame", 44_100, "mono")):
        assert_is_the_tone(samples_of(whole[: len(whole) // 2]), 2)


def test_a_videos_sound_is_decoded_and_a_silent_film_is_refused(samples_of, tmp_path):
    def film(has_sound):
        with av.open(tmp_path / "film.mp4", "w") as output:
            video = output.add_stream("mpeg4", 10, width=32, height=32)
            audio = output.add_stream("aac", RATE, layout="mono") if has_sound else None
            output.mux([*video.encode(av.VideoFrame(32, 32, "yuv420p")), *video.encode(None)])
            if audio:
                frame = av.AudioFrame.from_ndarray(tone()[None], "flt", "mono")
                frame.sample_rate, frame.pts = RATE, 0
                output.mux([*audio.encode(frame), *audio.encode(None)])
        return (tmp_path / "film.mp4").read_bytes()

    assert_is_the_tone(samples_of(film(True)))
    with pytest.raises(RequestError, match="has no sound track"):
        samples_of(film(False))


def test_an_upload_opens_no_other_file_or_url(samples_of, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.wav").write_bytes(wav(tone()))
    (tmp_path / "list").write_bytes(concat := b"ffconcat version 1.0\nfile other.wav\n")
    with av.open("list") as unguarded:
        assert next(unguarded.decode()).samples
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        targets = ("other.wav", f"http://127.0.0.1:{listener.getsockname()[1]}/other.wav")
        playlists = [f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{one}\n#EXT-X-ENDLIST\n" for one in targets]
        for content in (concat, *map(str.encode, playlists)):
            with pytest.raises(RequestError, match="is not a sound file"):
                samples_of(content)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_limits_are_refused_by_name(samples_of, monkeypatch):
    with pytest.raises(RequestError, match="has 500 samples a second, and must have from 1000 to 768000"):
        samples_of(wav(tone(), rate=500))
    with pytest.raises(RequestError, match="holds no sound"):
        samples_of(wav(tone(0)))
    monkeypatch.setattr(limits, "AUDIO_S", 1)
    assert len(samples_of(wav(tone()))) == RATE
    with pytest.raises(RequestError, match="is longer than the limit"):
        samples_of(wav(tone(2)))


def test_a_damaged_file_is_decoded_or_refused(samples_of):
    random, outcomes = np.random.default_rng(0), set()
    kinds = [("wav", "pcm_s16le"), ("mp3", "libmp3lame"), ("flac", "flac"), ("ogg", "libopus"), ("ipod", "aac")]
    for container, codec in [*kinds, ("webm", "libopus")]:
        whole = np.frombuffer(encoded(tone()[:4000], container, codec, RATE, "stereo"), np.uint8)
        for _ in range(20):
            damaged, reach = whole.copy(), random.choice([60, 600, len(whole)])
            damaged[random.integers(-min(reach, len(whole)), min(reach, len(whole)), 4)] = random.integers(256, size=4)
            try:
                outcomes.add(bool(np.isfinite(samples_of(damaged.tobytes())).all()))
            except RequestError:
                outcomes.add("refused")
    assert outcomes == {True, "refused"}


@pytest.mark.parametrize("count", [1, 12_345, 30 * RATE, 30 * RATE + 170, 60 * RATE, 65 * RATE + 77])
def test_features_equal_transformers(tmp_path, count):
    # The peak comes last, and bounds the features of the windows before it.
    samples = np.round(np.random.default_rng(0).normal(size=count) * np.geomspace(0.1, 5000, count)) / 32768
    (tmp_path / "upload").write_bytes(wav(samples))
    whole = {"truncation": False, "padding": "longest"} if count > 30 * RATE else {}
    [expected] = transformers.WhisperFeatureExtractor()(samples, sampling_rate=RATE, **whole).input_features
    recording = scanned(tmp_path / "upload")
    assert (recording.frames, recording.duration_s) == (expected.shape[1], count / RATE)
    for seek in range(0, recording.frames, 2222):
        own, window = expected.T[seek : seek + 3000], recording.window(seek)
        features = np.frombuffer(window.features, np.float32).reshape(3000, 80)
        np.testing.assert_allclose(features, np.pad(own, ((0, 3000 - len(own)), (0, 0))), atol=2e-4)
        assert window.frames == len(own)


def test_memory_does_not_grow_with_the_length(tmp_path):
    peaks = []
    for minutes in (2, 6):
        (tmp_path / "upload").write_bytes(wav(np.tile(tone(), 60 * minutes)))
        tracemalloc.start()
        recording = scanned(tmp_path / "upload")
        assert sum(recording.window(seek).frames for seek in range(0, recording.frames, 3000)) == 6000 * minutes
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0]


@pytest.mark.parametrize("name", ["srt", "vtt"])
def test_ffmpeg_reads_the_subtitles_whatever_was_said(tmp_path, name):
    said = [(0.0, 1.5, " One --> <b>two\n\n3"), (1.5, 2.0, " "), (3661.02, 3725.0, " Ça va & bien")]
    segments = [Segment(0, *own, [], 0, 0.0, 0.0, 0.0, 0.0) for own in said]
    (path := tmp_path / f"subtitles.{name}").write_text(as_text(Transcript("", segments, 0.0, "", ""), name))
    with av.open(path) as container:
        cues = [(one.pts, one.duration, bytes(one).decode()) for one in container.demux() if one.size]
    texts = ["One -> <b>two 3", "Ça va & bien"] if name == "srt" else ["One --&gt; &lt;b&gt;two 3", "Ça va &amp; bien"]
    assert cues == [(0, 1500, texts[0]), (3_661_020, 63_980, texts[1])]


def test_without_pyav_the_error_names_the_extra():
    program = "import sys; sys.modules['av'] = None; import octavo.services.tokenizer.speech.decoding"
    run = subprocess.run([sys.executable, "-P", "-c", program], capture_output=True, text=True)
    assert "StartupError: a speech model needs PyAV: pip install 'octavo[audio]'" in run.stderr

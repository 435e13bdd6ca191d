"""Synthesised speech, sound files, and what `transformers` hears in them."""

import functools
import io
import shutil
import subprocess
import wave

import av
import numpy as np
import pytest
import torch
import transformers

WHISPER = "openai/whisper-tiny"
RATE = 16_000
SHORT = "The quick brown fox jumps over the lazy dog. Thank you very much for listening."
STORY = (
    "It was a bright morning in the city. The children walked to school, and their parents went to work. "
    "At noon it began to rain, so everyone stayed inside and read books. In the evening the sun came back. "
    "People opened their windows, and the streets were full of music. Nobody wanted to go to sleep. "
    "The next day the weather was cold. We drank hot tea, and talked about the summer that had just ended. "
    "My brother said that he would travel to the mountains. My sister wanted to see the ocean."
)


@functools.cache
def say(text, voice="en-us"):
    """The samples, as floats at the model's rate."""
    if not shutil.which("espeak-ng"):
        pytest.skip("needs espeak-ng, to make speech")
    spoken = subprocess.check_output(["espeak-ng", "-v", voice, "-s", "140", "--stdout", text])
    resampler = av.AudioResampler("s16", "mono", RATE)
    with av.open(io.BytesIO(spoken)) as container:
        blocks = [block for frame in [*container.decode(), None] for block in resampler.resample(frame)]
    return np.concatenate([block.to_ndarray()[0] for block in blocks]) / np.float32(32768)


def wav(samples, rate=RATE, channels=1):
    """Written by Python's own module, with the same samples in every channel."""
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((channels, 2, rate, 0, "NONE", ""))
        writer.writeframes(np.round(samples * 32768).astype("<i2").repeat(channels).tobytes())
    return file.getvalue()


def encoded(samples, container, codec, rate, layout):
    frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
    frame.sample_rate, frame.pts = RATE, 0
    with av.open(file := io.BytesIO(), "w", container) as output:
        stream = output.add_stream(codec, rate, layout=layout)
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


@functools.cache
def oracle():
    model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER, dtype=torch.float32)
    return model, transformers.WhisperProcessor.from_pretrained(WHISPER)


def heard_by_transformers(samples, timestamps=False, task="transcribe", prompt=None, **options):
    """Each segment's tokens, start and end."""
    model, processor = oracle()
    whole = {"truncation": False, "padding": "longest"} if len(samples) > 30 * RATE else {}
    features = processor(samples, sampling_rate=RATE, return_tensors="pt", **whole).input_features
    prompt_ids = prompt and processor.get_prompt_ids(prompt, return_tensors="pt")
    [segments] = model.generate(
        features, task=task, return_timestamps=timestamps, prompt_ids=prompt_ids, return_segments=True, **options
    )["segments"]
    times_s = [[round(min(float(one[key]), len(samples) / RATE), 3) for key in ("start", "end")] for one in segments]
    return [(one["tokens"].tolist(), *own) for one, own in zip(segments, times_s, strict=True)]

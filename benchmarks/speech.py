"""Transcription through HTTP, beside CTranslate2 in this process: the same weights, precision and threads, in turns.

Both start from a WAV file, and are told the language. It needs `ctranslate2` and `espeak-ng`.
"""

import argparse
import contextlib
import itertools
import secrets
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ctranslate2
import numpy as np
import openai
import transformers

import octavo
from octavo.protocol.host import usable_cores
from octavo.services.tokenizer.speech.config import FeatureConfig
from octavo.services.tokenizer.speech.features import FeatureExtractor, Recording

CLIPS, SENTENCES_PER_CLIP = 8, 6
SENTENCES = [
    "It was a bright morning in the city, and the children walked to school.",
    "At noon it began to rain, so everyone stayed inside and read books.",
    "People opened their windows, and the streets were full of music.",
    "We drank hot tea, and talked about the summer that had just ended.",
    "My brother said that he would travel to the mountains next year.",
    "The train was late again, because there was snow on the line.",
    "She bought some bread and a few apples at the market.",
    "Nobody knew why the old house on the hill was empty.",
]
PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]


def make_clips(folder):
    """Each takes about 23 seconds."""
    paths = [folder / f"{number}.wav" for number in range(CLIPS)]
    for number, path in enumerate(paths):
        text = " ".join((SENTENCES * 2)[number : number + SENTENCES_PER_CLIP])
        subprocess.run(["espeak-ng", "-v", "en-us", "-s", "165", "-w", path, text], check=True)
    return paths


def peer(model, folder, precision):
    """It takes all the clips as one batch."""
    if not folder.exists():
        ctranslate2.converters.TransformersConverter(model).convert(str(folder))
    whisper = ctranslate2.models.Whisper(str(folder), compute_type=precision, intra_threads=usable_cores())
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    extractor = FeatureExtractor(FeatureConfig(feature_size=whisper.n_mels))

    def features(path):
        (recording := Recording(path, extractor)).scan(4)
        return np.frombuffer(recording.window(0).features, np.float32).reshape(-1, whisper.n_mels).T

    def transcribe(paths, beams):
        batch = np.ascontiguousarray([features(path) for path in paths])
        results = whisper.generate(ctranslate2.StorageView.from_array(batch), [PROMPT] * len(paths), beam_size=beams)
        return [tokenizer.decode(one.sequences_ids[0], skip_special_tokens=True).strip() for one in results]

    return transcribe


@contextlib.contextmanager
def ours(model, precision):
    settings = {"quantize": "int8"} if precision == "int8" else {"dtype": "float32"}
    with octavo.serve(model, port=0, device="cpu", log_level="warning", **settings) as server:
        create = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", timeout=3600).audio.transcriptions.create

        def one(path, beams):
            more = {"num_beams": beams, "cache_salt": secrets.token_hex(8)}  # so that every clip is encoded anew
            return create(model=model, file=path, language="en", extra_body=more).text

        with ThreadPoolExecutor(CLIPS) as threads:
            yield lambda paths, beams: list(threads.map(one, paths, itertools.repeat(beams)))


def compare(transcribers, paths, beams, repeats):
    """Returns the cells of a row of the table."""
    times_s, texts = [[], []], [[], []]
    for _, (side, transcribe) in itertools.product(range(repeats), enumerate(transcribers)):
        began_s = time.perf_counter()
        texts[side] = transcribe(paths, beams)
        times_s[side].append(time.perf_counter() - began_s)
    ratios = [theirs / own for theirs, own in zip(*times_s, strict=True)]
    ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
    words = " / ".join(str(len(" ".join(own).split())) for own in texts)
    same = sum(theirs == own for theirs, own in zip(*texts, strict=True))
    return len(paths), beams, *(f"{statistics.median(own):.2f}" for own in times_s), ratio, words, same


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai/whisper-base")
    parser.add_argument("--precision", nargs="+", default=["float32", "int8"], choices=["float32", "int8"])
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    print("| Precision | Clips | Beams | CTranslate2, s | Octavo, s | Octavo's speed, times | Words | Same texts |")
    print("|---" * 8 + "|")
    with tempfile.TemporaryDirectory() as folder:
        paths = make_clips(Path(folder))
        for precision in arguments.precision:
            theirs = peer(arguments.model, Path(folder, "converted"), precision)
            with ours(arguments.model, precision) as own:
                compare((theirs, own), paths[:1], 2, 1)
                for count, beams in itertools.product((1, CLIPS), (1, 5)):
                    cells = compare((theirs, own), paths[:count], beams, arguments.repeats)
                    print("|", " | ".join(map(str, (precision, *cells))), "|", flush=True)


if __name__ == "__main__":
    main()

"""Embeddings through HTTP, beside `sentence-transformers` and ONNX Runtime in this process, in float32 and in turns.

Each peer sorts the texts by length, and gets the batch size that is quickest for it. It needs `onnxruntime`.
"""

import argparse
import base64
import contextlib
import random
import statistics
import time
from functools import partial
from pathlib import Path

import huggingface_hub
import numpy as np
import onnxruntime
import openai
import psutil
import torch
from sentence_transformers import SentenceTransformer

import octavo
from octavo.protocol.host import usable_cores

MODEL, ONNX_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
FEWEST_TOKENS, MOST_TOKENS = 10, 250
BATCH_SIZES, TRIAL_TEXTS = (1, 4, 8, 32), 64


def make_texts(tokenizer, count):
    """Passages of the manual, whose lengths with special tokens are spread evenly over the range."""
    manual = " ".join(path.read_text() for path in sorted((Path(__file__).parents[1] / "docs").glob("*.md")))
    words = [word for word in manual.split() if word.isalpha() and len(tokenizer.tokenize(word)) == 1]
    generator = random.Random(0)
    starts = (generator.randrange(len(words) - MOST_TOKENS) for _ in range(count))
    return [" ".join(words[at : at + generator.randint(FEWEST_TOKENS, MOST_TOKENS) - 2]) for at in starts]


def onnx_embedder(tokenizer):
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_cores()
    session = onnxruntime.InferenceSession(huggingface_hub.hf_hub_download(ONNX_MODEL, "onnx/model.onnx"), options)

    def embed(texts, batch_size):
        order, parts = np.argsort([len(text.split()) for text in texts]), []
        for start in range(0, len(texts), batch_size):
            batch = tokenizer(
                [texts[at] for at in order[start : start + batch_size]], padding=True, return_tensors="np"
            )
            sums = (batch["attention_mask"][:, None].astype(np.float32) @ session.run(None, dict(batch))[0])[:, 0]
            parts.append(sums / np.linalg.norm(sums, axis=1, keepdims=True))
        return np.concatenate(parts)[np.argsort(order)]

    return embed


@contextlib.contextmanager
def our_embedder(**settings):
    with octavo.serve(MODEL, port=0, device="cpu", log_level="warning", **settings) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", timeout=3600)

        def embed(texts):
            reply = client.embeddings.create(model=MODEL, input=texts, encoding_format="base64")
            return np.array([np.frombuffer(base64.b64decode(one.embedding), "<f4") for one in reply.data])

        yield embed, [actor["pid"] for actor in server.status()["actors"]]


def timed(embed, texts, pids):
    """Returns the time that passed, the processor time here and in those processes, and the vectors."""

    def clocks():
        others_s = sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids)
        return np.array([time.perf_counter(), time.process_time() + others_s])

    began = clocks()
    vectors = embed(texts)
    return *(clocks() - began), vectors


def at_its_best(name, embed, texts):
    # Neighbours in length, so that the trial pads as little as the whole run does.
    trial = sorted(texts, key=len)[max(len(texts) - TRIAL_TEXTS, 0) // 2 :][:TRIAL_TEXTS]
    embed(trial[:8], batch_size=8)
    best = min(BATCH_SIZES, key=lambda size: timed(partial(embed, batch_size=size), trial, [])[0])
    return f"{name}, in batches of {best}", (partial(embed, batch_size=best), [])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(usable_cores())
    model = SentenceTransformer(MODEL, device="cpu")
    texts = make_texts(model.tokenizer, arguments.texts)
    peers = {"sentence-transformers": model.encode, "ONNX Runtime": onnx_embedder(model.tokenizer)}
    embedders = dict(at_its_best(name, embed, texts) for name, embed in peers.items())
    with our_embedder() as embedders["Octavo"], our_embedder(quantize="int8") as embedders["Octavo, int8"]:
        runs = {name: [] for name in embedders}
        for _ in range(arguments.repeats):
            for name, (embed, pids) in embedders.items():
                runs[name].append(timed(embed, texts, pids))
    print("| | Texts/s | Processor time, s | Octavo's speed, times this | Cosine with the first: mean, least |")
    print("|---|---|---|---|---|")
    expected = next(iter(runs.values()))[0][2]
    for name, own in runs.items():
        elapsed_s, processor_s = (statistics.median(run[place] for run in own) for place in (0, 1))
        ratios = [run[0] / ours[0] for run, ours in zip(own, runs["Octavo"], strict=True)]
        ratio, cosines = (
            f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})",
            (own[0][2] * expected).sum(1),
        )
        similarity = f"{cosines.mean():.6f}, {cosines.min():.6f}"
        print(f"| {name} | {len(texts) / elapsed_s:.1f} | {processor_s:.1f} | {ratio} | {similarity} |")


if __name__ == "__main__":
    main()

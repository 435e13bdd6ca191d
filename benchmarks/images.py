"""SmolVLM's time to the first token for a photo, through HTTP, beside `transformers` in this process, in turns.

Both start from the bytes of a JPEG file that neither has seen. Octavo is then asked a second question about it. Another
stream runs beside one more photo, to show the longest that it is held up.
"""

import argparse
import base64
import io
import itertools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import torch
import transformers
from PIL import Image

import octavo
from octavo.protocol.host import usable_cores

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTIONS = ("Describe this image.", "Which colours does it have?")


def photo(seed, width, height):
    colours, file = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8), io.BytesIO()
    Image.fromarray(colours).resize((width, height), Image.Resampling.BICUBIC).save(file, "JPEG")
    return file.getvalue()


class Peer:
    def __init__(self, dtype):
        self._processor = transformers.AutoProcessor.from_pretrained(MODEL)
        self._model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=getattr(torch, dtype))

    def first_token(self, content, question, **processor_kwargs):
        parts = [{"type": "image", "image": Image.open(io.BytesIO(content))}, {"type": "text", "text": question}]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        chat = [{"role": "user", "content": parts}]
        inputs = self._processor.apply_chat_template(chat, **options, processor_kwargs=processor_kwargs)
        return int(self._model.generate(**inputs, do_sample=False, max_new_tokens=1)[0, -1])


def first_token(client, content, question, detail="auto"):
    url = f"data:image/jpeg;base64,{base64.b64encode(content).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url, "detail": detail}}, {"type": "text", "text": question}]
    options = {"max_tokens": 1, "temperature": 0, "extra_body": {"return_token_ids": True}}
    reply = client.chat.completions.create(model=MODEL, messages=[{"role": "user", "content": parts}], **options)
    return reply.choices[0].token_ids[0]


def timed(function, *arguments):
    began_s = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - began_s, result


def longest_gap_s(client, content):
    options = {"max_tokens": 4000, "stream": True, "extra_body": {"ignore_eos": True}}
    chunks = client.chat.completions.create(model=MODEL, messages=[{"role": "user", "content": "Count."}], **options)
    with chunks, ThreadPoolExecutor(1) as pool:
        next(chunks)
        answer, times_s = pool.submit(first_token, client, content, QUESTIONS[0]), []
        for _ in chunks:
            times_s.append(time.perf_counter())
            if answer.done():
                break
        answer.result()
    return max(later - earlier for earlier, later in itertools.pairwise(times_s))


def summary(values):
    return f"{statistics.median(values):.2f} ({min(values):.2f}-{max(values):.2f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, nargs=2, default=(1600, 1200), metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(usable_cores())
    runs = []
    with octavo.serve(MODEL, port=0, device="cpu", dtype=arguments.dtype, log_level="warning") as server:
        peer = Peer(arguments.dtype)
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", timeout=3600)
        peer.first_token(photo(0, 64, 64), QUESTIONS[0], do_image_splitting=False)
        first_token(client, photo(0, 64, 64), QUESTIONS[0], "low")
        for seed in range(1, arguments.repeats + 1):
            content = photo(seed, *arguments.size)
            peer_s, expected = timed(peer.first_token, content, QUESTIONS[0])
            (first_s, token), (second_s, _) = (timed(first_token, client, content, one) for one in QUESTIONS)
            runs.append((peer_s, first_s, peer_s / first_s, second_s, first_s / second_s, token == expected))
        gap_s = longest_gap_s(client, photo(0, *arguments.size))
    *columns, agreements = zip(*runs, strict=True)
    names = (
        "transformers, s",
        "Octavo, s",
        "Speed, times transformers",
        "Second question, s",
        "Speed, times the first",
    )
    for name, values in zip(names, columns, strict=True):
        print(f"{name}: {summary(values)}")
    print(f"First tokens that agree: {sum(agreements)} of {len(runs)}")
    print(f"Longest gap in another stream, s: {gap_s:.2f}")


if __name__ == "__main__":
    main()

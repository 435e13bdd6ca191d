"""Answers a question about Octavo from its manual, with an embedder, a reranker and a chat model on one port.

Usage: python ask_the_manual.py URL QUESTION [PAGE ...]. It reads every page unless some are named, and needs `openai`.
"""

import os
import sys
from pathlib import Path

import numpy as np
from openai import OpenAI

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
WRITER = "HuggingFaceTB/SmolLM2-135M-Instruct"

url, question, *named = sys.argv[1:]
client = OpenAI(base_url=f"{url}/v1", api_key=os.environ.get("OCTAVO_API_KEY", "none"))
pages = [Path(name) for name in named] or sorted(Path(__file__).resolve().parents[1].rglob("*.md"))

# A passage is a paragraph, an item of a list or a row of a table.
passages = []
for page in pages:
    text = page.read_text(encoding="utf-8").replace("\n- ", "\n\n").replace("\n|", "\n\n|")
    passages += [(page.name, " ".join(part.split())) for part in text.split("\n\n") if len(part.split()) > 5]

# Embeddings find likely passages cheaply. A real application would store those of the passages.
texts = [question, *(text for _, text in passages)]
reply = client.embeddings.create(model=EMBEDDER, input=texts, extra_body={"truncate_prompt_tokens": -1})
asked, *vectors = np.array([one.embedding for one in reply.data])
likely = [passages[index] for index in np.argsort(-(vectors @ asked))[:10]]

# The reranker reads each of them together with the question, which is slower and more exact.
body = {"model": RERANKER, "query": question, "documents": [text for _, text in likely], "top_n": 1}
[best] = client.post("/rerank", body=body, cast_to=object)["results"]
source, passage = likely[best["index"]]
print(f"From {source}: {passage}\n")

prompt = f"{passage}\n\nAnswer from the text above, in one sentence. {question}"
messages = [{"role": "user", "content": prompt}]
for chunk in client.chat.completions.create(model=WRITER, messages=messages, temperature=0, max_tokens=60, stream=True):
    print(chunk.choices[0].delta.content or "", end="", flush=True)
print()

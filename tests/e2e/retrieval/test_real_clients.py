"""Real clients and the manual's example, on one port with three real models. `transformers` is the oracle."""

import asyncio
import re
import shlex
import subprocess
import sys
from pathlib import Path

import cohere
import numpy as np
import openai
import pytest
import torch
import transformers
from huggingface_hub import InferenceClient
from langchain_openai import OpenAIEmbeddings

import octavo
from support.models import SMOL
from support.pooling import MINILM, MS_MARCO
from support.servers import Server

EXAMPLES = Path(__file__).parents[3] / "docs" / "examples"
QUERY = "What is the capital of France?"
TEXTS = ["Bananas are yellow.", "Paris is the capital of France.", "Zürich liegt am See. 東京"]
LONG = "A long text. " * 200


@pytest.fixture(scope="module")
def server():
    with pytest.MonkeyPatch.context() as patch, Server(SMOL, MINILM, MS_MARCO) as server:
        patch.setenv("LANGSMITH_TRACING", "false")
        yield server.ready()
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def vectors():
    """The embeddings of `TEXTS`, `QUERY` and the part of `LONG` that fits."""
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(MINILM),
        transformers.AutoModel.from_pretrained(MINILM),
    )
    encoded = [tokenizer(text, truncation=True, max_length=256, return_tensors="pt") for text in (*TEXTS, QUERY, LONG)]
    with torch.no_grad():
        return torch.nn.functional.normalize(torch.cat([model(**one)[0].mean(1) for one in encoded])).numpy()


@pytest.fixture(scope="module")
def logits():
    tokenizer = transformers.AutoTokenizer.from_pretrained(MS_MARCO)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MS_MARCO)
    with torch.no_grad():
        return model(**tokenizer([QUERY] * 3, TEXTS, padding=True, return_tensors="pt")).logits[:, 0].numpy()


def assert_close(found, expected):
    np.testing.assert_allclose(np.array(found), expected, atol=1e-4)


def test_openai(server, vectors):
    create, ids = server.openai.embeddings.create, transformers.AutoTokenizer.from_pretrained(MINILM)(TEXTS).input_ids
    for given in ({"input": TEXTS}, {"input": TEXTS, "encoding_format": "float"}, {"input": ids}):
        reply = create(model=MINILM, **given)
        assert_close([one.embedding for one in reply.data], vectors[:3])
        assert (reply.model, reply.usage.total_tokens) == (MINILM, sum(map(len, ids)))
    [short] = create(model=MINILM, input=QUERY, dimensions=64).data
    assert_close(short.embedding, vectors[3, :64] / np.linalg.norm(vectors[3, :64]))
    with pytest.raises(openai.BadRequestError, match=r"input\[1\]: has 802 tokens, and the limit is 256"):
        create(model=MINILM, input=[QUERY, LONG])
    with pytest.raises(openai.BadRequestError, match=r"cannot embed\. It can only generate text"):
        create(model=SMOL, input=QUERY)
    with pytest.raises(openai.BadRequestError, match=r"cannot generate text\. It can only embed"):
        server.openai.chat.completions.create(model=MINILM, messages=[{"role": "user", "content": QUERY}])


def test_cohere(server, vectors, logits):
    first, second = (kind("unused", base_url=server.url) for kind in (cohere.Client, cohere.ClientV2))
    order = np.argsort(-logits).tolist()
    ranked = second.rerank(model=MS_MARCO, query=QUERY, documents=TEXTS, top_n=2, max_tokens_per_doc=4096).results
    assert [one.index for one in ranked] == order[:2]
    assert_close([one.relevance_score for one in ranked], logits[order[:2]])
    ranked = first.rerank(query=QUERY, documents=[{"text": text} for text in (*TEXTS, LONG * 2)], return_documents=True)
    assert (len(ranked.results), ranked.results[0].document.text) == (4, TEXTS[1])
    assert_close(first.embed(texts=[*TEXTS, QUERY, LONG]).embeddings, vectors)
    assert_close(second.embed(model=MINILM, texts=TEXTS, input_type="search_document").embeddings.float_, vectors[:3])
    with pytest.raises(cohere.BadRequestError) as refused:
        second.embed(model=MINILM, texts=[LONG], input_type="search_query", truncate="NONE")
    assert refused.value.body["message"].startswith("texts[0]: has 802 tokens")


def test_langchain(server, vectors):
    given = {"model": MINILM, "base_url": f"{server.url}/v1", "api_key": "unused"}
    embeddings = OpenAIEmbeddings(**given, check_embedding_ctx_length=False)
    assert_close([*embeddings.embed_documents(TEXTS), asyncio.run(embeddings.aembed_query(QUERY))], vectors[:4])


def test_langchains_default_of_sending_another_tokenizers_ids_is_refused(server, monkeypatch):
    import tiktoken

    # tiktoken would download OpenAI's vocabulary. These ids, like most of its own, are in the model's range.
    ranks = {bytes([byte]): 1000 + byte for byte in range(256)}
    encoding = tiktoken.Encoding("bytes", pat_str=r".", mergeable_ranks=ranks, special_tokens={})
    monkeypatch.setattr(tiktoken, "get_encoding", lambda name: encoding)
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        OpenAIEmbeddings(model=MINILM, base_url=f"{server.url}/v1", api_key="unused").embed_query(QUERY)


def test_inference_client(server, vectors):
    client = InferenceClient(server.url, token="unused")
    assert_close(client.feature_extraction([*TEXTS, QUERY, LONG]), vectors)
    assert_close(client.feature_extraction(QUERY, model=f"{server.url}/embed", truncate=False), vectors[3:4])
    assert_close(client.sentence_similarity(QUERY, TEXTS), vectors[:3] @ vectors[3])
    [label] = client.text_classification(QUERY)
    assert label.label == "LABEL_0"
    assert 0 < label.score < 1
    assert "Paris" in client.text_generation("The capital of France is", max_new_tokens=3)


def test_the_sdk(server, vectors, logits):
    with octavo.connect(server.name, MINILM) as embedder, octavo.connect(server.name, MS_MARCO) as reranker:
        assert_close(embedder.embed([*TEXTS, QUERY, LONG], truncate_prompt_tokens=-1), vectors)
        assert_close([one.score for one in reranker.rerank(QUERY, TEXTS)], np.sort(logits)[::-1])
        assert_close([one.score for one in reranker.classify([(QUERY, text) for text in TEXTS])], logits)


def test_the_example_answers_from_the_manual(server):
    [line] = re.findall(r"python (ask_the_manual\.py .*)", (EXAMPLES / "README.md").read_text())
    arguments = shlex.split(line.replace("http://127.0.0.1:8000", server.url))
    printed = subprocess.run([sys.executable, *arguments], cwd=EXAMPLES, stdout=subprocess.PIPE, text=True).stdout
    source, answer = printed.split("\n\n", 1)
    assert re.match(r"From batch\.md: .*the same command resumes it", source)
    assert "the same command" in answer

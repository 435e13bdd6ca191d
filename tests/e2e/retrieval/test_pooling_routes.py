"""Pooling's routes, SDK methods and batch files. The workers are fake, so each row is a hash of its input's tokens."""

import asyncio
import base64
import csv
import json
import re
from pathlib import Path

import numpy as np
import pytest

import octavo
from octavo.protocol import limits
from octavo.protocol.errors import OctavoError
from octavo.services.batch.resume import Journal
from octavo.services.cli.app import app
from support.pooling import save_checkpoint, write_json
from support.servers import wait_until
from support.several_models import SeveralModels, save_bare

pytestmark = pytest.mark.quick
TEXTS, LONG, LABELS = ["one", "twö", "=3"], "abc" * 50, ["bad", "fair", "good"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pooling")
    embedder = save_checkpoint(folder / "embedder")
    modules = [("Transformer", ""), ("Pooling", "1_Pooling")]
    write_json(embedder, "modules.json", [{"type": f"sentence_transformers.models.{n}", "path": p} for n, p in modules])
    write_json(embedder, "1_Pooling/config.json", {"pooling_mode_mean_tokens": True})
    write_json(embedder, "config_sentence_transformers.json", {"prompts": {"query": "q: ", "passage": "p: "}})
    head = "ForSequenceClassification"
    models = {
        "writer": save_bare(folder / "writer"),
        "embedder": embedder,
        "reranker": save_checkpoint(folder / "reranker", head=head, num_labels=1),
        "labeller": save_checkpoint(folder / "labeller", head=head, id2label=dict(enumerate(LABELS))),
    }
    tables = {name: {"model": path} for name, path in models.items()}
    tables["reranker"] |= {"fake_step_ms": 20, "max_sequences": 1}  # so that a long request can be aborted
    with SeveralModels(folder, tables, "--fake-workers") as server:
        yield server.ready()
        assert "Traceback" not in server.log


def post(server, path, **body):
    status, reply = server.call(path, body)
    assert status == 200, reply
    return reply


def embed(server, inputs, **body):
    return [one["embedding"] for one in post(server, "/v1/embeddings", input=inputs, **body)["data"]]


def score(server, query, documents, **body):
    return [one["score"] for one in post(server, "/score", queries=query, documents=documents, **body)["data"]]


def probabilities(server, inputs, **body):
    return [one["probs"] for one in post(server, "/classify", input=inputs, **body)["data"]]


def test_every_api_gives_the_same_embeddings(server):
    plain, unit = embed(server, TEXTS), embed(server, TEXTS, normalize=True)
    assert len({*map(tuple, plain)}) == 3
    assert np.linalg.norm(unit, axis=1) == pytest.approx([1] * 3)
    assert unit == embed(server, TEXTS, use_activation=True) == post(server, "/embed", inputs=TEXTS)
    assert unit == post(server, "/", inputs=TEXTS) == post(server, "/?model=embedder", inputs=TEXTS, parameters={})
    assert plain == post(server, "/embed", inputs=TEXTS, normalize=False)
    assert plain == post(server, "/v1/embed", texts=TEXTS)["embeddings"]
    packed = embed(server, TEXTS, encoding_format="base64", normalize=True)
    assert b"".join(map(base64.b64decode, packed)) == np.array(unit, "<f4").tobytes()
    both = post(server, "/v2/embed", texts=TEXTS, embedding_types=["base64", "float"])["embeddings"]
    assert both == {"base64": embed(server, TEXTS, encoding_format="base64"), "float": plain}
    cosines = post(server, "/similarity", inputs={"source_sentence": TEXTS[0], "sentences": TEXTS})
    assert cosines == pytest.approx(np.array(unit) @ unit[0], abs=1e-6)
    with octavo.connect(server.name, "embedder") as client:
        assert client.embed(np.array(TEXTS)).tobytes() == np.array(plain, np.float32).tobytes()
        assert (client.embed("one", dimensions=5).shape, client.embed([]).shape) == ((1, 5), (0, 32))


def test_prompts_are_chosen_by_name_or_by_type(server):
    for kind, name, prompt in (("search_query", "query", "q: "), ("search_document", "passage", "p: ")):
        expected = embed(server, f"{prompt}a")
        assert embed(server, "a", prompt_name=name) == embed(server, "a", instruction=prompt) == expected
        assert post(server, "/v1/embed", texts=["a"], input_type=kind)["embeddings"] == expected
    assert post(server, "/v1/embed", texts=["a"], input_type="clustering")["embeddings"] == embed(server, "a")


def test_each_api_has_its_default_for_truncation(server):
    start, end = (embed(server, text) for text in (LONG[:94], LONG[-94:]))
    assert embed(server, LONG, truncate_prompt_tokens=-1) == start != end
    assert embed(server, LONG, truncate_prompt_tokens=96, truncation_side="left") == end
    assert post(server, "/embed", inputs=LONG, normalize=False) == start
    assert post(server, "/embed", inputs=LONG, normalize=False, truncation_direction="Left") == end
    assert post(server, "/v1/embed", texts=[LONG])["embeddings"] == start
    assert post(server, "/v1/embed", texts=[LONG], truncate="START")["embeddings"] == end
    assert post(server, "/v1/embed", texts=[LONG], max_tokens=5)["embeddings"] == embed(server, "abc")
    [cut] = score(server, "q", LONG[:92])
    assert post(server, "/v2/rerank", query="q", documents=[LONG])["results"][0]["relevance_score"] == cut
    assert post(server, "/rerank", query="q", texts=[LONG])[0]["score"] == cut
    assert score(server, "query", LONG, max_tokens_per_query=1, max_tokens_per_doc=3) == score(server, "q", "abc")


def test_every_api_gives_the_same_scores(server):
    scores, logits = score(server, "q", TEXTS), score(server, "q", TEXTS, use_activation=False)
    assert scores == pytest.approx(1 / (1 + np.exp(-np.array(logits))))
    assert [one["score"] for one in post(server, "/v1/score", text_1=["q"] * 3, text_2=TEXTS)["data"]] == scores
    order = np.argsort(scores)[::-1].tolist()
    for path in ("/rerank", "/v1/rerank", "/v2/rerank"):
        reply = post(server, path, query="q", documents=TEXTS, top_n=2)
        expected = [{"index": at, "relevance_score": scores[at], "document": {"text": TEXTS[at]}} for at in order]
        assert (reply["results"], reply["model"], reply["usage"]["total_tokens"]) == (expected[:2], "reranker", 21)
    assert "document" not in post(server, "/rerank", query="q", documents=["a"], return_documents=False)["results"][0]
    assert post(server, "/rerank", query="q", texts=TEXTS) == [{"index": at, "score": scores[at]} for at in order]
    raw = post(server, "/", query="q", texts=TEXTS, raw_scores=True, return_text=True)
    assert raw == [{"index": at, "score": logits[at], "text": TEXTS[at]} for at in order]

    async def rerank():
        async with await octavo.connect_async(server.name, "reranker") as client:
            return await client.rerank("q", TEXTS, top_n=2)

    assert asyncio.run(rerank()) == [octavo.Ranking(at, pytest.approx(scores[at]), TEXTS[at]) for at in order[:2]]


def test_every_api_gives_the_same_labels(server):
    def listed(row):
        return [{"score": pytest.approx(row[at]), "label": LABELS[at]} for at in np.argsort(row)[::-1]]

    rows, [logits] = probabilities(server, TEXTS), probabilities(server, "one", use_activation=False)
    best = [LABELS[np.argmax(row)] for row in rows]
    assert [one["label"] for one in post(server, "/classify", input=TEXTS)["data"]] == best
    assert post(server, "/?model=reranker", inputs="one")[0]["label"] == "LABEL_0"
    assert post(server, "/predict", inputs="one") == listed(rows[0])
    assert post(server, "/predict", inputs="one", raw_scores=True) == listed(logits)
    pair = post(server, "/predict", inputs=["one", "two"])
    assert post(server, "/predict", inputs=[["one"], ["one", "two"]]) == [listed(rows[0]), pair]
    for function, row in (("softmax", rows[0]), ("sigmoid", 1 / (1 + np.exp(-np.array(logits)))), ("none", logits)):
        parameters = {"function_to_apply": function, "top_k": 2}
        assert post(server, "/", inputs="one", parameters=parameters) == [listed(row)[:2]]
    with octavo.connect(server.name, "labeller") as client:
        found = client.classify([*TEXTS, ("one", "two")])
    assert [one.label for one in found] == [*best, pair[0]["label"]]
    assert found[0].score == pytest.approx(max(rows[0]))
    assert found[0].scores == pytest.approx(dict(zip(LABELS, rows[0], strict=True)))


def test_teis_tokens_and_info(server):
    [tokens] = post(server, "/tokenize?model=embedder", inputs="a", prompt_name="query")
    assert [one["text"] for one in tokens] == ["<s>", *"q: a", "</s>"]
    assert [(one["special"], one["start"]) for one in tokens[:2]] == [(True, None), (False, 0)]
    ids = [one["id"] for one in tokens]
    assert post(server, "/decode", ids=ids) == ["q: a"]
    assert post(server, "/decode", ids=[ids, ids], skip_special_tokens=False) == ["<s>q: a</s>"] * 2
    assert embed(server, ids) == embed(server, "q: a") == embed(server, [ids])
    assert embed(server, ids[1:-1], add_special_tokens=False) == embed(server, "q: a", add_special_tokens=False)
    types = [server.call(f"/info?model={name}")[1]["model_type"] for name in ("embedder", "labeller", "reranker")]
    assert [[*one] for one in types] == [["embedding"], ["classifier"], ["reranker"]]
    assert (types[0]["embedding"]["pooling"], types[1]["classifier"]["id2label"]["2"]) == ("mean", "good")


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/v1/embeddings", {"input": ["a", LONG]}, 400, r"input\[1\]: has 152 tokens.* 96 .*truncate_prompt_tokens"),
        ("/v1/embeddings", {"input": []}, 400, "input: has 0 inputs"),
        ("/v1/embeddings", {"input": [{"text": "a"}]}, 400, "input: must be a string"),
        ("/v1/embeddings", {"input": [[0, 9, 2], [9, 9]]}, 400, r"input\[1\]: lacks the model's special tokens"),
        ("/v1/embeddings", {"input": [0, 2**40, 2]}, 400, r"input\[0\]: .*vocabulary"),
        ("/v1/embeddings", {"input": "a", "dimensions": 33}, 400, "dimensions: must be from 1 to 32"),
        ("/v1/embeddings", {"input": "a", "embed_dtype": "float16"}, 400, "embed_dtype: is not supported"),
        ("/v1/embeddings", {"messages": []}, 400, "messages: is not a field"),
        ("/v1/embeddings", {"input": "a", "model": "reranker"}, 400, "model: 'reranker' cannot embed. It can only sc"),
        ("/v1/embeddings", {"input": "a", "model": "other"}, 404, "model: 'other' is not served"),
        ("/v1/embeddings?model=a", {"input": "a", "model": "b"}, 400, "model: differs"),
        ("/classify", {"input": "a", "model": "writer"}, 400, "model: 'writer' cannot classify. It can only generate"),
        ("/score", {"text_1": "q", "text_2": ["a", LONG]}, 400, r"text_2\[1\]: has 154 tokens"),
        ("/score", {"queries": ["a", "b"], "items": TEXTS}, 400, "queries: has 2 texts.*as many as items"),
        ("/score", {"queries": "a", "text_1": "b", "documents": "c"}, 400, "give exactly one of queries"),
        ("/score", {"queries": "a", "documents": "c", "max_tokens_per_doc": -1}, 400, "max_tokens_per_doc: must be"),
        ("/v2/rerank", {"query": "q", "documents": [LONG], "truncate": False}, 400, r"documents\[0\]: has 154 tokens"),
        ("/v1/rerank", {"query": "q", "documents": [{"title": "a"}]}, 400, r"documents\[0\]: must be a string"),
        ("/rerank", {"query": "q", "documents": ["a"], "rank_fields": ["title"]}, 400, "rank_fields: is not supp"),
        ("/v2/embed", {"texts": ["a"], "embedding_types": ["int8"]}, 400, r"embedding_types\[0\]: .*int8"),
        ("/rerank", {"query": "q", "texts": ["a", LONG], "truncate": False}, 422, r"texts\[1\]: has 154 tokens"),
        ("/embed", {"inputs": LONG, "truncate": False}, 422, r"inputs\[0\]: has 152 .*Without `truncate: false`"),
        ("/embed", {"inputs": "a", "prompt_name": "other"}, 422, "prompt_name: is not one of"),
        ("/embed?model=labeller", {"inputs": "a"}, 400, "model: 'labeller' cannot embed. It can only classify"),
        ("/", {"inputs": "a", "pooling": "cls"}, 422, "pooling: is not a field"),
        ("/predict", {"inputs": TEXTS}, 422, "inputs: must be a string, a pair"),
        ("/decode", {"ids": "a"}, 422, "ids: must be a list"),
    ],
)
def test_a_bad_request_is_refused_in_its_apis_shape(server, path, body, status, message):
    found, reply = server.call(path, body)
    if status == 422 or path.startswith("/embed"):
        assert reply["error_type"] == "Validation"
        said = reply["error"]
    else:
        said = reply["error"]["message"]
        assert reply.get("message") == (said if re.search("rerank|embed$", path) else None)
    assert (found, bool(re.match(message, said))) == (status, True), reply


def test_generating_with_a_model_that_cannot_is_a_400(server):
    messages = {"model": "embedder", "messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
    tgi = {"inputs": "a", "parameters": {"max_new_tokens": 1}}
    for path, body in (("/generate?model=embedder", tgi), ("/?model=embedder", tgi), ("/v1/messages", messages)):
        status, reply = server.call(path, body)
        assert (status, "It can only embed" in str(reply)) == (400, True)


def test_a_large_request_keeps_its_order_and_may_have_more_ids_than_a_body_has_values(server):
    ids = [[0, 4 + n % 250, 4 + n // 250, *[9] * 90, 2] for n in range(limits.JSON_VALUES // 90)]
    vectors = embed(server, ids)
    assert (len(vectors), vectors[::500]) == (len(ids), embed(server, ids[::500]))


def test_hanging_up_aborts_the_request_and_is_counted(server):
    def count(name):
        metrics = server.send("/metrics").getresponse().read().decode()
        return sum(float(line.split()[-1]) for line in metrics.splitlines() if re.match(name, line))

    aborted = r'vllm:request_success_total\{(?=.*"abort").*"reranker"'
    connection = server.send("/v1/rerank", {"query": "q", "documents": [LONG] * 2000})
    wait_until(lambda: server.models()["reranker"]["running"])
    connection.close()
    wait_until(lambda: count(aborted) == 1)
    assert re.search(r'route="/v1/rerank" .*status=499', server.log)


def test_the_sdk_sends_a_long_list_in_parts(server, monkeypatch):
    with octavo.connect(server.name, "embedder") as client:
        whole = client.embed(TEXTS * 3)
        monkeypatch.setattr(limits, "POOLING_INPUTS", 2)
        assert (client.embed(TEXTS * 3, timeout_s=60) == whole).all()
        for call, message in (
            (lambda: client.embed([*TEXTS, LONG]), r"inputs\[3\]: has 152 tokens"),
            (lambda: client.embed(["a", None]), r"inputs\[1\]: must be a string"),
            (lambda: client.embed("a", temperature=1), "temperature: is not supported"),
            (lambda: client.rerank("q", "one text"), "documents: must be a list"),
            (lambda: client.classify([]), "cannot classify. It can only embed"),
        ):
            with pytest.raises(octavo.RequestError, match=message):
                call()


@pytest.fixture
def batch(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(source, content, out, *flags):
        Path(source).write_text(content)
        app(["batch", source, out, "--name", server.name, *map(str, flags)], standalone_mode=False)
        with open(out, encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file) if out.endswith(".csv") else map(json.loads, file))

    return run


def test_batch_rows_are_embedded_or_classified(server, batch):
    rows = batch("in.txt", "\n".join([*TEXTS, LONG]), "out.jsonl", "--model", "embedder", "--dimensions", 4)
    assert [row["embedding"] for row in rows] == [*embed(server, TEXTS, dimensions=4), None]
    assert rows[3]["error"].startswith("line 4: prompt: has 152 tokens")
    rows = batch("in.csv", "id,text\na,\nb,one\n", "out.csv", "--model", "labeller", "--template", "{text}")
    assert [*rows[0]] == ["line", "id", "prompt", "label", "score", "scores", "prompt_tokens", "error", "format"]
    [expected] = probabilities(server, "one")
    assert (float(rows[1]["score"]), [*json.loads(rows[1]["scores"]).values()]) == (max(expected), expected)
    for flags, message in (
        (("--model", "embedder", "--temperature", 1), "--temperature: would have no effect"),
        (("--model", "embedder", "--dimensions", 99), "--dimensions: must be from 1 to 32"),
        (("--model", "embedder", "--raw"), "--raw would have no effect"),
        (("--model", "writer", "--dimensions", 4), "--dimensions: would have no effect"),
        (("--model", "reranker"), "needs batch lines with the url /v1/rerank"),
    ):
        with pytest.raises(OctavoError, match=message):
            batch("in.txt", "a", "refused.jsonl", *flags)


def test_a_job_of_embeddings_resumes(server, batch, monkeypatch):
    job, record = ("in.txt", "\n".join(map(str, range(600))), "out.csv", "--model", "embedder"), Journal.record

    def stop_early(journal, results):
        record(journal, results)
        raise OctavoError("stopped")

    with monkeypatch.context() as patch, pytest.raises(OctavoError, match="stopped"):
        patch.setattr(Journal, "record", stop_early)
        batch(*job)
    assert [json.loads(row["embedding"]) for row in batch(*job)] == embed(server, [*map(str, range(600))])
    with pytest.raises(OctavoError, match="differs in: --prompt-name"):
        batch(*job, "--prompt-name", "query")


def test_batch_lines_get_what_their_routes_give(server, batch):
    requests = [
        ("/v1/embeddings", {"input": TEXTS}),
        ("/v1/rerank", {"query": "q", "documents": TEXTS, "model": "reranker"}),
        ("/score", {"text_1": "q", "text_2": TEXTS}),
        ("/classify", {"input": TEXTS}),
        ("/v1/embeddings", {"input": LONG}),
    ]
    lines = "\n".join(json.dumps({"custom_id": "a", "url": url, "body": body}) for url, body in requests)
    for (url, body), row in zip(requests, batch("in.jsonl", lines, "out.jsonl", "--temperature", 1), strict=True):
        status, reply = server.call(url, body)
        varying = dict.fromkeys(("id", "created"))
        assert (row["response"]["status_code"], row["response"]["body"] | varying) == (status, reply | varying)
    rows = batch("in.jsonl", lines, "out.csv", "--model", "embedder", "--truncate-prompt-tokens", 94)
    assert [one["embedding"] for one in json.loads(rows[4]["details"])["data"]] == embed(server, LONG[:92])

"""Adapters as users reach them, over an AWQ base. In float32 its inputs are not rounded, so tokens equal PEFT's."""

import asyncio
import base64
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
import torch
from safetensors.torch import load_file

import octavo
from support.adapters import KINDS, SLOW_PATTERN, peft_tokens, save_adapter
from support.models import random_ids, reference_tokenizer
from support.quantised import save_packed
from support.servers import Server, command, wait_until

PROMPT = random_ids(50)


class Shelf:
    """An AWQ base, the floats that it stands for, and a folder with an adapter of each kind."""

    def __init__(self, folder):
        self.base, self.floats = save_packed(folder, "awq")
        self.folder = folder / "adapters"
        self.paths = {kind: save_adapter(self.floats, self.folder / kind, **options) for kind, options in KINDS.items()}

    def tokens(self, kind, count=8, **options):
        return peft_tokens(self.floats, kind and self.paths[kind], PROMPT, count, **options)


@pytest.fixture(scope="module")
def shelf(tmp_path_factory):
    return Shelf(tmp_path_factory.mktemp("shelf"))


@pytest.fixture(scope="module")
def _server(shelf):
    flags = [flag for kind in ("dora", "query and value") for flag in ("--lora", f"{kind}={shelf.paths[kind]}")]
    with Server(shelf.base, *flags, "--lora-folder", shelf.folder, "--lora-slots", 2, "--dtype", "float32") as server:
        yield server.ready()


@pytest.fixture
def server(_server):
    yield _server
    _server.assert_healthy()
    with _server.sdk() as client:
        for name in set(client.adapters()) - {"dora", "query and value"}:
            client.unload_adapter(name)
    wait_until(lambda: len(list(Path(_server.record.folder, "adapters").iterdir())) == 2, 20)


@pytest.mark.parametrize("ranks", [1, 2])
def test_concurrent_requests_each_with_its_own_adapter_equal_peft_cold_and_warm(shelf, ranks):
    kinds = [*KINDS, None]

    async def run():
        async with await octavo.serve_async(
            shelf.base, lora=shelf.paths, tensor_parallel=ranks, device="cpu", dtype="float32"
        ) as client:
            return [
                await asyncio.gather(
                    *(client.generate(PROMPT, adapter=kind, max_new_tokens=8, **more) for kind in kinds)
                )
                for more in ({}, {}, {"num_beams": 3})
            ]

    cold, warm, searched = ([result for [result] in results] for results in asyncio.run(run()))
    expected = [shelf.tokens(kind) for kind in kinds]
    assert len(set(map(tuple, expected))) == len(kinds)
    assert [(one.token_ids, one.cached_tokens) for one in cold] == [(tokens, 0) for tokens in expected]
    assert [(one.token_ids, one.cached_tokens) for one in warm] == [(tokens, 48) for tokens in expected]
    assert [one.token_ids for one in searched] == [shelf.tokens(kind, num_beams=3) for kind in kinds]


def test_the_openai_routes_load_list_choose_and_unload(server, shelf):
    for kind in KINDS:
        assert server.call("/v1/load_lora_adapter", {"lora_name": kind, "lora_path": kind})[0] == 200
    assert {card.id for card in server.openai.models.list()} == {shelf.base, *KINDS}
    assert server.openai.models.retrieve("dora").parent == shelf.base

    def ask(kind):
        extra = {"return_token_ids": True}
        return server.openai.completions.create(
            model=kind or shelf.base, prompt=PROMPT, max_tokens=8, temperature=0, extra_body=extra
        )

    with ThreadPoolExecutor(7) as pool:
        replies = list(pool.map(ask, [*KINDS, None]))
    assert [reply.choices[0].token_ids for reply in replies] == [shelf.tokens(kind) for kind in (*KINDS, None)]
    assert [reply.model for reply in replies] == [*KINDS, shelf.base]
    assert server.call("/v1/unload_lora_adapter", {"lora_name": "embedding and head"})[0] == 200
    assert server.call("/v1/unload_lora_adapter", {"lora_name": "embedding and head"})[0] == 404
    with pytest.raises(openai.NotFoundError, match="no adapter has that name"):
        ask("embedding and head")


def test_new_weights_under_an_old_name_reuse_no_page_and_running_requests_keep_the_old(server, shelf):
    old, new = "rank 5, all linear", "embedding and head"
    with server.sdk() as client:
        client.load_adapter("mine", shelf.paths[old])
        running = client.stream(PROMPT, adapter="mine", max_new_tokens=400)
        tokens = next(running).token_ids
        with pytest.raises(octavo.RequestError, match="load_inplace over HTTP, or replace=True"):
            client.load_adapter("mine", shelf.paths[new])
        client.load_adapter("mine", Path(shelf.paths[new]), replace=True)
        assert client.generate(PROMPT, adapter="mine", max_new_tokens=8)[0].token_ids == shelf.tokens(new)
        client.unload_adapter("mine")
        assert tokens + [token for piece in running for token in piece.token_ids] == shelf.tokens(old, 400)
        with pytest.raises(octavo.UnknownModelError, match="adapter: 'mine' is not served"):
            client.generate(PROMPT, adapter="mine")


def test_weights_sent_with_a_request_are_kept_under_its_id(server, shelf):
    folder = Path(shelf.paths[kind := "rslora with patterns"])
    config, file = json.loads((folder / "adapter_config.json").read_text()), folder / "adapter_model.safetensors"
    sent = {"config": config, "weights": base64.b64encode(file.read_bytes()).decode()}
    assert server.tokens(PROMPT, 8, model="7", lora=sent) == server.tokens(PROMPT, 8, model="7") == shelf.tokens(kind)
    with server.sdk() as client:
        for weights in ((config, load_file(file)), (config, file.read_bytes()), folder):
            results = client.generate([PROMPT] * 3, adapter="8", adapter_weights=weights, max_new_tokens=8)
            assert [result.token_ids for result in results] == [shelf.tokens(kind)] * 3
        with pytest.raises(octavo.RequestError, match=r"adapter_weights: cannot read adapter_model\.safetensors"):
            client.generate(PROMPT, adapter="8", adapter_weights=(config, b"junk"))
        assert client.generate(PROMPT, adapter="8", max_new_tokens=8)[0].token_ids == shelf.tokens(kind)
    for change, field in (
        ({"model": "dora"}, "model"),
        ({"model": None}, "lora"),
        ({"lora": sent | {"weights": "?"}}, "lora.weights"),
    ):
        code, reply = server.call("/v1/completions", {"prompt": PROMPT, "model": "9", "lora": sent} | change)
        assert (code, reply["error"]["param"]) == (400, field)


def test_a_bin_adapter_loads_and_a_corrupt_one_replaces_nothing(server, shelf, tmp_path):
    folder = shutil.copytree(shelf.paths["dora"], tmp_path / "copy")
    torch.save(load_file(folder / "adapter_model.safetensors"), folder / "adapter_model.bin")
    (folder / "adapter_model.safetensors").unlink()
    with server.sdk() as client:
        client.load_adapter("pickled", folder)
        for content in ((folder / "adapter_model.bin").read_bytes()[:1000], b"hello world\n", b""):
            (folder / "adapter_model.bin").write_bytes(content)
            with pytest.raises(octavo.RequestError, match="truncated or damaged"):
                client.load_adapter("pickled", folder, replace=True)
        for name, weights, field in ((None, folder, "name"), ("x", ({"a": torch.ones(2)}, {}), "weights")):
            with pytest.raises(octavo.RequestError, match=f"{field}: must be a"):
                client.load_adapter(name, weights)
        assert client.generate(PROMPT, adapter=shelf.base, max_new_tokens=8)[0].token_ids == shelf.tokens(None)
    assert server.tokens(PROMPT, 8, model="pickled") == shelf.tokens("dora")


def test_streams_and_other_adapters_go_on_while_one_is_slow_to_load(server, shelf):
    config = json.loads(Path(shelf.paths["query and value"], "adapter_config.json").read_text())
    config["alpha_pattern"] = {SLOW_PATTERN: 1}
    weights = Path(shelf.paths["query and value"], "adapter_model.safetensors").read_bytes()
    expected = [shelf.tokens(kind) for kind in ("dora", None)]
    with server.sdk() as client, ThreadPoolExecutor() as pool:
        loading = pool.submit(client.load_adapter, "slow", (config, weights))
        wait_until(lambda: len(list(Path(server.record.folder, "adapters").iterdir())) == 3)
        assert [server.tokens(PROMPT, 8, model=kind) for kind in ("dora", None)] == expected
        assert not loading.done()
        assert "matching took over 10 s" in str(loading.exception())


def test_a_network_client_reads_no_path_outside_the_named_folder(server, tiny_server, shelf, tmp_path):
    outside = shutil.copytree(shelf.paths["dora"], tmp_path / "outside")
    (shelf.folder / "link").symlink_to(outside)
    for path in (str(outside), os.path.relpath(outside, shelf.folder), "link", "missing", "some/hub-id", "a\0b"):
        code, reply = server.call("/v1/load_lora_adapter", {"lora_name": "x", "lora_path": path})
        assert (code, reply["error"]["message"]) == (400, "lora_path: is not a folder under --lora-folder")
    assert tiny_server.call("/v1/load_lora_adapter", {"lora_name": "x", "lora_path": str(outside)})[0] == 403
    assert tiny_server.call("/v1/unload_lora_adapter", {"lora_name": "x"})[0] == 403
    with tiny_server.sdk() as client, pytest.raises(octavo.RequestError, match="adapters are off"):
        client.load_adapter("x", outside)


def test_hundreds_of_adapters_pass_through_two_slots_and_a_full_store_drops_only_sent_ones(shelf):
    folder = Path(shelf.paths["query and value"])
    config, weights = (
        json.loads((folder / "adapter_config.json").read_text()),
        (folder / "adapter_model.safetensors").read_bytes(),
    )
    store_gb = 301.5 * (len(weights) + len(json.dumps(config)) + 20) / 1e9
    limits = {"lora_slots": 2, "lora_cache_gb": 1e-4, "lora_store_gb": store_gb}
    with octavo.serve(shelf.base, device="cpu", dtype="float32", **limits) as client:

        def variant(number):
            return config | {"revision": f"{number:020}"}, weights

        def ask(name, **more):
            return client.generate(PROMPT, adapter=name, max_new_tokens=2, **more)[0].token_ids

        for number in range(300):
            client.load_adapter(str(number), variant(number))
        with ThreadPoolExecutor(32) as pool:
            assert list(pool.map(ask, map(str, range(300)))) == [shelf.tokens("query and value", 2)] * 300
        for name in ("300", "301"):
            ask(name, adapter_weights=variant(int(name)))
        assert client.adapters() == [*map(str, range(300)), "301"]
        client.load_adapter("302", variant(302))
        with pytest.raises(octavo.RequestError, match="--lora-store-gb"):
            client.load_adapter("303", variant(303))


def test_generate_uses_its_adapter_and_one_that_does_not_fit_stops_start_up(shelf):
    flags, tokenizer = ("--lora", f"mine={shelf.paths['dora']}", "--device", "cpu"), reference_tokenizer(shelf.floats)
    expected = peft_tokens(shelf.floats, shelf.paths["dora"], tokenizer.encode("hi"), 5)
    run = command("generate", shelf.base, "hi", *flags, "--max-new-tokens", 5)
    assert run.stdout == tokenizer.decode(expected) + "\n"
    run = command("serve", shelf.base, *flags, "--max-lora-rank", 2, "--port", 0)
    assert run.returncode == 1
    assert "--lora 'mine'" in run.stderr.splitlines()[-1]
    assert "--max-lora-rank" in run.stderr.splitlines()[-1]

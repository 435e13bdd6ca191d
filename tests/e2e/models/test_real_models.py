"""Two real models behind one port: their answers, their adapters and their shares of the host."""

import json
import re
from array import array
from pathlib import Path

import psutil
import pytest

import octavo
from octavo.protocol import host
from support.adapters import peft_tokens
from support.models import random_ids, reference_tokens
from support.servers import alive
from support.several_models import SeveralModels, save_bare

PROMPT = random_ids(7)


def test_each_model_has_its_own_adapters_and_keeps_them_while_it_is_unloaded(tiny, tiny_adapter, tmp_path):
    base, tuned = reference_tokens(tiny, PROMPT, 6), peft_tokens(tiny, tiny_adapter, PROMPT, 6)
    assert base != tuned
    tables = {
        "steady": {"model": tiny, "lora": dict.fromkeys(("tuned", "steady:sql"), str(tiny_adapter))},
        "lazy": {"model": tiny, "lazy": True, "lora_folder": str(tiny_adapter), "idle_unload_s": 1},
    }
    with SeveralModels(tmp_path, tables) as server:

        def ask(name):
            return server.ask(name, prompt=PROMPT)

        server.ready()
        assert [ask(name) for name in ("steady", "tuned", "steady:tuned")] == [(200, base), (200, tuned), (200, tuned)]
        assert ask("steady:sql") == (200, tuned)
        assert ask("other")[0] == 404
        assert server.states()["lazy"] == "unloaded"

        with octavo.connect(server.name, model="lazy") as client:
            # An open stream keeps the model loaded.
            next(held := client.stream([1], max_new_tokens=16_000, ignore_eos=True))
            assert ask("lazy:tuned")[0] == 404
            with pytest.raises(octavo.UnknownModelError):
                client.generate(PROMPT, adapter="tuned")
            client.load_adapter("tuned", tiny_adapter)
            assert server.call("/v1/load_lora_adapter", {"lora_name": "own", "lora_path": "."})[0] == 200
            assert server.call("/v1/unload_lora_adapter", {"lora_name": "tuned", "model": "steady"})[0] == 403
            parents = {card.id: card.parent for card in server.openai.models.list() if hasattr(card, "parent")}
            assert parents == {"steady:tuned": "steady", "steady:sql": "steady", "lazy:tuned": "lazy", "own": "lazy"}
            assert ask("tuned") == (
                400,
                "model: several models have an adapter of that name, so write 'steady:tuned' or 'lazy:tuned'",
            )
            held.close()
        server.wait_for(lazy="unloaded")
        assert ask("own") == (200, tuned)
        assert sum(map(bool, array("d", Path(server.record.folder, "busy").read_bytes()))) == 2
        assert set(re.findall(r"worker-0-0\[(\w+)\]: its share of the memory", server.log)) == {"steady", "lazy"}


def test_a_model_that_began_alone_gives_back_memory_and_its_stream_goes_on(tiny, tmp_path):
    """Of 4 GiB, the first model takes 0.6 and a KV cache of 2, and the second needs 2.4."""
    second = save_bare(tmp_path / "second", weight_bytes=int(1.9 * host.GIB / 1.1))
    config = json.loads(Path(tiny, "config.json").read_text())
    token_bytes = 2 * 4 * config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"]
    settings = {"max_length": 512, "max_sequences": 2 * host.GIB // token_bytes // 512, "log_level": "warning"}
    with octavo.serve(tiny, device="cpu", memory_fraction=4 * host.GIB / host.free_bytes(), **settings) as client:
        before = client.status()
        [worker] = [psutil.Process(one["pid"]) for one in before["actors"] if one["role"] == "worker"]
        first = next(pieces := client.stream(PROMPT, max_new_tokens=500, ignore_eos=True))
        worker.suspend()  # so that the stream is still open
        client.load_model(second, fake_workers=True, max_sequences=8)
        tokens = [token for piece in (first, *pieces) for token in piece.token_ids]
        assert [tokens] == [one.token_ids for one in client.generate(PROMPT, max_new_tokens=500, ignore_eos=True)]
        assert not alive([worker])
        assert client.models()[0]["kv_pages"] < before["kv_pages"] / 2
        assert client.max_length == 512

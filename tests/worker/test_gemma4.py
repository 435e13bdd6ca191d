"""What Gemma 4 adds to the other features: layers of two widths, shared KV, and keys that serve as values."""

import json
import random
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from octavo.protocol.errors import StartupError
from octavo.worker.graphs.cpu_plan import Plan
from octavo.worker.startup.model_config import read_model_config
from support.adapters import peft_tokens, save_adapter
from support.engine import Engine
from support.models import random_ids, reference_beams, reference_tokens, save_model
from support.multimodal import GEMMA4_DENSE, GEMMA4_EXPERTS, GEMMA4_SMALL, SLIDING
from support.parity import assert_matches_reference

TEXTS = {"small": GEMMA4_SMALL, "experts": GEMMA4_EXPERTS}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Their configs are written as the published ones are, and not as `transformers` now saves them."""
    saved = {name: save_model(tmp_path_factory.mktemp(name), "gemma4", text_config=TEXTS[name]) for name in TEXTS}
    for name, folder in saved.items():
        path = Path(folder, "config.json")
        path.write_text(json.dumps(json.loads(path.read_text()) | {"text_config": TEXTS[name]}))
    return saved


@pytest.mark.parametrize("name", TEXTS)
def test_a_pass_is_recorded_with_no_torch_operation(name, folders, monkeypatch, caplog):
    in_torch = []
    monkeypatch.setattr(Plan, "add_torch", in_torch.append)
    assert_matches_reference(Engine.of(folders[name], step_tokens=24), folders[name])
    assert not in_torch and not caplog.text


@pytest.mark.parametrize(("name", "values"), [("small", 2 * 96 + 192), ("experts", 192 + 2 * 96)])
def test_layers_of_two_widths_fill_every_page_and_shared_layers_take_none(name, values, folders):
    kv_cache = Engine.of(folders[name]).runner.kv_cache
    assert (len(kv_cache.groups), 2 * kv_cache.page_bytes) == (2, values * 16 * 4)


@pytest.mark.parametrize(("name", "draft"), [("small", "experts"), ("experts", "small")])
def test_packed_pages_change_no_token_of_beams_choices_or_drafts_under_preemption(name, draft, folders):
    folder, pick, shared, requests = folders[name], random.Random(0), random_ids(70), []
    engine = Engine.of(folder, speculate=folders[draft], kv_cache_tokens=256, step_tokens=24, max_length=128)
    for number in range(6):
        prompt = shared[: pick.choice([33, 70])] + random_ids(pick.randint(1, 20), number)
        options = [{}, {"seqs": 2}, {"seqs": 3, "beams": {}}][number % 3]
        requests.append((prompt, options, engine.submit(prompt, 30, **options)))
    engine.finish()
    assert engine.scheduler.load().preemptions and any(outcome.cached_tokens for *_, outcome in requests)
    for prompt, options, outcome in requests:
        if "beams" in options:
            assert outcome.seqs == reference_beams(folder, prompt, 30, 3)[0]
        else:
            assert outcome.seqs == [reference_tokens(folder, prompt, 30)] * options.get("seqs", 1)


def test_an_adapter_of_the_keys_changes_the_values_that_they_serve_as(folders, tmp_path):
    folder, prompt = folders["experts"], random_ids(30)
    adapter = save_adapter(folder, tmp_path, target_modules=r".*language_model.*\.(k_proj|v_proj|up_proj)")
    engine = Engine.of(folder, lora_slots=1)
    tokens = engine.generate(prompt, 12, adapter=engine.store(adapter)).tokens
    assert tokens == peft_tokens(folder, adapter, prompt, 12) != reference_tokens(folder, prompt, 12)


def test_the_unused_keys_and_values_of_shared_layers_may_be_in_the_checkpoint(tmp_path):
    folder, file = save_model(tmp_path, "gemma4"), tmp_path / "model.safetensors"
    tensors, layer = load_file(file), "model.language_model.layers.{}.self_attn.{}.weight".format
    save_file(tensors | {layer(3, one): tensors[layer(0, one)].clone() for one in ("k_proj", "v_proj", "k_norm")}, file)
    assert Engine.of(folder).generate(random_ids(9), 4).tokens == reference_tokens(folder, random_ids(9), 4)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"use_bidirectional_attention": "all"}, "does not generate text"),
        ({"num_kv_shared_layers": 1, "layer_types": [SLIDING] * 3}, "no layer whose KV layer 2 could share"),
        ({"num_kv_shared_layers": 1, "per_layer_config": {"0": {"head_dim": 8}}}, "with other heads"),
        ({"per_layer_config": {"0": {"intermediate_size": 8}}}, "intermediate_size"),
        ({"enable_moe_block": True}, "experts need num_experts"),
        ({"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 9}, "less than vocab_size"),
    ],
)
def test_what_cannot_run_is_refused(changes, cause):
    with pytest.raises(StartupError, match=cause):
        read_model_config({"model_type": "gemma4", "text_config": GEMMA4_DENSE | changes})

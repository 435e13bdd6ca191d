"""Every feature works with latent and sparse attention. `test_families.py` compares each family on one rank and two."""

import dataclasses
import functools
import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from octavo.protocol.errors import StartupError
from octavo.worker.kernels import choice, reference
from octavo.worker.kernels.accuracy import CheckError
from octavo.worker.kernels.interface import FP8, MOST_SCORES
from octavo.worker.layers import Indexer
from octavo.worker.layers.ngram_embedding import NgramEmbedding
from octavo.worker.models import deepseek
from octavo.worker.startup import sizing
from support.adapters import peft_tokens, save_adapter
from support.card import stand_in
from support.engine import Engine
from support.latent_models import LATENT_SIZES
from support.models import make_model, random_ids, reference_logprobs, reference_tokens, save_model
from support.parity import assert_matches_reference
from support.speculation import LOOP, LOOPING, SAMPLING_PARAMS, acceptance, assert_same, run
from support.triton_kernels import DEVICE

# Between them they have every kernel: dense MLA, sparse MLA with a shared indexer, and sparse attention over groups.
KINDS = ["deepseek_v3", "glm_moe_dsa", "qwen4_moe_text"]
ATTENTION_LAYERS = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "q_proj", "o_proj", "wq_b", "wk", "index_qk_proj"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda kind: save_model(tmp_path_factory.mktemp(kind), kind))


def rewrite(folder, tensors=lambda all_of_them: all_of_them, **config):
    weights, stored = Path(folder, "model.safetensors"), Path(folder, "config.json")
    save_file(tensors({name: one.clone() for name, one in load_file(weights).items()}), weights)
    stored.write_text(json.dumps(json.loads(stored.read_text()) | config))


def worst_error(engine, folder, prompt):
    """Of the log-probabilities of a prompt and of a few decoded tokens."""
    outcome = engine.generate(prompt, 3, logprobs=0, score_prompt=True)
    tokens = prompt + outcome.tokens
    expected = reference_logprobs(folder, tokens)[range(len(tokens) - 1), tokens[1:]]
    return (torch.tensor(outcome.prompt_scores + [one.logprob for one in outcome.scores]) - expected).abs().max()


@pytest.mark.parametrize(
    ("kind", "values"),
    [("deepseek_v3", 2 * (32 + 8)), ("glm_moe_dsa", 3 * (32 + 8) + 2 * 16), ("qwen4_moe_text", 2 * 2 * 32 + 16)],
)
@pytest.mark.parametrize(("settings", "item_bytes"), [({}, 4), ({"kv_cache_dtype": "fp8", "cpu_kernels": "torch"}, 1)])
def test_a_token_keeps_only_its_latents_and_its_indexers_keys(saved, kind, values, settings, item_bytes):
    engine = Engine.of(saved(kind), kv_cache_tokens=4096, **settings)
    assert sum(one.nbytes for one in engine.runner.kv_cache.tensors) == (4096 + 16) * values * item_bytes


def test_an_fp8_cache_of_latents_changes_the_scores_only_a_little(tmp_path):
    folder = save_model(tmp_path, "deepseek_v3", first_k_dense_replace=2, spread=0.08)
    assert (
        1e-3 < worst_error(Engine.of(folder, kv_cache_dtype="fp8", cpu_kernels="torch"), folder, random_ids(40)) < 0.1
    )


@pytest.mark.parametrize("kind", KINDS)
def test_cached_prefixes_choices_and_preempted_requests_give_the_same_tokens(saved, kind):
    folder, prompt = saved(kind), random_ids(70)
    engine, expected = Engine.of(folder, step_tokens=32), reference_tokens(folder, prompt, 10)
    assert engine.generate(prompt[:67], 1).cached_tokens == 0
    again = engine.generate(prompt, 10, seqs=2)
    assert again.seqs == [expected] * 2 and again.cached_tokens >= (48 if engine.capacity.state_pages else 64)
    tight = Engine.of(folder, max_length=96, kv_cache_tokens=16 * (10 + 6 * engine.capacity.state_pages))
    prompts = [random_ids(20 + place) for place in range(6)]
    outcomes = [tight.submit(one, 70) for one in prompts]
    tight.finish()
    assert tight.scheduler.load().preemptions > 0
    assert [one.tokens for one in outcomes] == [engine.generate(one, 70).tokens for one in prompts]


@pytest.mark.parametrize("kind", KINDS[1:])
def test_speculation_changes_nothing_whether_drafts_are_accepted_or_not(saved, kind):
    """A rejected token may have ended a group of the indexer's keys, or been part of an n-gram."""
    folder, all_params = saved(kind), SAMPLING_PARAMS[2:4]
    # The prompt's loop goes another way than the answer's, so lookup is first wrong and then right.
    prompt, options = [*LOOP[:6], 9] * 3 + LOOP[:1], LOOPING | {"logprobs": 0, "first_token_id": LOOP[1]}

    def loop(engine):
        outcome = engine.generate(prompt, 30, **options)
        return outcome.tokens, torch.tensor([step.logprob for step in outcome.scores])

    expected, looped = run(plain := Engine.of(folder, speculate="off"), all_params), loop(plain)
    for proposer in ("ngram", saved("deepseek_v3")):
        assert_same(run(engine := Engine.of(folder, speculate=proposer), all_params), expected)
        assert_same(loop(engine), looped)
        assert 0 < acceptance(engine) < 1


@pytest.mark.parametrize("kind", KINDS[1:])
def test_an_adapter_changes_the_projections_and_the_indexer(saved, kind, tmp_path):
    folder, prompt = saved(kind), random_ids(40)
    present = {name.split(".")[-2] for name in load_file(Path(folder, "model.safetensors"))}
    adapter = save_adapter(folder, tmp_path, r=4, target_modules=sorted(present.intersection(ATTENTION_LAYERS)))
    engine = Engine.of(folder, lora_slots=1)
    outcomes = [engine.submit(prompt, 8, adapter=one) for one in (engine.store(adapter), None)]
    engine.finish()
    expected = [peft_tokens(folder, adapter, prompt, 8, eos_token_id=None), reference_tokens(folder, prompt, 8)]
    assert [one.tokens for one in outcomes] == expected != expected[::-1]


def test_an_adapter_of_kv_b_proj_is_refused_by_name(saved, tmp_path):
    folder = saved("deepseek_v3")
    engine = Engine.of(folder, lora_slots=1)
    adapter = engine.store(save_adapter(folder, tmp_path, r=4, target_modules=["o_proj", "kv_b_proj"]))
    outcome = engine.submit(random_ids(5), 2, adapter=adapter)
    engine.finish()
    assert re.search(r"kv_b_proj\.lora_A\.weight' matches no layer that an adapter may change", str(outcome.endings))


@pytest.mark.parametrize(
    ("kind", "overrides"),
    [
        ("deepseek_v3", {"rope_interleave": False}),
        ("deepseek_v3", {"rope_scaling": LATENT_SIZES["deepseek_v3"]["rope_parameters"] | {"mscale": 1.2}}),
        ("deepseek_v3", {"n_group": 1, "topk_group": 1}),
        ("deepseek_v2", {"topk_method": "greedy"}),
        ("mistral4", {"rope_scaling": LATENT_SIZES["deepseek_v3"]["rope_parameters"]}),
        ("deepseek_v32", {"indexer_rope_interleave": True}),
        ("glm_moe_dsa", {"index_topk": 13}),
        ("glm_moe_dsa", {"indexer_types": ["full", "shared", "shared"]}),
        ("qwen4_moe_text", {"indexer_compress_ratio": 2}),
        ("qwen4_moe_text", {"output_gate_type": "silu"}),
    ],
    ids=str,
)
def test_the_comparison_notices_each_detail(saved, kind, overrides):
    assert worst_error(Engine.of(saved(kind), hf_overrides=overrides), saved(kind), random_ids(50)) > 0.02


def test_the_comparison_notices_yarns_scale_of_the_scores(saved, monkeypatch):
    monkeypatch.setattr(deepseek.LatentConfig, "softmax_scale", 32**-0.5)
    assert worst_error(Engine.of(saved("deepseek_v3")), saved("deepseek_v3"), random_ids(50)) > 0.02


@pytest.mark.parametrize("kind", ["deepseek_v3", "kimi_k25"])
def test_kimis_published_names_load_and_multi_token_prediction_is_skipped(kind, tmp_path, caplog):
    folder, prefix = save_model(tmp_path, kind), "language_model." * (kind == "kimi_k25")
    expected, changes = reference_tokens(folder, random_ids(20), 4), {"model_type": "kimi_k2"}
    if prefix:
        changes = {"text_config": json.loads(Path(folder, "config.json").read_text())["text_config"] | changes}
    extra = {f"{prefix}model.layers.2.{name}.weight": torch.ones(4) for name in ("eh_proj", "shared_head.head")}
    rewrite(
        folder, lambda own: {k.replace("model.blocks", "model.layers"): v for k, v in own.items()} | extra, **changes
    )
    assert Engine.of(folder).generate(random_ids(20), 4).tokens == expected
    assert "no place" not in caplog.text


def test_mistral_4_matches_inside_mistral_3_as_it_is_published(tmp_path):
    text, vision = LATENT_SIZES["mistral4"] | {"model_type": "mistral4"}, LATENT_SIZES["kimi_k25"]["vision_config"]
    folder = save_model(tmp_path, "mistral3", text_config=text, vision_config=vision)
    assert worst_error(Engine.of(folder), folder, random_ids(70)) < 5e-4


def test_qwen4_exp_matches_with_its_table_of_n_grams_kept_in_fp8(tmp_path):
    model = make_model("qwen4_exp", **LATENT_SIZES["qwen4_moe"])
    [table] = (one for name, one in model.state_dict().items() if name.endswith("ngram_embedding.weight"))
    table.copy_((table * 512).to(FP8).float() / 512)
    model.save_pretrained(tmp_path)
    scale = {"model.language_model.layers.0.ple.ple_embedding.ngram_embedding.weight_scale": torch.tensor([1 / 512])}
    rewrite(tmp_path, lambda own: own | scale | {k: (v * 512).to(FP8) for k, v in own.items() if ".shard_" in k})
    engine = Engine.of(tmp_path)
    assert engine.runner.executor.model.find(NgramEmbedding)[0].table.element_size() == 1
    assert worst_error(engine, model, random_ids(30)) < 5e-4


def test_n_grams_end_at_eos_and_are_hashed_alike_without_the_stored_buffers(tmp_path):
    """The table is in one piece here, and in shards in the other tests."""
    model, prompt = (
        make_model(
            "qwen4_moe_text", ple_layer_ids=[1, 2], layer_types=None, full_attention_interval=3, num_hidden_layers=3
        ),
        random_ids(30),
    )
    prompt[0] = prompt[9] = prompt[10] = prompt[12] = prompt[23] = model.config.eos_token_id
    model.save_pretrained(tmp_path, save_original_format=False)
    buffers = ("layer_multipliers", "ngram_heads_vocab_sizes", "ngram_heads_offsets")
    rewrite(tmp_path, lambda own: {name: one for name, one in own.items() if not name.endswith(buffers)})
    assert worst_error(Engine.of(tmp_path, step_tokens=11), model, prompt) < 5e-4


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek_v3", {"moe_layer_freq": 2}, "moe_layer_freq"),
        ("deepseek_v3", {"n_group": 3}, "do not fit n_group 3"),
        ("deepseek_v2", {"norm_topk_prob": True}, "norm_topk_prob is not supported"),
        ("mistral4", {"qk_rope_head_dim": 16}, "partial_rotary_factor does not agree"),
        ("deepseek_v32", {"index_head_dim": 4}, "index_head_dim is less than"),
        ("glm_moe_dsa", {"indexer_types": ["shared", "full", "full"]}, "none before it"),
        ("glm_moe_dsa", {"indexer_types": ["full"]}, "indexer_types has 1 entries"),
        ("qwen4_moe_text", {"indexer_budget": 13}, "multiple of indexer_compress_ratio"),
        ("qwen4_moe_text", {"eos_token_id": None}, "needs an eos_token_id"),
        ("qwen4_moe_text", {"ngram_vocab_size_base": 60}, "ngram_heads_vocab_sizes is not what"),
    ],
    ids=str,
)
def test_what_cannot_run_is_refused_with_its_cause(saved, kind, changes, cause):
    with pytest.raises(StartupError, match=cause):
        Engine.of(saved(kind), hf_overrides=changes)


def test_the_memory_for_scores_is_bounded_and_is_not_given_to_the_cache(saved, monkeypatch):
    monkeypatch.setattr(sizing.MemoryProfiler, "spare_bytes", lambda _: 1 << 29)
    engine = Engine.of(saved("glm_moe_dsa"), max_length=1 << 16, max_sequences=1)
    [indexer, _] = engine.runner.executor.model.find(Indexer)
    assert 4 * MOST_SCORES <= indexer.workspace_bytes(512, 1, 1 << 24, torch.float32) < 4.1 * MOST_SCORES
    with pytest.raises(StartupError, match="a step's working memory"):  # these alone would take 300 MiB
        Engine.of(saved("glm_moe_dsa"), max_length=1 << 16, max_sequences=1, kv_cache_tokens=1 << 19)


SMALL = {"device": DEVICE.type, "dtype": "float32", "max_sequences": 2, "step_tokens": 24, "max_length": 40}
SMALL |= {"kv_cache_tokens": 512}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # padding tokens hold whatever their memory did
@pytest.mark.parametrize(
    ("kind", "sizes", "trials"),
    [
        ("deepseek_v3", {"num_hidden_layers": 1}, ["step-graphs"]),
        ("glm_moe_dsa", {"num_hidden_layers": 1, "index_topk": 15}, ["step-graphs"]),
        ("qwen4_text", {"num_hidden_layers": 1, "layer_types": ["full_attention"], "indexer_budget": 15}, []),
    ],
    ids=["latent", "sparse latent", "sparse"],
)
def test_the_gpu_path_matches_through_its_graphs(kind, sizes, trials, tmp_path, monkeypatch):
    """The models are as small as can be, since the interpreter takes a while over every token."""
    if DEVICE.type == "cpu":
        stand_in(monkeypatch, checked=False)
    folder = save_model(tmp_path, kind, **sizes)
    engine = Engine.of(folder, **SMALL | {"step_tokens": 8}, gpu_trial=trials)
    assert_matches_reference(engine, folder, lengths=(5,), new_tokens=4, width=2)


def last_row_spoiled(kernel):
    def call(*arguments):
        (result := kernel(*arguments))[-1] *= 1.5
        return result

    return call


def worst_keys(plan, queries, *rest):
    return reference.KERNELS.select_keys(plan, -queries, *rest)


@pytest.mark.skipif(DEVICE.type != "cpu", reason="it injects faults into the stand-in for a card")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("kind", "field", "wrong", "name"),
    [
        ("deepseek_v3", "store_latents", None, "latent RoPE"),
        ("deepseek_v3", "attend_latent", None, "latent attention"),
        ("glm_moe_dsa", "select_keys", worst_keys, "key selection"),
        ("qwen4_moe_text", "pool_keys", lambda *_: None, "key pooling"),
        ("qwen4_moe_text", "attend_selected", None, "sparse attention"),
    ],
)
def test_start_up_names_a_wrong_kernel_though_its_prompts_are_within_the_budget(
    saved, kind, field, wrong, name, monkeypatch
):
    stand_in(monkeypatch)
    budget = {"deepseek_v3": {}, "glm_moe_dsa": {"index_topk": 999}, "qwen4_moe_text": {"indexer_budget": 999}}[kind]
    start = functools.partial(Engine.of, saved(kind), **SMALL, enforce_eager=True, hf_overrides=budget)
    monkeypatch.setattr(choice, "checked_triton_kernels", lambda *_: reference.KERNELS)
    assert start().paths.path == "eager"
    kernels = dataclasses.replace(
        reference.KERNELS, **{field: wrong or last_row_spoiled(getattr(reference.KERNELS, field))}
    )
    monkeypatch.setattr(choice, "checked_triton_kernels", lambda *_: kernels)
    with pytest.raises(CheckError, match=f"the {name} kernel"):
        start()

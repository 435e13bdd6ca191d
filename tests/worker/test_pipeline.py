"""Pipeline stages in real processes, against `transformers` and against one rank."""

import json
import random
from pathlib import Path

import pytest

from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import StartupError
from octavo.protocol.messages.grammars import TokenBytes
from octavo.protocol.messages.requests import Abort
from octavo.worker.models.encoder import ENCODERS
from octavo.worker.pipeline.partition import choose_stage
from octavo.worker.startup.model_config import read_model_config
from support import vision, vision_families
from support.adapters import KINDS, peft_tokens, save_adapter
from support.any_model import save_tiny
from support.engine import CLIENT, Engine
from support.gguf_models import save_original
from support.grammars import BYTES, END, grammar_of
from support.hybrids import save_hybrid
from support.llama_cpp import convert, llama_cpp_source
from support.models import random_ids, save_model
from support.multimodal import FULL, GEMMA4_DENSE, GEMMA4_SMALL, SLIDING
from support.observing import observe
from support.parity import assert_matches_reference
from support.quantised import save_packed
from support.speculation import FEW, LOOP, LOOPING, SAMPLING_PARAMS, assert_same, run
from support.stages import OtherRanks

SHAPES = Path(__file__).parents[2] / "benchmarks" / "shapes"
LIMITS = {"step_tokens": 24, "max_length": 128, "max_sequences": 16}
# It enters the loop from any prompt, so that prompt lookup has something to draft.
REPEATS = LOOPING | {"logit_bias": {LOOP[0]: 40.0}}
LINEAR = "linear_attention"
HYBRID = {"num_hidden_layers": 4, "layer_types": [LINEAR, FULL, FULL, LINEAR]}
SHARED_KV = GEMMA4_SMALL | {"num_hidden_layers": 6, "layer_types": [SLIDING, FULL, SLIDING, FULL, SLIDING, FULL]}
FAMILIES = {
    "llama, tied": (save_model, "llama", {"tie_word_embeddings": True}),
    "gpt2": (save_model, "gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "neox": (save_model, "gpt_neox", {}),
    "a window in one stage only": (save_model, "gemma3_text", {}),
    "layers of two widths": (save_model, "gemma4", {"text_config": GEMMA4_DENSE}),
    "shared KV and per-layer inputs": (save_model, "gemma4", {"text_config": SHARED_KV}),
    "experts": (save_model, "qwen3_moe", {}),
    "a shared indexer": (save_model, "glm_moe_dsa", {}),
    "several streams": (save_model, "qwen4_moe_text", HYBRID | {"ple_layer_ids": [1, 4]}),
    "mamba": (save_hybrid, "nemotron_h", {"hybrid_override_pattern": "M*E*-"}),
    "delta net and experts": (save_hybrid, "qwen3_next", HYBRID),
    "bart": (save_model, "bart", {}),
    "transformers, with post-norms": (save_tiny, "olmo2", {}),
    "transformers, tied, in parallel": (save_tiny, "cohere", {}),
}


@pytest.fixture(scope="module")
def others():
    yield (ranks := OtherRanks(3))
    ranks.close()


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"), num_hidden_layers=5)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return save_hybrid(tmp_path_factory.mktemp("hybrid"), **HYBRID)


@pytest.mark.parametrize("name", FAMILIES)
def test_two_stages_compute_what_transformers_does(name, others, tmp_path, caplog):
    save, model_type, overrides = FAMILIES[name]
    with others.engine(folder := save(tmp_path, model_type, **overrides)) as engine:
        assert_matches_reference(engine, folder)
    assert "no place for" not in caplog.text and "cannot be recorded" not in caplog.text


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("llama", {"tensor_parallel": 2, "speculate": "self"}),
        ("llama", {"stages": 4, "cpu_kernels": "torch", "speculate": "ngram"}),
        ("hybrid", {"speculate": "self"}),
        ("hybrid", {"tensor_parallel": 2}),
    ],
    ids=str,
)
def test_tokens_beams_and_scores_equal_those_of_one_rank_with_drafts(model, settings, others, request):
    folder, requests = request.getfixturevalue(model), [*SAMPLING_PARAMS, REPEATS, REPEATS | {"seqs": 2}]
    expected = run(Engine.of(folder, speculate="off", **LIMITS), requests)
    settings = settings | ({"speculate": folder} if settings.get("speculate") == "self" else {})
    with others.engine(folder, **settings) as engine:
        assert_same(run(engine, requests), expected)
        assert engine.scheduler.load().accepted_tokens > 20


@pytest.mark.parametrize("model", ["llama", "hybrid"])
def test_answers_survive_preemption_aborts_and_cached_prefixes(model, others, request):
    folder, pick, asked = request.getfixturevalue(model), random.Random(0), []
    calm = Engine.of(folder, speculate="off", **LIMITS)
    for _ in range(40):
        prompt = random_ids(pick.choice([3, 40, 70])) + random_ids(pick.randint(1, 9), pick.random())
        options = pick.choice([{}, FEW, REPEATS, FEW | {"seqs": 2, "temperature": 1.0}, {"seqs": 2, "beams": {}}])
        asked.append((prompt, count := pick.randint(1, 45), options, calm.generate(prompt, count, **options).seqs))
    with others.engine(folder, kv_cache_tokens=384 + 16 * 3 * calm.capacity.state_pages) as engine:
        outcomes, aborted = [], set()
        for prompt, count, options, _ in asked:
            outcomes.append(engine.submit(prompt, count, **options))
            for _ in range(pick.randint(0, 6)):
                engine.turn()
            if pick.random() < 0.25:
                aborted.add(victim := pick.choice(outcomes[-4:]).id)
                engine.scheduler.handle(CLIENT, Abort(victim))
        engine.finish()
        assert engine.scheduler.load().preemptions and any(one.cached_tokens for one in outcomes)
    assert [one.seqs for one in outcomes if one.id not in aborted] == [
        seqs for one, (*_, seqs) in zip(outcomes, asked, strict=True) if one.id not in aborted
    ]


@pytest.mark.parametrize(
    ("model_type", "sizes"), [("t5", {"num_decoder_layers": 3}), ("whisper", {"decoder_layers": 3})]
)
def test_the_first_stage_encodes_short_and_long_inputs_for_all(model_type, sizes, others, tmp_path):
    folder, limits = save_model(tmp_path, model_type, **sizes), LIMITS | {"max_length": 48}
    expected = run(Engine.of(folder, **limits), requests := [*SAMPLING_PARAMS[:3], REPEATS, SAMPLING_PARAMS[-1]])
    with others.engine(folder, stages=3, **limits) as engine:
        assert_same(run(engine, requests), expected)
        assert any(step.encoder_chunks for step in engine.steps)


def test_each_stage_holds_only_its_own_weights_and_kv(llama, others):
    whole = Engine.of(llama, **LIMITS)
    with others.engine(llama, stages=3, pipeline_partition="1,3,1") as engine:
        weights, pages = zip(*engine.stage_bytes, strict=True)
    final_norm_bytes = 4 * 96  # every stage loads it
    assert sum(weights) == whole.weight_bytes + 2 * final_norm_bytes and max(weights) < 0.55 * whole.weight_bytes
    assert pages == tuple(layers * whole.runner.kv_cache.page_bytes // 5 for layers in (1, 3, 1))


def test_the_last_stage_follows_grammars(llama, others):
    def answers(engine):
        engine.scheduler.handle(CLIENT, TokenBytes(BYTES))
        options = {"grammar": grammar_of(regex="([a-c]{2} and on, ){4}"), "end_token_ids": [END], "temperature": 1.0}
        outcomes = [engine.submit(random_ids(5 + seed), 60, seed=seed, **options) for seed in range(3)]
        engine.finish()
        return [one.tokens for one in outcomes]

    with others.engine(llama) as engine:
        assert (tokens := answers(engine)) == answers(Engine.of(llama, **LIMITS))
    assert all(bytes(one[:-1]).endswith(b" and on, ") for one in tokens)


def test_adapters_change_the_layers_of_any_stage(llama, others, tmp_path):
    kinds = ("rank 5, all linear", "dora", "one layer, with a bias")
    adapters = [None, *(save_adapter(llama, tmp_path / str(at), **KINDS[kind]) for at, kind in enumerate(kinds))]
    with others.engine(llama, stages=3, lora_slots=2) as engine:
        outcomes = [engine.submit(random_ids(20), 8, adapter=one and engine.store(one)) for one in adapters]
        engine.finish()
        assert len(engine.capacity.layer_shapes) == 5 * 7
    assert [one.tokens for one in outcomes] == [peft_tokens(llama, one, random_ids(20), 8) for one in adapters]


def test_rounded_weights_give_the_bits_of_one_rank_and_are_cached_by_stage(others, tmp_path):
    folder = save_model(tmp_path / "model", tie_word_embeddings=True, intermediate_size=128)
    settings = {"quantize": "int8", "weight_cache_folder": str(tmp_path / "cache")}
    expected = observe(Engine.of(folder, **LIMITS, **settings))
    for _ in range(2):
        with others.engine(folder, **settings) as engine:
            assert observe(engine) == expected
    assert len(list((tmp_path / "cache").glob("*.weights"))) == 3


def test_a_quantised_checkpoint_has_no_tensor_left_over(others, tmp_path):
    quantised, floats = save_packed(tmp_path, "awq")
    with others.engine(quantised) as engine:
        assert_matches_reference(engine, floats)


def test_a_gguf_file_is_divided(others, tmp_path):
    original = save_original(tmp_path / "original", "llama")
    with others.engine(convert(llama_cpp_source(), original, tmp_path / "model.gguf", "MOSTLY_Q8_0")) as engine:
        assert_matches_reference(engine, original, lengths=(40, 5), new_tokens=3, width=2)


@pytest.mark.parametrize(("name", "partition"), [("qwen3_vl", "2,1"), ("gemma3", None), ("gemma4", "1,2")])
def test_later_stages_place_the_images_that_the_first_encodes(name, partition, others, tmp_path):
    folder, picture = vision_families.save_variant(tmp_path, name), vision_families.picture
    parts = [vision.text(5), picture(name, 0), vision.text(9), picture(name, 1, 4), vision.text(3)]
    broken = picture(name, 2)._replace(
        inputs=picture(name, 2).inputs | {"pixel_values": parts[1].inputs["pixel_values"][..., :2]}
    )
    with others.engine(folder, pipeline_partition=partition, max_sequences=4) as engine:
        good = vision.submit(engine, parts, logprobs=0, score_prompt=True)
        bad = vision.submit(engine, [vision.text(2), broken, vision.text(2)])
        engine.finish()
    vision_families.assert_as_in_reference(good, folder, parts)
    assert "the vision tower failed on an image" in bad.endings[0].reason


def test_an_encoder_alone_is_refused():
    with pytest.raises(StartupError, match="divides a decoder's layers, and this model has none"):
        choose_stage(Settings(model="unused", pipeline_parallel=2), ENCODERS["bert"].read({"vocab_size": 9}), 0)


def partition_of(stored, stages, given=None):
    settings = Settings(model="unused", pipeline_parallel=stages, pipeline_partition=given)
    return choose_stage(settings, read_model_config(stored), 0).partition


def shape(name):
    return json.loads((SHAPES / name / "config.json").read_text())


def test_stages_with_the_embedding_or_the_head_have_fewer_layers():
    assert partition_of(shape("llama-3.1-8b"), 4) == (8, 8, 9, 7)
    assert partition_of(shape("qwen3-0.6b"), 2) == (16, 12)
    assert partition_of(shape("qwen3-0.6b"), 28) == (1,) * 28


@pytest.mark.parametrize(
    ("stored", "stages", "given", "cause"),
    [
        (shape("llama-3.1-8b"), 33, None, "is 33, and the decoder has only 32 layers"),
        (shape("llama-3.1-8b"), 2, "16,15", "adds up to 31 layers, and the decoder has 32"),
        (shape("qwen3.5-0.8b"), 7, None, "7 is too many for this model: each stage needs an attention layer"),
        (shape("qwen3.5-0.8b"), 2, "3,21", "layers 0 to 2 cannot be a stage, since each stage needs an attention"),
        (SHARED_KV | {"model_type": "gemma4_text"}, 2, "3,3", "must be with the one whose KV it shares"),
    ],
)
def test_what_cannot_be_divided_is_refused_before_any_download(stored, stages, given, cause):
    with pytest.raises(StartupError, match=cause):
        partition_of(stored, stages, given)

"""Images with the engine's other features: its caches, its budgets, and all that can interrupt a request."""

import json
import random
import shutil
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from octavo.protocol.messages.requests import Abort
from octavo.worker.startup.sizing import MemoryProfiler
from support.adapters import save_adapter, with_adapter
from support.engine import CLIENT, Engine
from support.speculation import FEW, acceptance
from support.vision import (
    Picture,
    ask,
    picture,
    reference_answers,
    reference_inputs,
    save_vision_model,
    submit,
    text,
)

A, B = (picture("idefics3", seed, 4) for seed in range(2))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_vision_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def started(folder):
    return Engine.of(folder, step_tokens=48, max_sequences=6, lora_slots=1)


def new_session(started, pages=None, **images):
    """A new scheduler for the same runner, which still has whatever the last one left."""
    capacity = started.capacity
    engine = Engine(
        started.runner, replace(capacity, pages=pages or capacity.pages, images=replace(capacity.images, **images))
    )
    engine.run_folder = started.run_folder
    return engine


@pytest.fixture
def engine(started):
    return new_session(started)


def sent_images(engine):
    return sum(bool(work.inputs) for step in engine.steps for work in step.image_work)


def test_two_images_under_one_prompt_share_only_the_pages_before_them(engine, folder):
    first, second = ([text(20), one, text(20, 1)] for one in (A, B))
    outcomes = [ask(engine, parts) for parts in (first, second, first)]
    assert [one.cached_tokens for one in outcomes] == [0, 16, 64]
    assert outcomes[0].seqs == outcomes[2].seqs != outcomes[1].seqs == reference_answers(folder, second)


def test_an_image_is_sent_and_encoded_once_for_each_cache_scope(engine, folder):
    together = [submit(engine, [text(3, seed), A, text(2), A, text(4, seed)]) for seed in range(3)]
    assert ask(engine, parts := [text(9, 7), A, text(2)]).seqs == reference_answers(folder, parts)
    assert (sent_images(engine), [one.endings for one in together]) == (1, [[None]] * 3)
    assert ask(engine, parts, scope=b"salt").cached_tokens == 0
    assert sent_images(engine) == 2


def test_an_image_in_a_cached_prefix_is_not_encoded_though_its_embeddings_are_gone(started):
    engine = new_session(started, cache_tokens=64)
    for one in (A, B, A):
        ask(engine, [one, text(20)])
    assert (sent_images(engine), len(engine.runner.executor.images.embeddings)) == (2, 1)


def test_a_large_image_takes_many_steps_and_holds_up_neither_text_nor_a_small_image(engine, folder):
    stream, large = engine.submit(text(3), 200), [picture("idefics3", 0, 30), text(2)]
    outcome = submit(engine, large)
    engine.turn()
    others = [submit(engine, parts, 2) for parts in ([text(60)], [picture("idefics3", 1, 1), text(2)])]
    while not all(one.endings for one in others):
        engine.turn()
    assert not outcome.tokens and len(stream.tokens) >= len(engine.steps) - 1
    blocks, calls = engine.runner.executor.images.tower.transformer.blocks, []
    with pytest.MonkeyPatch.context() as patch:
        for block in blocks:
            patch.setattr(
                block, "qkv", lambda x, batch, own=block.qkv: calls.append(len(engine.steps)) or own(x, batch)
            )
        engine.finish()
    assert max(map(calls.count, calls)) <= 2 * len(blocks), "a step took more than two tiles"
    assert outcome.seqs == reference_answers(folder, large)


def test_an_image_that_fails_ends_only_its_own_requests(engine, folder):
    bad = Picture(A.tokens[10:], A.inputs), Picture(B.tokens, {"pixel_values": B.inputs["pixel_values"][:, :, :2]})
    parts = [text(4), picture("idefics3", 2, 3), text(3)]
    good, *failed = (submit(engine, one, 30, seqs=2) for one in (parts, *([one, text(20)] for one in bad)))
    engine.finish()
    assert "the vision tower failed on an image: ValueError: it gives 36 embeddings" in failed[0].endings[0].reason
    assert "the vision tower failed" in failed[1].endings[0].reason
    assert [one.seqs for one in failed] == [[[], []]] * 2
    assert (good.seqs, engine.scheduler.load().preemptions) == (reference_answers(folder, parts, 30) * 2, 0)
    assert ask(engine, [A, text(20)]).seqs == reference_answers(folder, [A, text(20)])


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ([text(2), A], "some token must follow"),
        ([picture("idefics3", 0, 8), text(1)], "takes 72 tokens, and the limit is 64"),
        ([picture("idefics3", 0, 5), text(1)], "takes 49 tokens, and a step has room for 42"),
    ],
)
def test_an_image_that_could_never_run_is_refused(started, parts, cause):
    outcome = submit(engine := new_session(started, cache_tokens=64, whole_spans=True), parts)
    engine.finish()
    assert cause in outcome.endings[0].reason


def test_choices_beams_and_scores(engine, folder):
    parts = [text(5), A, text(1)]
    assert ask(engine, parts, seqs=3, score_prompt=True).seqs == reference_answers(folder, parts) * 3
    parts = [text(6), B, text(1)]
    expected = reference_answers(folder, parts, num_beams=3, num_return_sequences=3)
    assert ask(engine, parts, seqs=3, beams={}).seqs == expected


@pytest.mark.parametrize("seed", range(4))
def test_answers_survive_small_caches_preemption_aborts_and_failed_steps(started, seed, monkeypatch):
    """With odd seeds, no step may end within an image."""
    pick, pictures = random.Random(seed), [picture("idefics3", one, 1 + one % 4) for one in range(7)]
    calm, asked = new_session(started), []
    for _ in range(14):
        parts = [
            one for _ in range(pick.randint(0, 3)) for one in (text(pick.choice([0, 3, 17])), pick.choice(pictures))
        ]
        options = pick.choice([{}, {"seqs": 3, "temperature": 1.0}, {"seqs": 2, "beams": {}}])
        parts, count = [*parts, text(pick.randint(1, 20), pick.random())], pick.randint(1, 24)
        asked.append((parts, count, options, ask(calm, parts, count, **options).seqs))
    engine = new_session(started, pages=20, cache_tokens=pick.choice([64, 128]), whole_spans=bool(seed % 2))
    encoder, failures, outcomes, aborted = engine.runner.executor.images, {9, 40}, [], set()

    def gather(slots, starts, counts, own=encoder.gather):
        for slot, end in zip(slots, starts + counts, strict=True) if seed % 2 else ():
            assert not any(span.positions[0] < end <= span.positions[-1] for span in encoder.spans.get(slot, ()))
        assert len(encoder.embeddings) <= 2 and len(engine.steps) not in failures
        return own(slots, starts, counts)

    monkeypatch.setattr(encoder, "gather", gather)
    for parts, count, options, _ in asked:
        outcomes.append(submit(engine, parts, count, **options))
        for _ in range(pick.randint(0, 4)):
            engine.turn()
        if pick.random() < 0.2:
            aborted.add(victim := pick.choice(outcomes).id)
            engine.scheduler.handle(CLIENT, Abort(victim))
    engine.finish()
    assert engine.scheduler.load().preemptions
    for outcome, (*_, expected) in zip(outcomes, asked, strict=True):
        assert outcome.id in aborted or (outcome.endings, outcome.seqs) == ([None], expected)


def test_a_new_session_inherits_no_images(started, folder):
    submit(engine := new_session(started), [A, text(3)], 50)
    for _ in range(8):
        engine.turn()
    engine = new_session(started)
    assert ask(engine, [text(40)]).seqs == reference_answers(folder, [text(40)])
    assert (engine.scheduler.load().preemptions, engine.runner.executor.images.embeddings) == (0, {})


def test_drafts_change_no_token(folder):
    engine, parts = Engine.of(folder, speculate="ngram"), [text(4), A, text(3)]
    expected = reference_answers(folder, parts, 24, sequence_bias=[[[5], 30.0], [[6], 30.0]])
    assert ask(engine, parts, 24, **FEW).seqs == expected
    assert acceptance(engine) > 0


def test_an_adapter_takes_images_unless_it_changes_the_tower(engine, folder, tmp_path):
    trained, untouched = (
        save_adapter(folder, tmp_path / "both", r=4, target_modules=["q_proj", "v_proj"]),
        tmp_path / "text",
    )
    tensors = load_file(weights := Path(shutil.copytree(trained, untouched), "adapter_model.safetensors"))
    save_file({key: one * ("vision" not in key or "lora_A" in key) for key, one in tensors.items()}, weights)
    parts = [text(4), A, text(3)]
    with torch.no_grad():
        logprobs = with_adapter(folder, str(untouched))(**reference_inputs(parts)).logits[0, -1].log_softmax(-1)
    [scores] = ask(engine, parts, 1, adapter=engine.store(untouched), logprobs=3).scores
    assert scores.top_logprobs == pytest.approx(logprobs.topk(3).values.tolist(), abs=2e-4)
    for _ in range(2):  # before the adapter has been read, and after
        refused = submit(engine, parts, adapter=engine.store(trained))
        assert ask(engine, [text(5)], adapter=engine.store(trained)).tokens
        assert "this adapter changes the vision tower" in refused.endings[0].reason


def test_a_quantised_decoder_keeps_its_tower_in_floats_with_the_weight_cache_too(started, folder, tmp_path, caplog):
    caplog.set_level("INFO")
    engines = [
        Engine.of(folder, quantize="int8", kv_cache_dtype="float32", weight_cache_folder=str(tmp_path))
        for _ in range(2)
    ]
    assert "mapped" in caplog.text
    answers = [ask(engine, [A, text(3)]).seqs for engine in (*engines, new_session(started))]
    [[ours], [cached], [exact]] = (one.runner.executor.images.embeddings.values() for one in (*engines, started))
    assert answers[0] == answers[1] and torch.equal(ours, exact) and torch.equal(cached, exact)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("stripped", "has no tensor model.vision_model"),
        ("extended", "has no place for 1 tensors"),
        ("unknown", "the activation 'mish' is not supported"),
        ("unwanted", "--language-model-only"),
    ],
)
def test_without_a_usable_tower_the_model_serves_text(folder, tmp_path, change, cause):
    own = Path(shutil.copytree(folder, tmp_path / "model"))
    tensors, stored = load_file(own / "model.safetensors"), json.loads((own / "config.json").read_text())
    if change == "stripped":
        tensors = {name: one for name, one in tensors.items() if "vision" not in name}
    elif change == "extended":
        tensors["model.vision_model.encoder.layers.0.layer_scale"] = torch.ones(48)
    elif change == "unknown":
        stored["vision_config"]["hidden_act"] = "mish"
    save_file(tensors, own / "model.safetensors")
    (own / "config.json").write_text(json.dumps(stored))
    engine = Engine.of(own, language_model_only=change == "unwanted")
    assert engine.capacity.images is None and cause in engine.capacity.why_no_images
    refused = submit(engine, [A, text(1)])
    assert ask(engine, [text(9)]).seqs == reference_answers(folder, [text(9)])
    assert refused.endings[0].reason == "this model takes no images"


def test_little_memory_lowers_the_limit_on_an_image(tmp_path, monkeypatch, caplog):
    """The largest image alone would take 200 MB."""
    monkeypatch.setattr(MemoryProfiler, "spare_bytes", lambda _: 180 << 20)
    engine = Engine.of(save_vision_model(tmp_path, "mistral3"), max_length=20_000)
    assert (engine.capacity.images.cache_tokens, engine.capacity.max_length) == (4096, 20_000)
    assert "memory allows images of 4096 tokens" in caplog.text


def test_a_checkpoint_may_quantise_its_tower(folder, tmp_path):
    stored, widened = (Path(shutil.copytree(folder, tmp_path / name)) for name in ("fp8", "floats"))
    tensors, config = load_file(stored / "model.safetensors"), json.loads((stored / "config.json").read_text())
    names = [name for name in tensors if "layers" in name and tensors[name].ndim == 2 and "self_attn" in name]
    codes = {name: (tensors[name] * 64).to(torch.float8_e4m3fn) for name in names}
    scales = {f"{name}_scale_inv": torch.full((1, 1), 1 / 64) for name in names}
    save_file(tensors | codes | scales, stored / "model.safetensors")
    save_file(tensors | {name: one.float() / 64 for name, one in codes.items()}, widened / "model.safetensors")
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (stored / "config.json").write_text(json.dumps(config))
    parts = [text(4), A, text(3)]
    assert ask(Engine.of(stored), parts).seqs == reference_answers(str(widened), parts)

"""The families whose images change the decoder too, by M-RoPE, DeepStack or attention in both directions."""

import functools

import pytest

from support.card import stand_in
from support.engine import Engine
from support.speculation import FEW, acceptance
from support.triton_kernels import DEVICE
from support.vision import ask, submit, text
from support.vision_families import VARIANTS, assert_as_in_reference, picture, reference_answers, save_variant


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda name: save_variant(tmp_path_factory.mktemp("model"), name))


def two_images(name, seed=0):
    return [text(5, seed), picture(name, seed, 5), text(14, 1), picture(name, seed + 1, 1), text(7, 2)]


@pytest.mark.parametrize(
    ("name", "kernels"), [*((name, "auto") for name in VARIANTS), ("qwen3_vl", "torch"), ("gemma4", "torch")]
)
def test_several_images_over_several_turns(saved, name, kernels, caplog):
    """Gemma's steps are widened to hold an image. Qwen's cut its images, and some have only the text between two."""
    folder, parts = saved(name), two_images(name)
    engine = Engine.of(folder, cpu_kernels=kernels, step_tokens=7, max_sequences=2)
    for turn in range(2):
        outcome = ask(engine, parts, score_prompt=not turn, logprobs=0)
        assert_as_in_reference(outcome, folder, parts)
        parts += [outcome.tokens, text(3, 3), picture(name, 2, 3), text(4, 4)]
    assert outcome.cached_tokens >= 32
    # Text gets a slot that had images.
    assert_as_in_reference(ask(engine, [text(9)], logprobs=0), folder, [text(9)])
    assert "cannot be recorded" not in caplog.text


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5", "gemma3"])
def test_a_prefix_that_ends_inside_an_image_and_choices_and_beams(saved, name):
    """A recurrent state is saved some way before a prompt's end."""
    folder, shared = saved(name), [text(42), picture(name, 0, 3), text(16 if name == "qwen3_5" else 0)]
    engine = Engine.of(folder, step_tokens=20, max_sequences=4)
    ask(engine, [*shared, text(2, 1)])
    outcome = ask(engine, parts := [*shared, text(3, 2)], logprobs=0)
    assert outcome.cached_tokens == 48
    assert_as_in_reference(outcome, folder, parts)
    parts = [text(26, 3), picture(name, 1, 3), text(1)]
    assert ask(engine, parts, seqs=3).seqs == reference_answers(folder, parts) * 3
    parts = [text(26, 4), picture(name, 2, 3), text(1)]
    assert ask(engine, parts, seqs=3, beams={}).seqs == reference_answers(
        folder, parts, num_beams=3, num_return_sequences=3
    )


@pytest.mark.parametrize(("name", "cache_tokens"), [("qwen3_vl", 160), ("qwen3_5", 464), ("gemma4", 112)])
def test_preempted_requests_resume_beside_text(saved, name, cache_tokens):
    folder, prompts = saved(name), [two_images(name), [text(30)], two_images(name, 5)]
    engine = Engine.of(folder, step_tokens=16, max_sequences=3, kv_cache_tokens=cache_tokens, max_length=96)
    outcomes = [submit(engine, parts, 36, logprobs=0) for parts in prompts]
    engine.finish()
    assert engine.scheduler.load().preemptions
    for outcome, parts in zip(outcomes, prompts, strict=True):
        assert_as_in_reference(outcome, folder, parts)


def test_a_draft_model_that_sees_no_images_changes_no_token(saved):
    folder, parts = saved("qwen3_5"), two_images("qwen3_5")
    engine = Engine.of(folder, speculate=folder)
    outcome = ask(engine, parts, 24, logprobs=0, **FEW)
    assert_as_in_reference(outcome, folder, parts, sequence_bias=[[[5], 30.0], [[6], 30.0]])
    assert 0 < acceptance(engine) < 1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # padding tokens hold whatever their memory did
@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_the_gpu_path_with_its_graphs(name, tmp_path, monkeypatch):
    """The model is as small as can be, since the interpreter takes a while over every launch."""
    small = {"num_hidden_layers": 2, "num_attention_heads": 1, "num_key_value_heads": 1}
    tower = VARIANTS[name]["vision_config"] | ({"deepstack_visual_indexes": [0]} if name == "qwen3_vl" else {})
    folder = save_variant(tmp_path, name, text_config=VARIANTS[name]["text_config"] | small, vision_config=tower)
    if DEVICE.type == "cpu":
        stand_in(monkeypatch, checked=False)
    sizes = {"max_sequences": 1, "step_tokens": 8, "max_length": 64, "kv_cache_tokens": 256}
    engine = Engine.of(folder, device=DEVICE.type, dtype="float32", gpu_trial=["step-graphs"], **sizes)
    parts = [text(2), picture(name, 0), text(10, 1)]
    assert_as_in_reference(ask(engine, parts, 3, logprobs=0), folder, parts)

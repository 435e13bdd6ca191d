"""A tiny random Whisper against `transformers`, on each back end."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from octavo.protocol.errors import StartupError
from octavo.protocol.messages.sampling import TimestampRules
from support.adapters import save_adapter
from support.card import stand_in
from support.engine import Engine
from support.models import VOCAB, random_ids, reference_model, save_model
from support.triton_kernels import DEVICE, triton_kernels

START, END, FIRST_TIMESTAMP = [0, 3, 4], VOCAB - 60, VOCAB - 50
RULES = {"timestamps": TimestampRules(FIRST_TIMESTAMP, 6, END), "banned_sequences": [[FIRST_TIMESTAMP - 1]]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("whisper"), "whisper")


def expected_tokens(model, window, count, beams=1):
    config = transformers.GenerationConfig(max_new_tokens=count, num_beams=beams, eos_token_id=END, pad_token_id=END)
    config.no_timestamps_token_id, config.max_initial_timestamp_index = FIRST_TIMESTAMP - 1, 5
    [tokens] = transformers.GenerationMixin.generate(
        model,
        torch.tensor(window).view(1, -1, model.config.num_mel_bins).mT,
        config,
        [transformers.WhisperTimeStampLogitsProcessor(config, len(START))],
        decoder_input_ids=torch.tensor([START]),
    )
    return tokens[len(START) :].tolist()


def assert_parity(engine, model, widths=(1, 3, 1, 2), count=24, **options):
    prompts, outcomes = [random_ids(5 + number) for number in range(len(widths))], []
    for prompt, width in zip(prompts, widths, strict=True):
        search = {"beams": {"returned": 1}} if width > 1 else {}
        outcomes.append(
            engine.submit(prompt, count, width, start=START, end_token_ids=[END], **RULES, **search, **options)
        )
    engine.finish()
    expected = [
        expected_tokens(model, engine.window(one), count, own) for one, own in zip(prompts, widths, strict=True)
    ]
    assert [outcome.tokens for outcome in outcomes] == expected
    assert len(set(map(tuple, expected))) == len(widths)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"step_tokens": 32},
        {"cpu_kernels": "torch", "step_tokens": 32},
        {"kv_cache_tokens": 240, "max_sequences": 8},
    ],
    ids=["whole", "chunked", "torch", "preempted"],
)
def test_tokens_and_timestamps_equal_transformers(folder, settings):
    engine = Engine.of(folder, **settings)
    assert_parity(engine, reference_model(folder), count=44 if "kv_cache_tokens" in settings else 24)
    assert bool(engine.scheduler.load().preemptions) == ("kv_cache_tokens" in settings)


def test_an_adapter_changes_the_encoder_and_the_decoder_as_in_peft(folder, tmp_path):
    import peft

    adapter = save_adapter(folder, tmp_path, r=4, target_modules=["q_proj", "k_proj", "v_proj", "fc1"])
    merged = peft.PeftModel.from_pretrained(reference_model.__wrapped__(folder), adapter).merge_and_unload()
    engine = Engine.of(folder, lora_slots=1)
    assert_parity(engine, merged, (1, 2), adapter=engine.store(adapter))


def test_a_window_that_was_heard_is_not_encoded_again(folder):
    engine = Engine.of(folder)
    assert [engine.generate(prompt, 2).cached_tokens for prompt in ([1, 2], [1, 3], [1, 2])] == [0, 0, 70]


def test_a_cache_too_small_for_a_window_is_refused(folder):
    with pytest.raises(StartupError, match="cannot hold 70 positions of sound and 48 tokens"):
        Engine.of(folder, kv_cache_tokens=96)


@pytest.mark.slow
def test_the_triton_kernels_give_the_same_tokens(tmp_path, monkeypatch):
    triton_kernels()
    sizes = {"d_model": 32, "encoder_attention_heads": 2, "decoder_attention_heads": 2, "max_source_positions": 20}
    folder = save_model(tmp_path, "whisper", encoder_layers=1, decoder_layers=1, max_target_positions=16, **sizes)
    if DEVICE.type == "cpu":
        stand_in(monkeypatch, checked=False)
    engine = Engine.of(folder, device=DEVICE.type, dtype="float32", max_sequences=2, step_tokens=40, speculate="off")
    assert engine.paths.triton
    assert_parity(engine, reference_model(folder), (1, 1), count=4)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_no_step_compiles_or_syncs_after_warm_up_and_the_ranks_agree(tmp_path):
    """The sizes are large-v3's, with one layer of each kind."""
    triton_kernels()
    config = {"model_type": "whisper", "vocab_size": 51866, "d_model": 1280, "num_mel_bins": 128}
    for side in ("encoder", "decoder"):
        config |= {f"{side}_layers": 1, f"{side}_attention_heads": 20, f"{side}_ffn_dim": 5120}
    (tmp_path / "config.json").write_text(json.dumps(config))
    options = ["--settings", json.dumps({"tensor_parallel": 2, "max_sequences": 20}), "--requests", "12"]
    command = [sys.executable, "-m", "support.dry_run_models", tmp_path, *options, "--compile", "_process_logits"]
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    run = subprocess.run(command, cwd=Path(__file__).parents[2], env=env, capture_output=True, text=True)
    assert ": passed" in run.stdout, run.stdout + run.stderr

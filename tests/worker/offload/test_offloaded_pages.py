"""A prefix that comes back from host memory or the folder gives the very same answer, whatever the model keeps."""

import os
import shutil
from pathlib import Path

import pytest
import torch

from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import StartupError
from octavo.worker.startup import share
from octavo.worker.startup.startup import start_runner
from support import vision
from support.adapters import KINDS, save_adapter
from support.engine import Engine
from support.hybrids import save_hybrid
from support.models import random_ids, reference_tokens, save_model
from support.offload import answer, finish_writes, page_files, restarted
from support.pooling import Pooling, save_checkpoint
from support.speculation import FEW, acceptance

SMALL = {"kv_cache_tokens": 512, "max_length": 128, "max_sequences": 4, "step_tokens": 48}
PROMPT = random_ids(100)
REQUESTS = [{"logprobs": 2}, {"seqs": 3, "temperature": 1.0, "logprobs": 0}, {"seqs": 2, "beams": {}}]
KINDS_OF_CACHE = {
    "full attention": ("llama", {}),
    "int8": ("llama", {"kv_cache_dtype": "int8"}),
    "torch's layout, in fp8": ("llama", {"cpu_kernels": "torch", "kv_cache_dtype": "fp8"}),
    "sliding windows": ("gemma3_text", {}),
    "latent and sparse": ("deepseek_v32", {}),
    "cross-attention": ("t5", {}),
    "recurrent": ("hybrid", {"kv_cache_tokens": 2048}),
}


def push_out(engine):
    """Runs other prompts until the device has evicted all that it had."""
    for seed in range(1, 3 + engine.capacity.cache_tokens // 96):
        engine.generate(random_ids(100, seed), 1)


@pytest.mark.parametrize("kind", KINDS_OF_CACHE)
def test_each_kind_of_cache_comes_back_from_each_tier(kind, tmp_path):
    family, settings = KINDS_OF_CACHE[kind]
    model = save_hybrid(tmp_path / "model") if family == "hybrid" else save_model(tmp_path / "model", family)
    tiers = {"kv_offload_gb": 0.02, "kv_offload_folder": str(tmp_path / "kv")}
    engine = Engine.of(model, **SMALL | tiers | settings)
    for options in REQUESTS:  # a recurrent model's rounding depends on where its checkpoints are
        engine.generate(PROMPT, 1, **options)
    on_device = [engine.generate(PROMPT, 8, **options) for options in REQUESTS]
    assert on_device[0].cached_tokens >= 80
    if not settings.get("kv_cache_dtype"):
        assert on_device[0].tokens == reference_tokens(model, PROMPT, 8)

    def check(engine, options, expected):
        before = engine.scheduler.load().offload_hit_tokens
        again = engine.generate(PROMPT, 8, **options)
        assert answer(again) == answer(expected)
        assert engine.scheduler.load().offload_hit_tokens - before == again.cached_tokens >= on_device[0].cached_tokens

    for options, expected in zip(REQUESTS, on_device, strict=True):
        check(engine := restarted(engine), options, expected)
    push_out(engine)
    finish_writes(engine)
    for path in page_files(tmp_path / "kv"):
        path.unlink()
    check(engine, REQUESTS[0], on_device[0])


def test_a_preempted_request_resumes_from_host_memory_alone(tiny):
    engine = Engine.of(tiny, **SMALL | {"kv_cache_tokens": 192, "kv_offload_gb": 0.01})
    prompts = [random_ids(40, seed) for seed in range(3)]
    outcomes = [engine.submit(prompt, 80) for prompt in prompts]
    engine.finish()
    assert [one.tokens for one in outcomes] == [reference_tokens(tiny, prompt, 80) for prompt in prompts]
    resumed = [seq for step in engine.steps for new in step.admissions for seq in new.seqs if seq.output]
    assert resumed and all(40 + len(seq.output) // 4 - seq.cached_tokens <= 16 for seq in resumed)


@pytest.mark.parametrize("options", [{}, {"seqs": 2, "beams": {}}])
def test_pages_are_written_while_their_request_still_runs(tiny, tmp_path, options):
    engine = Engine.of(tiny, **SMALL, speculate="off", kv_offload_folder=str(tmp_path))
    outcome, counts = engine.submit(PROMPT[:40], 50, **options), []
    while not outcome.endings:
        engine.runner.page_store.folder.finish_writes(60)
        counts.append(len(page_files(tmp_path)))
        engine.turn()
    assert sorted(set(counts)) == ([0, 2] if options else [0, 2, 3, 4, 5])


def test_a_draft_models_pages_come_back_too(tiny, tmp_path):
    engine = Engine.of(tiny, **SMALL, speculate=tiny, kv_offload_folder=str(tmp_path))
    expected = engine.generate(PROMPT, 24, **FEW)
    again = (engine := restarted(engine)).generate(PROMPT, 24, **FEW)
    assert (again.tokens, again.cached_tokens) == (expected.tokens, 96)
    assert acceptance(engine) > 0.9


def test_salts_and_adapters_stay_apart_and_an_answer_is_kept_for_the_next_turn(tiny, tmp_path):
    adapter = save_adapter(tiny, tmp_path / "adapter", **KINDS["query and value"])
    engine = Engine.of(tiny, **SMALL, lora_slots=1, kv_offload_folder=str(tmp_path / "kv"))
    own = {"scope": b"tenant", "adapter": engine.store(adapter)}
    history = PROMPT[:50] + engine.generate(PROMPT[:50], 40, **own).tokens
    expected, engine = engine.generate(history, 8, **own), restarted(engine)
    for other in ({}, {"scope": b"tenant"}, own | {"scope": b"other"}):
        assert engine.generate(history, 1, **other).cached_tokens == 0
    again = engine.generate(history, 8, **own)
    assert (again.tokens, again.cached_tokens) == (expected.tokens, 80)


def test_a_stored_image_is_not_encoded_again_and_a_failed_one_is_never_stored(tmp_path):
    engine = Engine.of(vision.save_vision_model(tmp_path / "model"), **SMALL, kv_offload_folder=str(tmp_path / "kv"))
    first, second = (vision.picture("idefics3", seed, 4) for seed in range(2))
    failed = vision.submit(engine, [vision.Picture(first.tokens[10:], first.inputs), vision.text(40)])
    finish_writes(engine)
    assert "the vision tower failed" in failed.endings[0].reason
    assert not page_files(tmp_path / "kv")
    expected = vision.ask(engine, parts := [vision.text(20), first, vision.text(20, 1)])
    again = vision.ask(engine := restarted(engine), parts)
    assert (again.seqs, again.cached_tokens) == (expected.seqs, 64)
    assert not any(step.image_work for step in engine.steps)
    assert vision.ask(restarted(engine), [parts[0], second, parts[2]]).cached_tokens == 16


def test_pages_that_led_to_nan_leave_every_tier(tiny, tmp_path):
    engine = Engine.of(tiny, **SMALL, kv_offload_gb=0.01, kv_offload_folder=str(tmp_path))
    prompt = [token % 300 for token in PROMPT]
    engine.generate(prompt, 1)
    finish_writes(engine)
    stored = page_files(tmp_path)
    push_out(engine)
    engine.runner.executor.model.embed_tokens.table[330] = torch.nan
    poisoned = engine.submit([*prompt, 330], 1)
    finish_writes(engine)
    assert "not finite" in poisoned.endings[0].reason
    assert len(stored) == 6 and not any(path.exists() for path in stored)
    assert engine.generate(prompt, 1).cached_tokens == 0


def test_nothing_is_written_from_a_failed_step_until_the_scheduler_has_started_over(tiny, tmp_path, monkeypatch):
    engine = Engine.of(tiny, **SMALL, kv_offload_folder=str(tmp_path))
    apply = engine.runner.input_batch.apply

    def spoil(step):
        if len(engine.steps) == 4:  # the prompt's last step has run, and its pages are about to be asked for
            for cache in engine.runner.kv_cache.tensors:
                cache.fill_(1)
            raise MemoryError
        apply(step)

    monkeypatch.setattr(engine.runner.input_batch, "apply", spoil)
    assert engine.generate(PROMPT, 8).tokens == (expected := reference_tokens(tiny, PROMPT, 8))
    again = restarted(engine).generate(PROMPT, 8)
    assert (again.tokens, again.cached_tokens, engine.scheduler.load().preemptions) == (expected, 96, 1)


def test_a_page_is_found_only_by_a_model_that_would_compute_the_same_bytes(tiny, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "model")

    def cached_tokens(**settings):
        engine = Engine.of(model, **SMALL | settings, kv_offload_folder=str(tmp_path / "kv"))
        outcome = engine.generate(PROMPT, 1)
        finish_writes(engine)
        return outcome.cached_tokens

    others = [
        {},
        {"kv_cache_dtype": "int16"},
        {"quantize": "int8", "kv_cache_dtype": "float32"},
        {"cpu_kernels": "torch"},
        {"cpu_kernels": "torch", "dtype": "bfloat16"},
        {"cpu_kernels": "torch", "dtype": "float16"},
        {"hf_overrides": {"rope_theta": 500.0}},
        {"random_weights": True},
    ]
    assert [cached_tokens(**settings) for settings in others] == [0] * len(others)
    assert cached_tokens(**others[2]) == 96  # this time its weights come from their cache
    assert cached_tokens(kv_cache_tokens=1024, max_length=256, step_tokens=64, kv_offload_gb=0.01) == 96
    before = (weights := Path(model, "model.safetensors")).stat()
    with weights.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(bytes(4))
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert cached_tokens() == 0


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"kv_offload_gb": 1e-6}, "--kv-offload-gb is too small for one page"),
        ({"kv_offload_gb": 1e5}, "--kv-offload-gb needs 100000.0 GB here"),
        ({"kv_offload_folder": "kv", "kv_offload_folder_gb": 1e-6}, "--kv-offload-folder-gb is too small"),
    ],
)
def test_a_size_that_cannot_work_is_refused(tiny, tmp_path, monkeypatch, settings, cause):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(StartupError, match=cause):
        Engine.of(tiny, **SMALL, **settings)


def test_host_memory_counts_in_a_models_share_of_a_cpu(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(share, "private_bytes", lambda _: 1 << 28)

    def least_bytes(**given):
        own = share.DeviceShare(settings := Settings(model=tiny, device="cpu", **SMALL, **given), None)
        start_runner(settings, 0, tmp_path, share=own)
        return own.memory.least_bytes

    assert 50e6 <= least_bytes(kv_offload_gb=0.05) - least_bytes() < 60e6


def test_a_decoder_that_pools_reuses_stored_pages_and_an_encoder_stores_none(tmp_path):
    inputs, folder = [[token % 200 + 4 for token in PROMPT[:70]]], str(tmp_path / "kv")
    Pooling(save_checkpoint(tmp_path / "bert"), kv_offload_folder=folder).embed(inputs)
    assert not page_files(folder)
    decoder = save_checkpoint(tmp_path / "qwen3", "qwen3")
    expected = (first := Pooling(decoder, task="embed", pooling="lasttoken", kv_offload_folder=folder)).embed(inputs)
    finish_writes(first)
    second = Pooling(decoder, task="embed", pooling="lasttoken", kv_offload_folder=folder)
    assert (second.embed(inputs) == expected).all()
    assert second.scheduler.load().offload_hit_tokens == 64


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", ["llama", "hybrid"])
def test_copies_overlap_with_the_steps_of_other_requests_and_change_no_token(family, device, tmp_path):
    model = save_hybrid(tmp_path / "model") if family == "hybrid" else save_model(tmp_path / "model")
    sizes = {"kv_cache_tokens": 4096, "max_length": 512, "max_sequences": 4, "dtype": "float32"}
    engine = Engine.of(model, device=device, **sizes, kv_offload_gb=0.1, kv_offload_folder=str(tmp_path / "kv"))
    assert engine.runner.page_store._host._rows.is_pinned() == (device == "cuda")
    prompts = [random_ids(400, seed) for seed in range(30)]

    def serve(engine):
        outcomes = [engine.submit(prompt, 12) for prompt in prompts]
        engine.finish()
        return [one.tokens for one in outcomes], min(one.cached_tokens for one in outcomes)

    expected, _ = serve(engine)
    assert serve(engine) == (expected, 384)
    tokens, _ = serve(engine := restarted(engine))
    assert tokens == expected and engine.scheduler.load().offload_hit_tokens > 384

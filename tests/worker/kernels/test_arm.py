"""The Arm builds under QEMU. The doctor's checks reach every kernel, weight format and type of KV cache."""

import pytest
import torch

from octavo.protocol.errors import StartupError
from octavo.worker.doctor.examination import cpu_comparisons
from octavo.worker.kernels.accuracy import compare
from octavo.worker.kernels.choice import choose_library
from octavo.worker.kernels.cpu.library import runnable_builds
from support.arm import SLOW_EMULATED
from support.back_ends import threaded_library
from support.engine import Engine
from support.models import random_ids, reference_tokens

pytestmark = pytest.mark.parametrize("build", SLOW_EMULATED)

CPU = torch.device("cpu")


def test_the_choice_of_build_follows_the_processor(build):
    assert runnable_builds() == [*["dotprod"] * (build == "dotprod"), "neon", "portable"]
    library = choose_library(CPU, "auto")
    assert (library.name, library.has_int8_dots, library.has_bfloat16_dots) == (build, True, False)
    with pytest.raises(StartupError, match=f"--cpu-kernels is avx2, and these can run here: {build}, "):
        choose_library(CPU, "avx2")


def test_the_doctors_checks_pass(build, monkeypatch):
    monkeypatch.setattr("octavo.worker.doctor.panels._TOKENS", (1, 2, 9))
    faults = {one.name: compare(one, CPU, torch.float32)[2] for one in cpu_comparisons(threaded_library(build))}
    assert {"attention", "sampling", "matmul, q4_k by int8"} <= set(faults)
    assert {name: fault for name, fault in faults.items() if fault} == {}


def test_a_model_gives_the_tokens_of_transformers(build, tiny, caplog):
    caplog.set_level("INFO")
    # Each emulated call copies the tensors that it uses, so the KV cache is small.
    prompt, small = random_ids(20), {"max_length": 32, "max_sequences": 2, "kv_cache_tokens": 128}
    engines = (Engine.of(tiny, quantize=kind, **small) for kind in (None, "int8"))
    exact, rounded = (engine.generate(prompt, 5, logprobs=0) for engine in engines)
    assert f"with {build} kernels" in caplog.text
    assert exact.tokens == reference_tokens(tiny, prompt, 5)
    assert 0 < abs(rounded.scores[0].logprob - exact.scores[0].logprob) < 0.25

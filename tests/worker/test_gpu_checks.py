"""What start-up checks on a GPU, with the interpreter standing in for the card."""

import dataclasses
import os
import subprocess
import sys
import sysconfig

import pytest
import torch

from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import StartupError
from octavo.worker.graphs import cuda
from octavo.worker.kernels import choice, reference
from octavo.worker.kernels.accuracy import CheckError, RandomInputs
from octavo.worker.kernels.interface import Experts, Routing
from octavo.worker.kernels.reference import linear
from octavo.worker.model_runner import ModelRunner
from octavo.worker.startup import startup
from octavo.worker.startup.gpu import checks
from octavo.worker.startup.gpu.checked_kernels import CheckedKernels
from octavo.worker.startup.gpu.paths import GpuOptions
from support.card import stand_in
from support.engine import Engine
from support.graphs import capture
from support.models import random_ids, reference_tokens, save_model, smallest_model
from support.parity import VARIANTS
from support.triton_kernels import DEVICE

pytestmark = [
    pytest.mark.skipif(DEVICE.type != "cpu", reason="it injects faults into the stand-in for a card"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # padding holds whatever its memory did
]
SMALL = {"max_sequences": 2, "step_tokens": 24, "max_length": 32, "kv_cache_tokens": 128}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return smallest_model(tmp_path_factory.mktemp("smallest"))


@pytest.fixture(autouse=True)
def card(monkeypatch):
    stand_in(monkeypatch)


def use_kernels(monkeypatch, **replaced):
    """Torch's kernels stand in for Triton's, which is many times quicker than the interpreter."""
    monkeypatch.setattr(choice, "checked_triton_kernels", lambda *_: dataclasses.replace(reference.KERNELS, **replaced))


def test_the_checks_pass_and_leave_nothing_behind(model, caplog):
    caplog.set_level("INFO")
    engine = Engine.of(model, **SMALL, lora_slots=1, max_lora_rank=8)
    assert engine.generate(random_ids(5), 3).tokens == reference_tokens(model, random_ids(5), 3)
    assert not engine.runner.executor.adapters.tables.places.any()
    assert "running Triton kernels with CUDA graphs" in caplog.text
    assert caplog.text.count("`octavo tune`") == 1


def test_the_checks_pass_for_an_encoder_and_for_graphs_of_short_steps(tmp_path):
    folder = save_model(tmp_path, "t5", num_layers=1, num_decoder_layers=1, num_heads=1)
    engine = Engine.of(folder, **SMALL | {"max_sequences": 1, "step_tokens": 8}, gpu_trial=["step-graphs"])
    assert engine.generate(random_ids(5), 2).tokens == reference_tokens(folder, random_ids(5), 2)


@pytest.mark.parametrize(
    ("settings", "path"), [({"enforce_eager": True}, "eager"), ({"gpu_kernels": "torch"}, "torch")], ids=str
)
def test_a_slower_path_can_be_chosen_by_hand(model, settings, path, monkeypatch):
    monkeypatch.setattr(cuda, "cuda_capture", None)
    engine = Engine.of(model, **SMALL | settings)
    assert (engine.paths.path, engine.runner.executor.kernels is reference.KERNELS) == (path, path == "torch")
    assert engine.generate(random_ids(5), 3).tokens == reference_tokens(model, random_ids(5), 3)


def last_row_spoiled(kernel):
    def call(*arguments):
        if callable(result := kernel(*arguments)):
            return last_row_spoiled(result)
        (arguments[1] if result is None else result)[-1] *= 1.5
        return result

    return call


def positions_reversed(tables, rows):
    inputs = reference.KERNELS.advance(tables, rows)
    return dataclasses.replace(inputs, positions=inputs.positions.flip(0))


def worst_token(scores, slots, tables, sampling, chosen):
    reference.KERNELS.select(-scores, slots, tables, sampling, chosen)


WRONG_KERNELS = {
    "normalize": ("norm", {}),
    "activate": ("activation", {}),
    "rotate_and_store": ("RoPE", {}),
    "plan_attention": ("attention", {}),
    "multiply_packed": ("quantised matmul", {"quantize": "int8"}),
    "plan_adapters": ("adapter", {"lora_slots": 1}),
    "multiply_few": ("linear layer", {}, last_row_spoiled(linear.multiply_few)),
    "advance": ("step input", {}, positions_reversed),
    "record": ("token recording", {}, lambda *_: None),
    "select": ("sampling", {}, worst_token),
}


@pytest.mark.parametrize("field", WRONG_KERNELS)
def test_a_wrong_kernel_is_named(model, field, monkeypatch):
    name, settings, *given = WRONG_KERNELS[field]
    use_kernels(monkeypatch, **{field: given[0] if given else last_row_spoiled(getattr(reference.KERNELS, field))})
    with pytest.raises(CheckError, match=f"the {name} kernel"):
        Engine.of(model, **SMALL | settings, enforce_eager=True)


def test_wrong_experts_are_found_and_a_tie_between_experts_is_no_fault():
    rand, route, mix = RandomInputs(DEVICE, torch.float32), reference.KERNELS.route, reference.KERNELS.mix_experts
    x, experts = rand.floats(2, 16), Experts(3, rand.floats(3 * 32, 16), rand.floats(3 * 16, 16), "silu")
    logits, routing = torch.tensor([[1.0, 1.0, 0.0], [0.0, 1.0, 2.0]]), Routing(1)

    def check(**kernels):
        checked = CheckedKernels(dataclasses.replace(reference.KERNELS, **kernels), 0).kernels
        return checked.mix_experts(x, checked.route(logits, routing), experts)

    either_way = [check(route=lambda *_, own=own: route(logits + torch.eye(3)[own] / 1e5, routing)) for own in (0, 1)]
    assert not torch.equal(*either_way)
    with pytest.raises(CheckError, match="the routing kernel"):
        check(route=lambda *_: route(-logits, routing))
    with pytest.raises(CheckError, match="the experts kernel"):
        check(mix_experts=last_row_spoiled(mix))


def test_a_launch_that_a_graph_left_out_is_found(model, monkeypatch):
    def capture_all_but_the_norms(work):
        from octavo.worker.kernels.triton import pointwise

        with monkeypatch.context() as patch:
            patch.setattr(pointwise._normalize, "run", lambda *_, **__: None, raising=False)
            return capture(work)

    monkeypatch.setattr(checks, "check_kernels", lambda *_: None)
    monkeypatch.setattr(cuda, "cuda_capture", lambda: capture_all_but_the_norms)
    with pytest.raises(CheckError, match="the CUDA graph for 1 decoding rows differs from an eager pass"):
        Engine.of(model, **SMALL)


@pytest.mark.parametrize("idle", [0, 1], ids=["forward", "select"])
def test_a_graph_that_does_nothing_is_found_though_the_step_before_gave_the_same(model, idle, monkeypatch):
    def capture_one_kind(work):
        return (lambda: None) if (work.func.__name__ == "_select") == idle else capture(work)

    monkeypatch.setattr(checks, "check_kernels", lambda *_: None)
    monkeypatch.setattr(cuda, "cuda_capture", lambda: capture_one_kind)
    with pytest.raises(CheckError, match="differs from an eager pass"):
        Engine.of(model, **SMALL | {"max_sequences": 1})


def test_a_value_baked_in_at_capture_is_found(model, monkeypatch):
    load, forward, host = ModelRunner._load_decode, ModelRunner._forward_decode, {}

    def forward_from_the_host(runner, rows, with_adapters):
        runner._row_slots[:rows] = torch.from_numpy(host["slots"][:rows].copy())
        forward(runner, rows, with_adapters)

    monkeypatch.setattr(
        ModelRunner, "_load_decode", lambda runner, slots: host.update(slots=slots) or load(runner, slots)
    )
    monkeypatch.setattr(ModelRunner, "_forward_decode", forward_from_the_host)
    monkeypatch.setattr(checks, "check_kernels", lambda *_: None)
    with pytest.raises(CheckError, match="differs from an eager pass"):
        Engine.of(model, **SMALL)


def test_a_lack_of_memory_is_not_blamed_on_the_kernels(model, monkeypatch, tmp_path):
    use_kernels(monkeypatch)
    attempts, settings = [], Settings(model=str(model), device="cpu", kv_cache_tokens=10**12, max_sequences=2)
    with pytest.raises(StartupError, match="Raise --memory-fraction"):
        startup.start_runner(settings, 0, tmp_path, options=GpuOptions(note_attempt=attempts.append))
    assert attempts[-2:] == ["triton", None]


@pytest.mark.parametrize(
    ("lacking", "words"),
    [("compiler", "a C compiler.*apt install gcc"), ("header", r"Python\.h.*-dev"), ("library", "LD_LIBRARY_PATH")],
)
def test_what_triton_lacks_is_named_before_the_model_is_read(lacking, words, monkeypatch, tmp_path):
    from octavo.worker.kernels.triton import compiling

    def fail(_):
        raise AssertionError("libcuda.so cannot found!")

    (tmp_path / "Python.h").touch()
    monkeypatch.setattr(compiling, "count_up", fail)
    monkeypatch.setenv("CC", "no-such-compiler" if lacking == "compiler" else sys.executable)
    monkeypatch.setattr(sysconfig, "get_path", lambda _: tmp_path / "none" if lacking == "header" else tmp_path)
    with pytest.raises(StartupError, match=f"{words}.*--gpu-kernels torch") as raised:
        Engine.of(tmp_path / "no model")
    assert not isinstance(raised.value, CheckError)


def test_tritons_own_failure_without_a_compiler_gets_the_remedy(tmp_path):
    code = (
        "import torch; from octavo.worker.startup.gpu.preflight import check_triton; check_triton(torch.device('cpu'))"
    )
    env = {name: value for name, value in os.environ.items() if name not in ("CC", "TRITON_INTERPRET")}
    run = subprocess.run(
        [sys.executable, "-c", code], env=env | {"PATH": str(tmp_path)}, capture_output=True, text=True
    )
    assert "the GPU kernels need a C compiler, and none is on the PATH" in run.stderr


@pytest.mark.parametrize(
    ("variant", "settings"),
    [
        ("gemma3", {"kv_cache_dtype": "fp8", "lora_slots": 1}),
        ("qwen3 moe", {"quantize": "int8"}),
        ("llama, tied, with biases and MHA", {"quantize": "int4"}),
        ("starcoder", {"speculate": "ngram"}),
        ("t5", {"lora_slots": 1}),
        ("bart", {"kv_cache_dtype": "fp8"}),
    ],
    ids=str,
)
def test_rounding_to_bfloat16_is_not_taken_for_a_fault(variant, settings, tmp_path, monkeypatch):
    use_kernels(monkeypatch)
    model_type, overrides = VARIANTS[variant]
    if "quantize" in settings:  # whole groups of 16
        overrides = overrides | {"moe_intermediate_size": 32}
    engine = Engine.of(
        save_model(tmp_path, model_type, **overrides), **SMALL | settings, dtype="bfloat16", enforce_eager=True
    )
    assert (engine.paths.path, len(engine.generate(random_ids(5), 3).tokens)) == ("eager", 3)

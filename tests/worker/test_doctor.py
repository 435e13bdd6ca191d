import copy
import dataclasses
import json
from typing import get_args

import pytest
import torch

from octavo.protocol.messages.diagnosis import Check
from octavo.worker.doctor import examination
from octavo.worker.kernels import reference
from octavo.worker.kernels.accuracy import compare
from octavo.worker.kernels.cpu.library import runnable_builds
from octavo.worker.kernels.cpu.panels import FLOAT_FORMATS
from octavo.worker.kernels.interface import Inputs, Kernels, PackedFormat, StatePlan
from support.servers import command
from support.triton_kernels import DEVICE, IS_HOPPER, triton_kernels

COMPILED = {"TRITON_INTERPRET": "0"}
# Python runs this in every process. The last build gets a norm that is 1% out, and dies in its matmul.
SABOTAGE = """
import os, sys
if "octavo.worker.doctor" in sys.orig_argv:
    from octavo.worker.kernels.cpu import kernels, library
    right, bind = kernels._normalize, library.Library.bind
    kernels._normalize = lambda on, x, norm: right(on, x, norm) * (1.01 if on.library.name == "portable" else 1)
    def dying(build, function, *arguments):
        if (build.name, function) == ("portable", "matmul"):
            os.kill(os.getpid(), 9)
        return bind(build, function, *arguments)
    library.Library.bind = dying
"""


def spoiled(kernel):
    """The last row of what it returns is 1% out. One that returns nothing does nothing."""

    def call(*arguments):
        result = kernel(*copy.deepcopy(arguments))
        if isinstance(result, Inputs):
            result.slot_mapping[-1] += 1
        elif isinstance(result, StatePlan):
            result.moves[-1] += 1
        elif isinstance(result, torch.Tensor):
            (result := kernel(*arguments))[-1] *= 1.01 if result.is_floating_point() else 2
        return spoiled(result) if callable(result) else result

    return call


OPTIONAL = {"multiply_scaled", "multiply_few", "plan_padded_attention", "run_in_torch"}
# These have cases of their own, in `doctor/panels.py`.
OPTIONAL |= {"multiply_panels", "multiply_side_by_side", "embed_from_panels"}


@pytest.mark.parametrize("field", [one.name for one in dataclasses.fields(Kernels) if one.name not in OPTIONAL])
def test_every_kernel_has_a_case_that_tells_right_from_wrong(field):
    def faults(kernel):
        comparisons = examination.kernel_comparisons(dataclasses.replace(reference.KERNELS, **{field: kernel}))
        return [compare(comparison, torch.device("cpu"), torch.float32)[2] for comparison in comparisons]

    right = getattr(reference.KERNELS, field)
    assert set(faults(lambda *arguments: right(*arguments))) == {None}
    assert {"differs from its reference" in fault for fault in faults(spoiled(right))} == {True}


@pytest.mark.slow
def test_the_triton_kernels_pass():
    triton_kernels()
    checks = [one for one in examination._examine_triton(DEVICE, torch.float16) if isinstance(one, Check)]
    options = {"--quantize fp8", "--quantize int4", "--kv-cache-dtype fp8"}
    assert {check.back_end.partition(",")[0] for check in checks} >= {"Triton", *options}
    assert any(check.case.startswith("linear layer") for check in checks) == (DEVICE.type == "cpu" or IS_HOPPER)
    assert [check for check in checks if check.fault] == []


def test_it_reports_the_machine_and_checks_every_build():
    run = command("doctor", "--device", "cpu", "--json", env=COMPILED)
    report = json.loads(run.stdout)
    assert (run.returncode, report["ok"], report["versions"]["torch"]) == (0, True, torch.__version__), run.stderr
    assert report["devices"][0]["back_ends"]["kernels"].startswith(runnable_builds()[0])
    for build in runnable_builds():
        cases = {check["case"] for check in report["checks"] if check["back_end"] == build}
        formats = (*(one.name.lower() for one in FLOAT_FORMATS.values()), *get_args(PackedFormat), "--quantize int4")
        assert {"attention", "sampling", *(f"matmul, {name}" for name in formats)} <= cases
        assert {"attention, int16 KV cache", "attention, int8 KV cache"} <= cases


def test_a_wrong_kernel_and_a_deadly_one_are_named_and_fail_it(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SABOTAGE)
    run = command("doctor", "--device", "cpu", env=COMPILED | {"PYTHONPATH": str(tmp_path)})
    assert [line.strip() for line in run.stdout.splitlines() if "FAILED" in line] == [
        "FAILED RMSNorm: it differs from its reference by 1.00%",
        "FAILED LayerNorm: it differs from its reference by 1.00%",
        "FAILED latent attention: the process ended with Killed",  # the first case that has a matmul
    ]
    assert (run.returncode, run.stderr.splitlines()[-1][:12]) == (1, "error: 3 of ")

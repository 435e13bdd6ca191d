import contextlib

import pytest

from support import arm, triton_kernels


@pytest.fixture(autouse=True, params=["default", *["overlap"] * triton_kernels.IS_HOPPER])
def launches(request, monkeypatch):
    monkeypatch.setattr(triton_kernels, "OVERLAP", request.param == "overlap")


@pytest.fixture(autouse=True)
def emulation(request):
    params = request.node.callspec.params.values()
    values = [one for param in params for one in (param if isinstance(param, tuple) else [param])]
    build = next((one for one in values if isinstance(one, arm.Emulated)), None)
    with arm.emulating(build) if build else contextlib.nullcontext():
        yield

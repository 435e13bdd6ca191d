import gc
import os
import pickle
import shutil
import tempfile
from pathlib import Path

# Two tests run at a time, and OpenMP's threads are many times slower when they share cores. numpy reads this on import.
os.environ["OMP_NUM_THREADS"] = "1"

import pytest
import torch
from hypothesis import HealthCheck, settings

gc.disable()  # until the tests are collected
torch.set_num_threads(1)
# Servers load real checkpoints sooner into huge pages.
os.environ["THP_MEM_ALLOC_ENABLE"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# Without a card, Triton kernels run under its interpreter. It must be chosen before they are imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
for name in [name for name in os.environ if name.startswith(("OCTAVO_", "VLLM_API_KEY"))]:
    del os.environ[name]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")

pytest_plugins = ["quick", "support.fixtures", "support.agents"]


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop():
    """What has been imported lives to the end, and scanning it for garbage would take a tenth of the tests' time."""
    gc.freeze()
    gc.set_threshold(10_000, 5, 5)
    gc.enable()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session", autouse=True)
def private_run_dir():
    """Keeps the tests' deployments apart from the user's own, and stops any that a failed test left."""
    from huggingface_hub.constants import HF_HOME

    from octavo.protocol.config import deployments

    os.environ["OCTAVO_RUN_DIR"] = folder = tempfile.mkdtemp(prefix="octavo-tests-", dir="/tmp")
    os.environ["OCTAVO_TUNING_DIR"] = f"{folder}-tuning"  # so that the user's own records are not used
    # The weight cache is private too, but downloads stay where they were.
    os.environ["HF_HOME"], os.environ["XDG_CACHE_HOME"] = HF_HOME, f"{folder}-cache"
    yield
    for record in deployments.list_deployments():
        deployments.stop_deployment(record, drain=False)
    shutil.rmtree(folder)
    shutil.rmtree(f"{folder}-cache", ignore_errors=True)


@pytest.fixture(scope="session", autouse=True)
def quicker_subprocesses(tmp_path_factory):
    """See `support/subprocesses/sitecustomize.py`."""
    from transformers import models
    from transformers.utils.import_utils import create_import_structure_from_path as scan

    saved = tmp_path_factory.mktemp("transformers") / "names.pickle"
    saved.write_bytes(pickle.dumps(dict.fromkeys((models.__file__, *models.__path__), scan(models.__file__))))
    paths = [os.environ.get("PYTHONPATH"), str(Path(__file__).parent / "support" / "subprocesses")]
    os.environ |= {"TESTS_TRANSFORMERS_NAMES": str(saved), "PYTHONPATH": os.pathsep.join(filter(None, paths))}

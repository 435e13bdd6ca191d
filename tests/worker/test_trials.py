"""Which `--gpu-trial` paths are turned on."""

from dataclasses import replace

import pytest
import torch

from octavo.protocol.config.settings import Settings, parse_settings
from octavo.protocol.errors import StartupError
from octavo.worker.kernels import cards
from octavo.worker.kernels.interface import AttentionParams
from octavo.worker.kernels.trials import TRIALS, choose_trials, find_obstacles
from support.engine import Engine
from support.triton_kernels import DEVICE

RULE = AttentionParams(32, 8, 128, 1.0)


@pytest.fixture
def choose(monkeypatch):
    def choose(
        *names, card=90, dtype=torch.bfloat16, params=RULE, no_graphs=None, longest_prompt=4096, tuned=(), **settings
    ):
        monkeypatch.setattr(cards, "capability", lambda _: card)
        given = Settings(model="m", gpu_trial=list(names), **settings)
        return choose_trials(given, find_obstacles(given, DEVICE, dtype, params, no_graphs, longest_prompt), tuned)

    return choose


def test_nothing_is_on_trial_unless_named(choose):
    assert (choose(), choose("cudnn", "cudnn"), choose("all")) == ([], ["cudnn"], list(TRIALS))


@pytest.mark.parametrize(
    ("name", "facts", "reason"),
    [
        ("overlap", {"card": 89}, "Hopper"),
        ("matmuls", {"quantize": "int8"}, "int8"),
        ("step-graphs", {"no_graphs": "it reads its routes"}, "reads its routes"),
        ("cudnn", {"dtype": torch.float32}, "16-bit"),
        ("cudnn", {"params": replace(RULE, softcap=50.0)}, "soft-capping"),
        ("cudnn", {"longest_prompt": 512}, "1024 tokens"),
        ("cudnn", {"step_tokens": 256}, "1024 tokens"),
    ],
)
def test_one_that_could_have_no_effect_is_refused_by_name_and_left_out_of_all(choose, caplog, name, facts, reason):
    caplog.set_level("INFO")
    with pytest.raises(StartupError, match=f"--gpu-trial {name} would have no effect: .*{reason}"):
        choose("all", name, **facts)
    assert name not in choose("all", **facts)
    assert f"leaves out {name}" in caplog.text


def test_tuned_trials_give_way_to_named_ones_and_to_settings_that_rule_them_out(choose):
    tuned = ("cudnn", "step-graphs")
    assert choose(tuned=tuned) == list(tuned)
    assert choose("overlap", tuned=tuned) == ["overlap"]
    assert choose(tuned=tuned, enforce_eager=True, step_tokens=256) == []


def test_a_cpu_refuses_them_all(tiny):
    with pytest.raises(StartupError, match="--gpu-trial all would have no effect: it needs an Ampere"):
        Engine.of(tiny, gpu_trial=["all"])
    for wrong in ({"gpu_trial": ["turbo"]}, {"gpu_trial": ["all"], "fake_workers": True}):
        with pytest.raises(StartupError, match="gpu_trial"):
            parse_settings({"model": "m", **wrong})

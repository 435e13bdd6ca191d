"""Fast paths that stay off until `octavo tune` finds them quicker on this card, or `--gpu-trial` names them."""

import logging
from collections.abc import Collection, Mapping
from typing import get_args

import torch

from octavo.protocol.config.settings import Settings, Trial
from octavo.protocol.errors import StartupError
from octavo.worker.kernels import cards
from octavo.worker.kernels.interface import CUDNN_LENGTHS, AttentionParams

log = logging.getLogger(__name__)

TRIALS: tuple[Trial, ...] = get_args(Trial)


def obstacle(trial: Trial, device: torch.device, dtype: torch.dtype, params: AttentionParams) -> str | None:
    """Why this `--gpu-trial` cannot run here, or None if it can."""
    if cards.capability(device) < cards.AMPERE:
        return "it needs an Ampere or newer GPU"
    if trial in ("matmuls", "overlap") and cards.capability(device) != cards.HOPPER:
        return "it needs a Hopper GPU"
    if trial == "cudnn" and dtype == torch.float32:
        return "it needs a 16-bit --dtype"
    if trial == "cudnn" and (not params.plain or params.head_dim % 8 or params.head_dim > 128):
        return "it takes no MLA, soft-capping, sinks or position bias, and only heads of 8, 16 and so on up to 128"
    return None


def is_wanted(trial: Trial, settings: Settings, tuned: Collection[Trial]) -> bool:
    """Whether the trial is asked for, by `--gpu-trial` or, if that is not given, by `octavo tune`."""
    return not {trial, "all"}.isdisjoint(settings.gpu_trial or tuned)


def find_obstacles(
    settings: Settings,
    device: torch.device,
    dtype: torch.dtype,
    params: AttentionParams,
    why_no_graphs: str | None,
    longest_prompt: int,
) -> dict[Trial, str | None]:
    """For each trial, why it would have no effect on this model, or None if it would have one."""

    def why_not(trial: Trial) -> str | None:
        if reason := obstacle(trial, device, dtype, params):
            return reason
        if trial == "step-graphs" and why_no_graphs:
            return why_no_graphs
        if trial == "matmuls" and settings.quantize == "int8":
            return "--quantize int8 leaves it no layer"
        if trial == "step-graphs" and settings.enforce_eager:
            return "--enforce-eager forbids graphs"
        longest = min(longest_prompt, settings.step_tokens or longest_prompt)
        if trial == "cudnn" and longest < CUDNN_LENGTHS[0]:
            return f"no step would hold {CUDNN_LENGTHS[0]} tokens of a decoder's prompt"
        return None

    return {trial: why_not(trial) for trial in TRIALS}


def choose_trials(settings: Settings, obstacles: Mapping[Trial, str | None], tuned: Collection[Trial]) -> list[Trial]:
    """The trials to turn on. Naming one that would have no effect is an error, and `all` leaves such ones out."""
    reasons = {trial: reason for trial, reason in obstacles.items() if is_wanted(trial, settings, tuned)}
    chosen = [trial for trial, reason in reasons.items() if not reason]
    for trial, reason in reasons.items():
        if reason and (trial in settings.gpu_trial or (settings.gpu_trial and not chosen)):
            name = trial if trial in settings.gpu_trial else "all"
            raise StartupError(f"--gpu-trial {name} would have no effect: {reason}")
        if reason:
            log.info("%s leaves out %s: %s", "--gpu-trial all" if settings.gpu_trial else "this start", trial, reason)
    if chosen:
        log.info("optional paths: %s", ", ".join(chosen))
    return chosen

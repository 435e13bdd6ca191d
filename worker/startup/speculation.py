"""Settles what `--speculate` means for this model on this device, and makes the proposer of draft tokens."""

import logging
from dataclasses import dataclass

from octavo.protocol.config.settings import Settings
from octavo.worker.distributed import TensorParallel
from octavo.worker.layers.moe import FusedMoE
from octavo.worker.loader.sharding import Shard
from octavo.worker.lora.slots import LoraSlots, make_tables
from octavo.worker.model_executor import ModelExecutor
from octavo.worker.model_runner import ModelRunner
from octavo.worker.models.base import Model
from octavo.worker.spec_decode.prompt_lookup import PromptLookup
from octavo.worker.spec_decode.proposers import DraftModelProposer, NgramProposer, Proposer, RecurrentDraftModelProposer
from octavo.worker.startup.model_config import ModelSource

log = logging.getLogger(__name__)

MOST_DECODE_TOKENS = 8
# Prompt lookup on a CPU drafts only while a match holds, so it can afford longer drafts.
_MOST_LOOKUP_TOKENS = 24
# How many tokens a CPU computes in the time that it takes to read the weights. Tokens seldom share their experts.
_FLOAT_BALANCE_TOKENS, _QUANTISED_BALANCE_TOKENS, _EXPERTS_BALANCE_TOKENS = 6.0, 4.0, 1.5


@dataclass(frozen=True)
class DraftLimits:
    """The first two are as in `Capacity`."""

    decode_tokens: int
    draft_step_tokens: int
    # Given only for `PromptLookup`, which sets its own draft lengths by it.
    balance_tokens: float | None = None


def choose_draft_limits(
    settings: Settings, source: ModelSource, model: Model, has_cpu_kernels: bool, draft_step_tokens: int
) -> DraftLimits | None:
    """Logs the choice, and returns None for no speculation. Every rank comes to the same answer."""
    if settings.speculate == "off":
        return None
    if settings.speculate == "auto":
        if obstacle := _why_tokens_could_change(settings, source, has_cpu_kernels):
            log.info("speculative decoding is off, since %s. --speculate ngram turns it on", obstacle)
            return None
        log.info("speculative decoding by prompt lookup is on. --speculate off turns it off")
    if settings.draft_model or not has_cpu_kernels:
        return DraftLimits(MOST_DECODE_TOKENS, draft_step_tokens)
    balance_tokens = _QUANTISED_BALANCE_TOKENS if source.quant_config or settings.quantize else _FLOAT_BALANCE_TOKENS
    balance_tokens = _EXPERTS_BALANCE_TOKENS if model.find(FusedMoE) else balance_tokens
    return DraftLimits(_MOST_LOOKUP_TOKENS, _MOST_LOOKUP_TOKENS, balance_tokens)


def make_proposer(settings: Settings, runner: ModelRunner, limits: DraftLimits, draft_model: Model | None) -> Proposer:
    tables, main = runner.input_batch.tables, runner.executor
    if not draft_model:
        return PromptLookup(tables, limits.balance_tokens) if limits.balance_tokens else NgramProposer(tables)
    no_tables = make_tables(settings, [], runner.device, main.dtype, 0)
    no_adapters = LoraSlots(no_tables, main.adapters.cache, main.kernels, tables)
    shared = (runner.input_batch, no_adapters, main.dtype, main.vocab_size, runner.graphs)
    draft = ModelExecutor(draft_model, main.kernels, TensorParallel(Shard()), *shared)
    return (RecurrentDraftModelProposer if draft.recurrent else DraftModelProposer)(draft, tables)


def _why_tokens_could_change(settings: Settings, source: ModelSource, has_cpu_kernels: bool) -> str | None:
    """Our CPU kernels give a draft token the very bits of a single step, but torch and gloo may be an ulp off.

    That is harmless in float32, but rounding the inputs or the KV magnifies it until it changes tokens.
    """
    if not has_cpu_kernels:
        return "these kernels may round a step with draft tokens differently"
    is_quantised = source.quant_config or settings.quantize
    in_float32 = settings.dtype == "float32" or (settings.dtype == "auto" and not is_quantised)
    if in_float32 and settings.kv_cache_dtype in ("auto", "float32"):
        return None
    if not source.config.is_batch_invariant:
        return "this model runs partly in torch, which may round a step with draft tokens differently"
    if settings.tensor_parallel > 2:  # two numbers have the same sum in either order
        return "more than two ranks may round a step with draft tokens differently"
    return None

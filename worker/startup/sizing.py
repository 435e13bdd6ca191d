"""The limits that a worker settles on: lengths, batch sizes, and the KV cache that its free memory allows."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from octavo.protocol import host
from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import StartupError
from octavo.protocol.host import GIB
from octavo.protocol.messages.capacity import Capacity
from octavo.worker.distributed import TensorParallel
from octavo.worker.kernels.interface import PAGE_TOKENS
from octavo.worker.models.config import ModelConfig

log = logging.getLogger(__name__)

# The cache's default size allows each slot a live recurrent state, a checkpoint of its prompt and two of its answer.
STATES_PER_SLOT = 4
# By default. Only a tiny model reaches it, and the scheduler's own memory grows with the number of pages.
MOST_GPU_CACHE_TOKENS = 1 << 24
# A CPU's cache need not be larger than every slot at this length, or one sequence at full length.
_TYPICAL_LENGTH = 512
# For a model with no context of its own. The work of encoding an input grows with the square of its length.
_UNBOUNDED_LENGTH = 16_384
# CUDA graphs' own pool and their executables, cuBLAS's workspaces, and the allocator's fragmentation.
_GPU_MARGIN_BYTES = GIB
# A CPU step is not measured, because the largest one takes seconds. This covers it at the default step size.
_CPU_MARGIN_BYTES = GIB // 2


@dataclass(frozen=True)
class Defaults:
    slots: int
    step_tokens: int
    steps_in_flight: int
    # Up to about this many tokens, a step is bound by reading the weights, and so draft tokens cost little.
    draft_step_tokens: int


class LengthLimit(NamedTuple):
    """The most tokens in a sequence, and what to tell someone who passes it."""

    tokens: int
    advice: str


TRITON_DEFAULTS = Defaults(slots=256, step_tokens=8192, steps_in_flight=3, draft_step_tokens=128)
TORCH_AND_CPU_DEFAULTS = Defaults(slots=64, step_tokens=512, steps_in_flight=2, draft_step_tokens=12)


def batch_limits(settings: Settings, defaults: Defaults) -> tuple[int, int]:
    """The number of slots, and of tokens a step. Slots never outnumber tokens, so every sequence runs in each step."""
    step_tokens = settings.step_tokens or max(defaults.step_tokens, settings.max_sequences or 0)
    return min(settings.max_sequences or defaults.slots, step_tokens), step_tokens


def length_limit(settings: Settings, config: ModelConfig) -> LengthLimit:
    context, asked, bounded = config.context, settings.max_length, config.context_limit_reason
    if context is None:
        why = "was set with --max-length" if asked else "is the default; --max-length can raise it as memory allows"
        return LengthLimit(asked or _UNBOUNDED_LENGTH, f"which {why}")
    if asked is None:
        change = "--max-length cannot raise it" if bounded else "--max-length can raise it, at a cost in quality"
        return LengthLimit(context, f"which is the model's own context; {change}")
    if asked > context and bounded:
        raise StartupError(f"--max-length is {asked}, but the model's context is {context} tokens and {bounded}")
    if asked > context:
        log.warning("--max-length %d passes the model's context of %d tokens; quality may fall past it", asked, context)
    return LengthLimit(asked, f"which was set with --max-length (the model's context is {context})")


def fit_encoder(settings: Settings, limit: LengthLimit, spare_bytes: int, token_bytes: int) -> LengthLimit:
    """Lowers the default length limit until an encoder input's activations and KV fit in half of the memory."""
    affordable = max(spare_bytes // (2 * token_bytes), PAGE_TOKENS)
    if settings.max_length or limit.tokens <= affordable:
        return limit
    log.warning("memory allows inputs of %d tokens, so that is the length limit, not %d", affordable, limit.tokens)
    return LengthLimit(affordable, "which is what memory allows; raise --memory-fraction or --max-length")


def default_cache_tokens(on_gpu: bool, slots: int, max_length: int, kv_kinds: int) -> int:
    """The KV cache's size if memory allows. A GPU takes all that it can, since spare pages cache prefixes."""
    needed = kv_kinds * max(max_length, PAGE_TOKENS, slots * min(max_length, _TYPICAL_LENGTH))
    return max(needed, MOST_GPU_CACHE_TOKENS) if on_gpu else needed


def cache_pages(settings: Settings, needed_tokens: int, room_bytes: int, token_bytes: int, fewest: int) -> int:
    affordable = room_bytes // (token_bytes * PAGE_TOKENS) - 1  # the scratch page
    wanted = max(-(-(settings.kv_cache_tokens or needed_tokens) // PAGE_TOKENS), fewest)
    if affordable < (wanted if settings.kv_cache_tokens else fewest):
        raise StartupError(
            f"after the weights and a step's working memory, {max(room_bytes, 0) / GIB:.2f} GiB is left, which holds "
            f"{max(affordable, 0) * PAGE_TOKENS} tokens of KV. Raise --memory-fraction, --tensor-parallel or "
            "--pipeline-parallel, or lower --kv-cache-tokens, --step-tokens or --max-sequences"
            + ", or --kv-offload-gb"
            * bool(settings.kv_offload_gb)
        )
    return min(wanted, affordable)


def check_state_room(settings: Settings, longest: int, state_tokens: int, cache_tokens: int) -> None:
    """Says what recurrent states cost, and refuses a cache in which they leave no room for a sequence."""
    cost = f"a sequence's recurrent state takes as much of the KV cache as {state_tokens} tokens"
    if longest < 2:
        option = "--kv-cache-tokens" if settings.kv_cache_tokens else "--memory-fraction"
        raise StartupError(f"{cost}, and the cache of {cache_tokens} must hold more than two. Raise {option}")
    log.info(cost)


def room_beside_audio(settings: Settings, capacity: Capacity) -> int:
    """The longest sequence that fits beside a window of sound. A cache that is too small for both is refused."""
    if (longest := capacity.longest(1, 1, capacity.audio_positions)) < capacity.max_length:
        option = "--kv-cache-tokens" if settings.kv_cache_tokens else "--memory-fraction"
        needs = f"{capacity.audio_positions} positions of sound and {capacity.max_length} tokens"
        raise StartupError(f"the KV cache of {capacity.cache_tokens} tokens cannot hold {needs}. Raise {option}")
    return longest


def fit_length(settings: Settings, limit: LengthLimit, cache_tokens: int) -> LengthLimit:
    """Lowers the default length limit to what the cache holds. A limit that was asked for is never lowered."""
    if cache_tokens >= (max_length := limit.tokens):
        return limit
    if settings.max_length:
        raise StartupError(f"--max-length is {max_length}, but the KV cache holds only a sequence of {cache_tokens}")
    log.warning("the KV cache holds %d tokens, so that is the length limit, not %d", cache_tokens, max_length)
    option = "--kv-cache-tokens" if settings.kv_cache_tokens else "--memory-fraction"
    return LengthLimit(
        cache_tokens, f"which is all that the KV cache holds (it would otherwise be {max_length}); raise {option}"
    )


class MemoryProfiler:
    """Measures free memory. Create it before loading: `--memory-fraction` is a share of what was free then."""

    def __init__(self, settings: Settings, device: torch.device, ranks: TensorParallel) -> None:
        self._device, self._ranks = device, ranks
        on_gpu = device.type == "cuda"
        self._sharers = settings.all_cards.count(device.index) if on_gpu else len(settings.all_cards)
        self._untouchable_bytes = int(self._free_bytes() * (1 - settings.memory_fraction))
        # Weights that are mapped from a file. The kernel counts them as free, though every step reads them.
        self.mapped_bytes = 0
        self._spare_bytes = 0

    def spare_bytes(self) -> int:
        margin_bytes = _GPU_MARGIN_BYTES if self._device.type == "cuda" else _CPU_MARGIN_BYTES
        return (self._free_bytes() - self._untouchable_bytes) // self._sharers - margin_bytes - self.mapped_bytes

    def room_bytes(self, largest_step: Callable[[], None], gathered_bytes: int, estimated_bytes: int) -> int:
        """The memory left for the KV cache. A GPU runs the largest step to measure it, and a CPU uses the estimate.

        `gathered_bytes` is the most KV that attention copies out of the pages.
        """
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            resting = torch.cuda.memory_allocated()
            largest_step()
            step_bytes = torch.cuda.max_memory_allocated() - resting
        else:
            step_bytes = estimated_bytes
        self._spare_bytes = self.spare_bytes()
        return self._spare_bytes - step_bytes - gathered_bytes

    def working_bytes(self, room_bytes: int) -> int:
        """What is kept free for a GPU's steps, given the room that was left for the KV cache."""
        return self._spare_bytes - room_bytes + _GPU_MARGIN_BYTES

    def _free_bytes(self) -> int:
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
        self._ranks.barrier(self._device)  # ranks that share memory must all measure at the same stage
        free = torch.cuda.mem_get_info(self._device)[0] if self._device.type == "cuda" else host.free_bytes()
        self._ranks.barrier(self._device)
        return free


def peak_device_bytes(device: torch.device) -> int | None:
    return torch.cuda.max_memory_reserved(device) if device.type == "cuda" else None

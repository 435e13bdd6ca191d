"""Checks what is about to be served: an eager pass against the reference kernels, and each graph against that pass."""

from collections.abc import Callable, Sequence
from functools import partial

from octavo.protocol.messages.capacity import Capacity
from octavo.protocol.messages.sequences import Scores
from octavo.protocol.messages.steps import StepResult
from octavo.worker.graphs.cuda import padded_sizes
from octavo.worker.graphs.cuda_steps import Capture, Replay
from octavo.worker.kernels.accuracy import CheckError
from octavo.worker.model_runner import ModelRunner
from octavo.worker.startup.gpu.checked_kernels import CheckedKernels
from octavo.worker.startup.gpu.dummy_requests import TOP_K, DummyRequests, Prompt

# A graph launches the same kernels as its eager pass, so these leave room only for cuBLAS to choose differently.
_MOST_LOGPROB_GAP, _MOST_FLOAT32_LOGPROB_GAP = 0.25, 0.01
_ROWS_PER_OUTLIER = 8
# Steps of these sizes take different tiles.
_CHECKED_ROWS = (1, 16, 64, 256)


class CheckableCapture:
    """Captures graphs that run eagerly instead while `eager` is set."""

    def __init__(self, capture: Capture) -> None:
        self._capture, self.eager = capture, False

    def __call__(self, work: Callable[[], None]) -> Replay:
        replay = self._capture(work)
        return lambda: work() if self.eager else replay()


def check_kernels(runner: ModelRunner, capacity: Capacity) -> None:
    """Runs dummy requests with each kernel compared to its reference. Call it before any graph is captured."""
    dummies, executor = DummyRequests(runner, capacity), runner.executor
    fast = executor.kernels
    cache_tokens = dummies.cache_tokens * max(runner.kv_cache.packing)
    executor.kernels = executor.adapters.kernels = CheckedKernels(fast, cache_tokens).kernels
    with dummies.adapter_choices() as choices:
        for adapted in choices:
            for batch in dummies.batches(capacity.step_tokens):
                _check_selection(dummies.run(batch, decode=False, adapted=adapted), batch)
            for rows in sorted({min(rows, len(dummies.prompts)) for rows in _CHECKED_ROWS}):
                batch = dummies.prompts[:rows]
                _check_selection(dummies.run(batch, decode=True, adapted=adapted), batch)
    _check_selection(dummies.run(dummies.prompts[:2], decode=True, beams=True), dummies.prompts[:2])
    executor.kernels = executor.adapters.kernels = fast


def check_graphs(runner: ModelRunner, capacity: Capacity, capture: CheckableCapture, step_sizes: Sequence[int]) -> None:
    """Replays every graph that a step can reach. `step_sizes` are those of the graphs of short steps."""
    dummies = DummyRequests(runner, capacity)
    most_gap = _MOST_FLOAT32_LOGPROB_GAP if capacity.dtype == "float32" else _MOST_LOGPROB_GAP
    compare = partial(_compare, runner, capture, most_gap)
    for batch in dummies.batches(capacity.step_tokens):
        dummies.run(batch, decode=False)
    prompts = dummies.prompts
    with dummies.adapter_choices() as choices:
        for rows in sorted({min(rows, len(prompts)) for rows in padded_sizes(runner.input_batch.size)}):
            for adapted, beams in [(adapted, False) for adapted in choices] + [(False, True)]:
                # Each row gets another prompt each time, so that a result left over from before is a wrong one.
                prompts = [*prompts[1:], prompts[0]]
                run = partial(dummies.run, decode=True, beams=beams, adapted=adapted)
                compare(run, prompts[:rows], f"for {rows} decoding rows")
        for size in step_sizes:
            for adapted in choices:
                if batch := max(dummies.batches(min(size, capacity.step_tokens)), key=_tokens, default=[]):
                    compare(partial(dummies.run, decode=False, adapted=adapted), batch, f"for steps of {size} tokens")


def _tokens(prompts: list[Prompt]) -> int:
    return sum(len(prompt.token_ids) for prompt in prompts)


def _compare(
    runner: ModelRunner,
    capture: CheckableCapture,
    most_gap: float,
    run: Callable[[list[Prompt]], StepResult],
    prompts: list[Prompt],
    which: str,
) -> None:
    runner.clear_results()
    replayed = run(prompts)
    capture.eager = True
    eager = run(prompts)
    capture.eager = False
    wrong = sum(not _are_alike(replayed.scores[row][0], own[0], most_gap) for row, own in eager.scores.items())
    if wrong > len(prompts) // _ROWS_PER_OUTLIER or replayed.counts != eager.counts:
        raise CheckError(f"the CUDA graph {which} differs from an eager pass")
    _check_selection(replayed, prompts, f"the CUDA graph {which}")


def _are_alike(replayed: Scores, eager: Scores, most_gap: float) -> bool:
    ours, theirs = (dict(zip(one.top_ids, one.top_logprobs, strict=True)) for one in (replayed, eager))
    gaps = [abs(ours[token] - theirs[token]) for token in ours.keys() & theirs.keys()]
    return 2 * len(gaps) >= len(theirs) and sum(gaps) <= most_gap * len(gaps)


def _check_selection(result: StepResult, prompts: list[Prompt], name: str = "the sampling kernel") -> None:
    """Checks that each sampled token agrees with its log-probabilities, which only rank 0 has."""
    for row, (scores, *_) in result.scores.items():
        if row in result.pick_logprobs:
            is_right = result.pick_logprobs[row][0] >= scores.top_logprobs[0] - 1e-3
        else:
            is_right = scores.logprob >= scores.top_logprobs[: TOP_K if prompts[row].is_sampled else 1][-1]
        if not is_right:
            raise CheckError(f"{name} chose a token that the scores rule out")

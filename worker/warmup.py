"""Made-up steps that compile every kernel and reach the peak of memory use before any request does."""

from collections.abc import Sequence

from octavo.protocol import codec
from octavo.protocol.sequences import Sampling
from octavo.protocol.steps import Admission, Step
from octavo.worker.runner import Runner

_EVERY_STAGE = Sampling(
    temperature=1.0,
    top_k=2,
    top_p=0.9,
    min_p=0.1,
    repetition_penalty=1.1,
    logit_bias={0: 1.0},
    min_new_tokens=1,
    end_token_ids=[0],
    logprobs=1,
)


def _run(runner: Runner, rows: Sequence[tuple[int, int]], decode_rows: int = 0, score_prompt: bool = False) -> None:
    """Each row is (cached tokens, new tokens). No page is assigned, so all of them use the scratch page."""
    admissions = [
        Admission(slot, 0, bytes(4 * (cached + new)), cached + new, cached, 0, _EVERY_STAGE, score_prompt)
        for slot, (cached, new) in enumerate(rows)
    ]
    slots, counts = codec.pack(range(len(rows))), codec.pack([new for _, new in rows])
    runner.launch(Step(0, b"", admissions, b"", slots, counts, decode_rows)).reply()
    runner.forget_sequences()


def run_largest_step(runner: Runner, step_tokens: int, max_length: int, long_context: bool) -> None:
    """Every slot samples with every stage, and the budget is spent.

    `long_context` puts the largest chunk at the end of the longest sequence, for kernels whose masks grow with it.
    """
    slots, longest = runner.slots.scratch, max_length - 1
    spare, counts = step_tokens - slots, []
    for _ in range(slots):
        counts.append(1 + min(spare, longest - 1))
        spare -= counts[-1] - 1
    _run(runner, [(longest - counts[0] if long_context else 0, counts[0]), *((0, count) for count in counts[1:])])


def run_each_path(runner: Runner, step_tokens: int, max_length: int, fused: bool) -> None:
    short = min(8, step_tokens, max_length - 1)
    _run(runner, [(0, short)], score_prompt=True)
    _run(runner, [(short - 1, 1)], decode_rows=1)
    if not fused:
        return
    # Few queries over many keys take the paged prefill kernel; a decoding row beside a prompt takes both kernels.
    few = min(2, short)
    _run(runner, [(min(300, max_length - 1) - few, few)])
    if runner.slots.scratch > 1 and short > 1:
        _run(runner, [(short - 1, 1), (0, short - 1)], decode_rows=1)
    # cuBLAS loads each of its kernels on first use, and picks them by the number of tokens.
    tokens = 16
    while tokens < min(step_tokens, max_length):
        _run(runner, [(0, tokens)])
        tokens *= 2

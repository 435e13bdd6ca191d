"""Dummy steps that compile every kernel and reach the peak of memory use before any request does."""

from collections.abc import Sequence

from octavo.protocol.messages.sampling import SamplingParams
from octavo.protocol.messages.steps import Admission, EncoderInput, NewSequence, Step
from octavo.protocol.transport import codec
from octavo.worker.encoder.audio import dummy_input
from octavo.worker.model_runner import ModelRunner
from octavo.worker.startup.speculation import MOST_DECODE_TOKENS

_ALL_SAMPLING_FEATURES = SamplingParams(
    temperature=1.0,
    top_k=2,
    top_p=0.9,
    min_p=0.1,
    typical_p=0.9,
    repetition_penalty=1.1,
    logit_bias={0: 1.0},
    min_new_tokens=1,
    end_token_ids=[0],
    logprobs=1,
)
_BEAM_SEARCH = SamplingParams(repetition_penalty=1.1, no_repeat_ngram_size=2, end_token_ids=[0], logprobs=1)


def _run(
    runner: ModelRunner,
    rows: Sequence[tuple[int, int]],
    decode_rows: int = 0,
    *,
    encoder_lengths: Sequence[int] = (),
    score_prompt: bool = False,
    beams: bool = False,
    adapted: bool = False,
    chunked: bool = False,
) -> None:
    """Runs one dummy step, whose rows are (cached tokens, new tokens). All their KV goes to the scratch page.

    An encoder's inputs have the lengths in `encoder_lengths`, and after those one token. `chunked` is for the first.
    """
    admissions, encoder_chunks = [], {}
    for slot, (cached, count) in enumerate(rows):
        seqs, params = [NewSequence(slot, 0, 0, b"", cached)], _BEAM_SEARCH if beams else _ALL_SAMPLING_FEATURES
        admissions.append(new := Admission(bytes(4 * (cached + count)), seqs, params, 0, score_prompt, beams))
        if adapted and runner.executor.adapters.count:
            new.adapter_slot = 0  # it is blank
        if runner.executor.encoder_inputs:
            length = encoder_lengths[slot] if slot < len(encoder_lengths) else 1
            pages = -(-length // runner.input_batch.tables.page_tokens)
            new.encoder_input = EncoderInput(
                length, bytes(4 * pages), dummy_input(runner.executor.model, bytes(4 * length))
            )
            if chunked and slot == 0:
                new.encoder_input.chunked, encoder_chunks[slot] = True, length
    slots, counts = codec.pack(range(len(rows))), codec.pack([count for _, count in rows])
    runner.launch(Step(0, b"", admissions, b"", slots, counts, decode_rows, encoder_chunks=encoder_chunks)).reply()
    runner.forget_sequences()


def _spread(tokens: int, slots: int, max_length: int) -> list[int]:
    """Divides the tokens among as many rows as there can be, with the surplus on the first rows."""
    rows, longest = min(tokens, slots), max_length - 1
    spare, counts = tokens - rows, []
    for _ in range(rows):
        counts.append(1 + min(spare, longest - 1))
        spare -= counts[-1] - 1
    return counts


def run_largest_step(runner: ModelRunner, step_tokens: int, max_length: int, long_context: bool) -> None:
    """Runs the step that needs the most memory: all slots, all tokens, every sampling feature and the encoder.

    `long_context` puts the largest chunk at the end of the longest sequence, for kernels whose masks grow with it.
    """
    counts, longest = _spread(step_tokens, runner.input_batch.size, max_length), max_length - 1
    rows = [(longest - counts[0] if long_context else 0, counts[0]), *((0, count) for count in counts[1:])]
    lengths = _windows(runner, step_tokens) or [min(max_length, step_tokens), *counts[1:]]
    _run(runner, rows, encoder_lengths=lengths, adapted=True)


def _windows(runner: ModelRunner, step_tokens: int) -> list[int]:
    """For a speech model, the lengths of as many windows of sound as a step encodes at once."""
    positions = inputs.audio_positions if (inputs := runner.executor.encoder_inputs) else 0
    return [min(positions, step_tokens)] * max(step_tokens // positions, 1) if positions else []


def run_short_prompts(runner: ModelRunner, step_tokens: int, max_length: int) -> None:
    """Reaches each of the model's passes, with an adapter and without."""
    for adapted in (False, True):
        _run(runner, [(0, min(2, step_tokens, max_length - 1))], adapted=adapted)


def run_each_path(runner: ModelRunner, step_tokens: int, max_length: int, uses_triton: bool) -> None:
    short = min(8, step_tokens, max_length - 1)
    _run(runner, [(0, short)], encoder_lengths=[short], score_prompt=True)
    if runner.executor.encoder_inputs:
        _run(runner, [(0, 1)], encoder_lengths=[short], chunked=True)
    if runner.executor.adapters.count:
        _run(runner, [(0, short)], adapted=True)
    _run(runner, [(short - 1, 1)], decode_rows=1)
    _run(runner, [(short - 1, 1)], decode_rows=1, beams=True)
    if not uses_triton:
        return
    if windows := _windows(runner, step_tokens):
        _run(runner, [(0, short)], encoder_lengths=windows)
    # Few queries over many keys take the paged prefill kernel; a decoding row beside a prompt takes both kernels.
    few = min(2, short)
    _run(runner, [(min(300, max_length - 1) - few, few)])
    _run(runner, [(max_length - 2, 1)], decode_rows=1)  # only a long row takes sparse attention's kernels
    if runner.input_batch.size > 1 and short > 1:
        _run(runner, [(short - 1, 1), (0, short - 1)], decode_rows=1)
    # Matmuls are picked by the number of tokens, and each is loaded on first use. Draft tokens add to the head's.
    for rows in (1, 2, 4, 8, 16) if runner.speculation and short > 3 else ():
        rows = min(rows, runner.input_batch.size)
        if (width := min(MOST_DECODE_TOKENS, step_tokens // rows, max_length - 3)) > 1:
            _run(runner, [(1, width)] * rows, decode_rows=rows)
    for tokens in (1, 192, *(1 << power for power in range(4, step_tokens.bit_length()))):
        counts = _spread(min(tokens, step_tokens), runner.input_batch.size, max_length)
        for adapted in sorted({False, runner.executor.adapters.count > 0}):
            _run(runner, [(0, count) for count in counts], encoder_lengths=counts, adapted=adapted)

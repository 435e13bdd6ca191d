"""What sampling and beam search keep for each slot."""

from dataclasses import dataclass

from octavo.worker.kernels.interface.tensors import Float32s, Int32s


@dataclass(frozen=True)
class SamplingTables:
    """Each slot's sampling parameters on the device. `columns.py` names the columns of the first two tables."""

    floats: Float32s  # [slots, FLOAT_COLUMNS]
    ints: Int32s  # [slots, INT_COLUMNS]
    bias_ids: Int32s  # [slots, most biases]
    bias_values: Float32s
    # Bad words, stop sequences and biased sequences: their ids end to end, and where each starts.
    token_seqs: Int32s
    token_seq_starts: Int32s
    token_seq_biases: Float32s  # [slots, most biased sequences]
    # Shaped as `SlotTables.tokens`. For a model without an encoder it is that table, whose rows start with the prompt.
    encoder_tokens: Int32s
    # [slots, vocab]: twice a token's count in the output, plus one if the prompt has it. Penalised slots only.
    seen: Int32s


@dataclass(frozen=True)
class BeamTables:
    widths: Int32s  # [slots], the request's number of beams, or 0 for a slot that is not a beam
    places: Int32s  # [slots], its index among the request's beams
    logprobs: Float32s  # [slots]

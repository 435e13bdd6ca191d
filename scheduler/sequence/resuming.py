"""What the scheduler takes from a request that resumes after its tokenizer was lost."""

import msgspec

from octavo.protocol.messages.requests import FinishReason
from octavo.protocol.messages.sequences import Submit


class SavedBeam(msgspec.Struct, array_like=True, gc=False):
    # Packed token ids, and each token's `Scores` in msgpack.
    output: bytes
    scores: list[msgspec.Raw]
    logprob: float
    # Set for a finished hypothesis.
    reason: FinishReason | None = None


# The content of a `BeamCheckpoint`: the live beams and then the hypotheses, each best first.
read_beams = msgspec.msgpack.Decoder(list[SavedBeam]).decode


def can_resume(request: Submit) -> bool:
    """Whether it has something left to generate, and no sequence at its limit."""
    outputs = request.outputs
    if request.beams:
        try:
            saved = read_beams(request.saved_beams) if request.saved_beams else []
        except msgspec.DecodeError:
            return False
        if any(len(beam.output) % 4 or not beam.output for beam in saved):
            return False
        outputs = [beam.output for beam in saved if not beam.reason] if saved else outputs
        if any(request.outputs) or None in request.outputs or len({len(one or b"") for one in outputs}) != 1:
            return False
    lengths = [len(output) for output in outputs if output is not None]
    is_short = all(not length % 4 and length // 4 < request.max_new_tokens for length in lengths)
    return bool(lengths) and is_short and len(outputs) == len(request.outputs) == request.num_seqs

"""Puts a request back in the state that it had on a lost tokenizer, from what its client has received.

Its prompt is encoded again, and its tokens go through the same detokenizer, stop strings and parser. So whatever was
held back or half parsed is so again, and the scheduler admits the request as it does after a preemption.
"""

import zlib

from msgspec.structs import replace

from octavo.protocol.errors import NOT_RESUMED, UnavailableError
from octavo.protocol.messages.adapters import HoldAdapter
from octavo.protocol.messages.pooling import Pool
from octavo.protocol.messages.requests import Generate
from octavo.protocol.messages.resuming import Origin, Output, Resume
from octavo.protocol.messages.sequences import Submit
from octavo.services.tokenizer.inputs.processor import Prepared
from octavo.services.tokenizer.outputs.echo import Echo

_NO_OUTPUT = Output()


def origin_of(request: Generate | Pool) -> Origin | None:
    """None unless an earlier tokenizer accepted the request. If one did, no full queue or drain refuses it now."""
    return request.resume.origin if request.resume else None


def adapter_hold(own_id: int, name: str, request: Generate | Pool) -> HoldAdapter:
    origin = origin_of(request)
    return HoldAdapter(own_id, name, digest=origin.adapter) if origin else HoldAdapter(own_id, name, request.upload)


def make_origin(submit: Submit, rendered_at_s: float) -> Origin:
    seed, has_beams = submit.sampling.seed, submit.beams is not None
    return Origin(submit.adapter, seed, submit.max_new_tokens, rendered_at_s, _prompt_crc(submit), has_beams)


def replay(request: Generate, resume: Resume, prepared: Prepared, echo: Echo | None) -> Prepared:
    """Brings the choices, the echo and the `Submit` up to date. It may run on any thread."""
    submit, origin = prepared.submit, resume.origin
    assert origin
    if _prompt_crc(submit) != origin.prompt_crc:
        raise UnavailableError(f"{NOT_RESUMED}: its prompt now comes to other tokens")
    submit.sampling, submit.max_new_tokens = replace(submit.sampling, seed=origin.seed), origin.max_new_tokens
    outputs = [resume.outputs.get(index, _NO_OUTPUT) for index in range(len(prepared.choices))]
    for choice, output in zip(prepared.choices, outputs, strict=True):
        choice.replay(output, was_streamed=request.stream)
    if submit.beams:
        submit.outputs, submit.saved_beams = [b""] * submit.num_seqs, resume.beams.packed if resume.beams else b""
    else:
        submit.outputs = [None if output.ending else output.token_ids for output in outputs]
    lacks_scores = request.options.prompt_logprobs and not (resume.usage and resume.usage.prompt_logprobs)
    if echo:
        echo.delivered = resume.echoed_tokens
        lacks_scores |= echo.delivered < len(echo.token_ids)
    submit.score_prompt &= lacks_scores  # a prompt that was scored in part is scored again from its start
    return prepared


def _prompt_crc(submit: Submit) -> int:
    return zlib.crc32(submit.prompt, zlib.crc32(submit.encoder_input))

"""Completes a request's options from the defaults, checks them against the model, and builds its `Submit`."""

import hashlib

from msgspec.structs import replace

from octavo.protocol import limits
from octavo.protocol.errors import RequestError
from octavo.protocol.messages.capacity import Capacity
from octavo.protocol.messages.requests import Options
from octavo.protocol.messages.sequences import Submit
from octavo.protocol.transport import codec
from octavo.services.tokenizer.inputs.prompts import length_limit
from octavo.services.tokenizer.params.beam_search import BeamSearch
from octavo.services.tokenizer.params.defaults import ModelDefaults
from octavo.services.tokenizer.params.sampling import build_sampling
from octavo.services.tokenizer.params.shared_options import cached_on_options
from octavo.services.tokenizer.params.validation import check_token_ids


def build_submit(
    request_id: int,
    prompt: list[int],
    options: Options,
    search: BeamSearch | None,
    model: ModelDefaults,
    capacity: Capacity,
    continuation: list[int],
) -> Submit:
    if options.num_return_sequences > capacity.slots:
        reason = f"is {options.num_return_sequences}, and the limit is {capacity.slots} (--max-sequences)"
        raise RequestError(reason, "num_return_sequences")
    echoes_scores = options.echo and options.logprobs is not None
    if capacity.has_encoder and (options.prompt_logprobs or (echoes_scores and not continuation)):
        reason = "is not available, since an encoder does not predict its input"
        if echoes_scores:
            raise RequestError(f"with logprobs {reason}", "echo")
        raise RequestError(reason, "prompt_logprobs")
    echoed = len(continuation or prompt) * options.num_return_sequences * (1 + (options.logprobs or 0))
    if echoes_scores and echoed > limits.ECHOED_SCORES:
        raise RequestError(f"would give {echoed} scores, and the limit is {limits.ECHOED_SCORES}", "echo")
    if options.decoder_start_token_id is not None:
        if not capacity.has_encoder:
            raise RequestError("would have no effect, since the model has no encoder", "decoder_start_token_id")
        check_token_ids([options.decoder_start_token_id], capacity.vocab_size, "decoder_start_token_id")
    encoder_input, prompt = (prompt, [model.start_token_id]) if capacity.has_encoder else ([], prompt)
    if encoder_input and continuation:
        prompt += [*([] if model.first_token_id is None else [model.first_token_id]), *continuation]
    num_seqs = search.width if search else options.num_return_sequences
    max_new_tokens = _output_budget(len(prompt), len(encoder_input), num_seqs, options, search, model, capacity)
    if (options.min_new_tokens or 0) > max_new_tokens:
        reason = f"is {options.min_new_tokens}, and at most {max_new_tokens} tokens are to be generated"
        raise RequestError(reason, "min_new_tokens")
    sampling = build_sampling(options, model, capacity.vocab_size, len(prompt), encoder_input)
    scope = cache_scope(options.cache_salt)
    submit = Submit(request_id, codec.pack(prompt), num_seqs, max_new_tokens, sampling, scope, options.prompt_logprobs)
    submit.encoder_input, submit.priority = codec.pack(encoder_input), options.priority
    if echoes_scores:
        submit.score_prompt, submit.prompt_alternatives = True, options.logprobs or 0
        submit.first_scored = len(prompt) - len(continuation) if continuation else 1
    if search and search.width > 1:
        if model.checkpoint.renormalize_logits:
            raise RequestError("is not supported with this model's default of renormalize_logits", "num_beams")
        submit.sampling, submit.beams = replace(sampling, temperature=0.0), search.rules
    elif search:  # its score is summed from these
        submit.sampling = replace(sampling, temperature=0.0, logprobs=sampling.logprobs or 0)
    return submit


def cache_scope(salt: str | None) -> bytes:
    return b"" if salt is None else hashlib.sha256(salt.encode()).digest()


@cached_on_options
def prefill_only(options: Options) -> Options:
    """The options for a request of no new tokens. The engine generates a single one, which is then dropped."""
    for field, neutral in (("min_new_tokens", 0), ("num_beams", 1)):
        if (getattr(options, field) or 0) > neutral:
            raise RequestError("would have no effect, since no token is to be generated", field)
    return replace(options, max_new_tokens=1, model_defaults=False)


def _output_budget(
    prompt_tokens: int,
    encoder_tokens: int,
    num_seqs: int,
    options: Options,
    search: BeamSearch | None,
    model: ModelDefaults,
    capacity: Capacity,
) -> int:
    asked, longest = options.max_new_tokens, capacity.longest(prompt_tokens, num_seqs, encoder_tokens)
    if asked and options.shorten_output:
        asked = max(min(asked, longest - prompt_tokens), 1)
    if asked and asked > (context_room := capacity.max_length - prompt_tokens):
        taker = "the decoder's start token leaves" if encoder_tokens else f"the prompt's {prompt_tokens} tokens leave"
        reason = f"is {asked}, but {taker} room for {context_room}: {length_limit(capacity)}"
        raise RequestError(reason, "max_new_tokens", encoder_tokens or prompt_tokens)
    if options.max_length and prompt_tokens >= options.max_length:
        reason = f"is {options.max_length}, which leaves no room after the prompt's {prompt_tokens} tokens"
        raise RequestError(reason, "max_length", prompt_tokens)
    if (asked or 1) > (room := longest - prompt_tokens):
        bound = f"the KV cache of {capacity.cache_tokens} tokens (--kv-cache-tokens)"
        if longest == limits.REQUEST_TOKENS // num_seqs:
            bound = f"the limit of {limits.REQUEST_TOKENS} tokens a request"
        several, field = ("beams", "num_beams") if search else ("choices", "num_return_sequences")
        reason = f"{asked or 1} tokens after a prompt of {encoder_tokens or prompt_tokens} can never fit in {bound}"
        reason += ", beside the model's recurrent states" * bool(capacity.state_pages)
        if num_seqs == 1:
            raise RequestError(reason, "max_new_tokens")
        reason += f"; each takes whole pages of {capacity.page_tokens}, from the prompt's last token on"
        raise RequestError(f"{num_seqs} {several} of {reason}", field)
    room = min(room, (options.max_length or longest) - prompt_tokens, model.max_new_tokens or room)
    # A prompt that has passed the checkpoint's max_length is bounded by the context alone.
    own = model.options.max_new_tokens or max((model.checkpoint.max_length or 0) - prompt_tokens, 0)
    # An encoder-decoder is tuned to its checkpoint's length, so that comes before an API's default.
    default = (own if encoder_tokens else None) or options.default_new_tokens or own
    return min(room, asked or max(default or room, options.min_new_tokens or 0))

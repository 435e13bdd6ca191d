"""Completes a request's options from the defaults, checks them against the model, and builds its `Submit`."""

import hashlib
import secrets

from octavo.protocol import codec, limits
from octavo.protocol.errors import RequestError
from octavo.protocol.requests import Options
from octavo.protocol.sequences import Capacity, Sampling, Submit
from octavo.services.tokenizer.prompts import check_token_ids


def build_submit(
    request_id: int, prompt: list[int], options: Options, defaults: Options, eos_ids: list[int], capacity: Capacity
) -> Submit:
    if options.choices > capacity.slots:
        raise RequestError(f"is {options.choices}, and the limit is {capacity.slots} (--max-sequences)", "choices")
    check_token_ids(list(options.logit_bias), capacity.vocab_size, "logit_bias")
    check_token_ids(options.stop_token_ids, capacity.vocab_size, "stop_token_ids")
    max_new_tokens = _output_budget(len(prompt), options, defaults, capacity)
    if options.min_new_tokens > max_new_tokens:
        reason = f"is {options.min_new_tokens}, and at most {max_new_tokens} tokens are to be generated"
        raise RequestError(reason, "min_new_tokens")
    scope = b"" if options.cache_salt is None else hashlib.sha256(options.cache_salt.encode()).digest()
    sampling = _sampling(options, defaults, eos_ids, capacity.vocab_size)
    return Submit(
        request_id, codec.pack(prompt), options.choices, max_new_tokens, sampling, scope, options.prompt_logprobs
    )


def _output_budget(prompt_tokens: int, options: Options, defaults: Options, capacity: Capacity) -> int:
    asked = options.max_new_tokens
    exact = None if options.clip_to_context else asked
    if exact and exact > (context_room := capacity.max_length - prompt_tokens):
        raise RequestError(
            f"is {exact}, but the prompt's {prompt_tokens} tokens leave room for {context_room}: the limit for prompt "
            f"and output together is {capacity.max_length} tokens, {capacity.max_length_advice}",
            "max_new_tokens",
        )
    longest = capacity.longest(prompt_tokens, options.choices)
    if (exact or 1) > (room := longest - prompt_tokens):
        bound = f"the KV cache of {capacity.pages * capacity.page_tokens} tokens (--kv-cache-tokens)"
        if longest == limits.REQUEST_TOKENS // options.choices:
            bound = f"the limit of {limits.REQUEST_TOKENS} tokens a request"
        wish = f"{options.choices} choices of {asked or 1} tokens after a prompt of {prompt_tokens}"
        raise RequestError(f"{wish} can never fit in {bound}", "choices")
    return exact or min(room, max(asked or defaults.max_new_tokens or room, options.min_new_tokens))


def _sampling(options: Options, defaults: Options, eos_ids: list[int], vocab_size: int) -> Sampling:
    def setting(name: str, neutral: float) -> float:
        return next(value for value in (getattr(options, name), getattr(defaults, name), neutral) if value is not None)

    temperature, top_k = setting("temperature", 1.0), int(setting("top_k", 0))
    greedy = temperature < limits.GREEDY_TEMPERATURE
    ends = {*options.stop_token_ids, *([] if options.ignore_eos else eos_ids)}
    return Sampling(
        seed=secrets.randbits(63) if options.seed is None else options.seed % 2**64,
        temperature=0.0 if greedy else temperature,
        top_k=top_k if 0 < top_k < vocab_size else 0,
        top_p=max(setting("top_p", 1.0), 1e-9),
        min_p=setting("min_p", 0.0),
        repetition_penalty=setting("repetition_penalty", 1.0),
        presence_penalty=options.presence_penalty,
        frequency_penalty=options.frequency_penalty,
        logit_bias=options.logit_bias,
        min_new_tokens=options.min_new_tokens,
        end_token_ids=sorted(token_id for token_id in ends if 0 <= token_id < vocab_size),
        logprobs=options.logprobs,
    )

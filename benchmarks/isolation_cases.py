"""The requests that isolation.py sends: each limit's largest legal value, their pairs, and known hard requests."""

import itertools
import json
import string
from collections.abc import Callable
from dataclasses import dataclass

from octavo.protocol import limits

MAX_LENGTH = 16_384
# The widest beam search, and the light stream.
MAX_SEQUENCES = limits.BEAMS + 1
WORDS = ["".join(word) for size in (2, 3) for word in itertools.product(string.ascii_lowercase, repeat=size)]
VOCAB_SIZE = 256 + len(WORDS)
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
HELLO = [{"role": "user", "content": "Hello"}]


@dataclass(frozen=True)
class Case:
    name: str
    path: str
    # Returns an object, or its JSON. Bodies are large, so each is built only when its case runs.
    body: Callable[[], dict | bytes]
    # "decoder" and "encoder" run real workers. "fake" makes tokens faster than any model, to press the other actors.
    deployment: str = "decoder"
    # The HTTP statuses that are right for it.
    statuses: tuple[int, ...] = (200,)
    # How long it is watched, as a multiple of --seconds.
    patience: int = 1
    # It takes every sequence, so the wait of a new request is measured in place of a stream.
    fills_the_batch: bool = False


def ids(count, start=0):
    return [(start + place * 7) % VOCAB_SIZE for place in range(count)]


def phrases(start):
    return [ids(limits.TOKENS_IN_PHRASES // limits.PHRASES, start + number) for number in range(limits.PHRASES)]


def filled(head, item, tail):
    """The largest body that is allowed, with `item` repeated between `head` and `tail`."""
    return head + item * ((limits.BODY_BYTES - len(head) - len(tail)) // len(item)) + tail


def schema(properties):
    return {"type": "object", "properties": {word: {"type": "integer"} for word in WORDS[:properties]}}


def tools():
    padding = "x" * (limits.GRAMMAR_CHARS // limits.TOOLS - 400)
    functions = [{"name": word, "description": padding, "parameters": schema(3)} for word in WORDS[: limits.TOOLS]]
    return [{"type": "function", "function": function} for function in functions]


def near_stops():
    """Each all but matches a run of one letter, which is the most work for a matcher."""
    half = limits.STOP_STRING_CHARS // 2
    return ["a" * (half - number) + "b" + "a" * (half + number - 1) for number in range(limits.STOP_STRINGS)]


# The fields that bring one limit to its largest value. Two limits that share no field make a pair.
LIMITS = {
    "prompts": lambda: {"prompt": ["a"] * limits.PROMPTS_PER_REQUEST},
    "length": lambda: {"prompt": ids(MAX_LENGTH - 16)},
    "text": lambda: {"prompt": "a" * limits.PROMPT_CHARS_FLOOR, "truncate_prompt_tokens": 1000},
    "messages": lambda: {"messages": HELLO * limits.CHAT_MESSAGES, "truncate_prompt_tokens": 1000},
    "tools": lambda: {"messages": HELLO, "tools": tools(), "tool_choice": "required", "truncate_prompt_tokens": 1000},
    "choices": lambda: {"n": MAX_SEQUENCES - 1},
    "beams": lambda: {"n": limits.BEAMS, "num_beams": limits.BEAMS},
    "logprobs": lambda: {"echo": True, "logprobs": limits.TOP_LOGPROBS},
    "stops": lambda: {"stop": near_stops(), "stop_token_ids": ids(limits.STOP_TOKEN_IDS, 300)},
    "phrases": lambda: {"bad_words_ids": phrases(0), "stop_token_sequences": phrases(1)},
    "bias": lambda: {"logit_bias": dict.fromkeys(map(str, ids(limits.BIASED_TOKENS)), 1)},
    "ngrams": lambda: {"no_repeat_ngram_size": limits.NGRAM_TOKENS},
    "grammar": lambda: {"structured_outputs": {"choice": [word * 18 for word in WORDS[:17_000]]}},
    "values": lambda: {"metadata": [[]] * (limits.JSON_VALUES - 100_000)},
}


def limit_case(*names):
    """None if the limits cannot go in one request."""
    fields = [field for name in names for field in _FIELDS[name]]
    is_chat = "messages" in fields
    if len(set(fields)) < len(fields) or (is_chat and {"prompt", "echo"} & set(fields)):
        return None

    def body():
        given = {field: value for name in names for field, value in LIMITS[name]().items()}
        return ({} if is_chat else {"prompt": "Hello"}) | {"max_tokens": 8} | given

    # Some pairs pass a third limit, or cannot be combined. The refusal must then be as harmless.
    statuses = (200,) if len(names) == 1 else (200, 400)
    return Case("+".join(names), CHAT if is_chat else COMPLETIONS, body, statuses=statuses)


def wide_echo(**more):
    return {"prompt": ids(3000), "echo": True, "n": 60, "logprobs": limits.TOP_LOGPROBS, "max_tokens": 1} | more


def wide_chat():
    return {"messages": HELLO, "n": 60, "max_tokens": 3000, "logprobs": True, "top_logprobs": limits.TOP_LOGPROBS}


def wide_tgi():
    scores = {"details": True, "top_n_tokens": limits.TOP_LOGPROBS}
    return {"inputs": "Hello", "parameters": {"best_of": 60, "do_sample": True, "max_new_tokens": 1000} | scores}


def many_long_prompts():
    prompt = json.dumps(ids(2500), separators=(",", ":")).encode()
    return b'{"max_tokens":1,"prompt":[' + b",".join([prompt] * limits.PROMPTS_PER_REQUEST) + b"]}"


def triton_rows():
    rows, width = limits.TRITON_BATCH, limits.TRITON_ELEMENTS // limits.TRITON_BATCH - 2
    tensors = {"input_ids": [7] * width, "input_lengths": [width], "request_output_len": [1]}
    inputs = [
        {"name": name, "datatype": "INT32", "shape": [rows, len(row)], "data": row * rows}
        for name, row in tensors.items()
    ]
    return {"inputs": inputs}


def long_responses_history():
    call = {"type": "function_call", "call_id": "a", "name": WORDS[0], "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "a", "output": "x" * 20}
    functions = [{"type": "function", **tool["function"]} for tool in tools()[:100]]
    return {"input": HELLO + [call, result] * _TOOL_TURNS, "tools": functions, "max_output_tokens": 8} | _TRUNCATED


def long_messages_history():
    use = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": WORDS[0], "input": {}}]}
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "x" * 20}]}
    return {"messages": HELLO + [use, result] * _TOOL_TURNS, "max_tokens": 8} | _TRUNCATED


def _fake(name, path, body, **more):
    return Case(name, path, body, "fake", patience=15, **more)


_FIELDS = {name: list(fields()) for name, fields in LIMITS.items()}
_LONG_TEXT = "a" * limits.PROMPT_CHARS_FLOOR
_CUT = b'{"truncate_prompt_tokens":10,"prompt":['
_AMBIGUOUS = {"grammar": "start: e\ne: e e | /[a-z ]/"}
_TOOL_TURNS, _TRUNCATED = limits.CHAT_MESSAGES // 4, {"truncate_prompt_tokens": 1000}
_LETTER_A = str(ord("a") - ord("!"))
_KNOWN = [
    _fake("wide-echo", COMPLETIONS, wide_echo),
    _fake("wide-echo-streamed", COMPLETIONS, lambda: wide_echo(stream=True, max_tokens=100)),
    _fake("wide-chat", CHAT, wide_chat),
    _fake("wide-beams", COMPLETIONS, lambda: LIMITS["beams"]() | {"prompt": "a", "max_tokens": 5000, "logprobs": 20}),
    _fake("wide-tgi", "/generate", wide_tgi),
    _fake("ids-cut-to-10", COMPLETIONS, lambda: filled(_CUT, b"7,", b"7]}")),
    _fake("ids-refused", COMPLETIONS, lambda: filled(b'{"prompt":[', b"1234,", b"7]}"), statuses=(400,)),
    _fake("values-refused", COMPLETIONS, lambda: filled(b'{"metadata":[', b"[],", b"[]]}"), statuses=(400,)),
    _fake("escapes", COMPLETIONS, lambda: filled(b'{"prompt":"a","user":"', b"\\n", b'"}')),
    _fake("long-prompts", COMPLETIONS, many_long_prompts),
    _fake("tokenize", "/tokenize", lambda: {"prompt": _LONG_TEXT, "return_token_strs": True}),
    _fake("tokenize-tgi", "/tokenize", lambda: {"inputs": _LONG_TEXT}),
    _fake("detokenize", "/detokenize", lambda: {"tokens": ids(limits.TOKENS_TO_DECODE_FLOOR)}),
    _fake("responses-history", RESPONSES, long_responses_history),
    _fake("messages-history", MESSAGES, long_messages_history),
    _fake("messages-count", f"{MESSAGES}/count_tokens", long_messages_history),
    _fake("triton-rows", "/v2/models/tensorrt_llm/infer", triton_rows),
    Case(
        "near-stops",
        COMPLETIONS,
        lambda: {"prompt": "a", "n": 64, "max_tokens": 1500, "stop": near_stops(), "logit_bias": {_LETTER_A: 100}},
        patience=3,
    ),
    Case(
        "ambiguous-grammar",
        COMPLETIONS,
        lambda: {"prompt": "a", "n": 32, "max_tokens": 200, "structured_outputs": _AMBIGUOUS},
        statuses=(200, 400),
        patience=3,
    ),
    Case("wide-schema", COMPLETIONS, lambda: {"prompt": "a", "structured_outputs": {"json": schema(501)}}),
    Case(
        "full-batch", COMPLETIONS, lambda: {"prompt": "a", "n": MAX_SEQUENCES, "max_tokens": 4000}, fills_the_batch=True
    ),
    Case("encoder-input", COMPLETIONS, lambda: {"prompt": ids(5000), "max_tokens": 1}, "encoder", patience=15),
]
_PAIRS = filter(None, itertools.starmap(limit_case, itertools.combinations(LIMITS, 2)))
CASES = [*map(limit_case, LIMITS), *_PAIRS, *_KNOWN]

"""A process that builds a grammar from each `GrammarSpec`, and checks that each compiles within the limits.

llguidance cannot be interrupted, so a grammar that takes too long, or too much memory or stack, ends this process and
never reaches a worker. Its input is the tokens' bytes and then specs, and it exits when that closes.
"""

import contextlib
import json
import re
import resource
import signal
import sys
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from octavo.protocol import limits
from octavo.protocol.errors import ErrorInfo, RequestError
from octavo.protocol.matchers import Matchers, describe, fault_of
from octavo.protocol.transport.pipes import read_frame, write_frame
from octavo.services.tokenizer.grammar.constraints import PREAMBLE, GrammarSpec, Part
from octavo.services.tokenizer.grammar.schemas.arguments import convert_arguments
from octavo.services.tokenizer.grammar.schemas.document import UnenforceableError
from octavo.services.tokenizer.grammar.schemas.grammar import convert_schema, inline

# Less than a worker's thread has, so that what fits here fits there.
_STACK_BYTES = 1 << 20
_PROBED_TOKENS = 8
# Strings, comments and patterns are matched only to be stepped over.
_LARK_TOKEN = re.compile(
    r"""
    "(?:\\.|[^"\\])*" | (?://|\#).* | /(?:\\.|[^/\\])+/
    | (?P<schema>%json\s*(?=\{))
    | (?P<temperature>[\[,][ \t]*temperature[ \t]*=)
    """,
    re.VERBOSE,
)


def build(spec: GrammarSpec, matchers: Matchers) -> str:
    parts = [_convert(part) for part in spec.parts]
    grammar = _join(spec.frame, parts)
    if fault := _fault(grammar, matchers):
        for part, converted in zip(spec.parts, parts, strict=True) if parts[1:] else ():
            if own := _fault(_join(f"{PREAMBLE}\nstart: @part0", [converted]), matchers):
                raise RequestError(f"cannot be enforced: {own}", part.field)
        raise RequestError(f"cannot be enforced: {fault}", spec.field if parts[1:] else spec.parts[0].field)
    return grammar


def _convert(part: Part) -> dict[str, Any]:
    try:
        match part.kind:
            case "json_schema":
                if not isinstance(schema := json.loads(part.text), dict):
                    raise ValueError("a schema must be a JSON object")
                if part.arguments:
                    return convert_arguments(schema, part.lenient, part.arguments)
                return convert_schema(schema, part.lenient)
            case "regex":
                return {"lark_grammar": f"start: /{regex_to_lark(part.text, 'd') or '()'}/"}
            case "choice":
                return {"lark_grammar": f"start: ONE\nONE: {' | '.join(map(json.dumps, json.loads(part.text)))}"}
            case "grammar":
                return {"lark_grammar": _convert_grammar(part.text)}
    except UnenforceableError as error:
        raise RequestError(f"cannot be enforced: {describe(str(error))}", part.field) from None
    except Exception as error:  # the GBNF reader raises all sorts
        raise RequestError(f"cannot be read: {str(error)[:500] or type(error).__name__}", part.field) from None


def _convert_grammar(text: str) -> str:
    """Converts a user's Lark or GBNF. A `%json` schema inside it accepts the same JSON as one that is sent alone."""
    lark, pieces, copied, place = any_to_lark(text), [], 0, 0
    while found := _LARK_TOKEN.search(lark, place):
        place = found.end()
        if found["temperature"]:  # llguidance takes this option of a rule, and leaves it to the sampler
            raise UnenforceableError("a rule cannot have a temperature of its own. Set the request's")
        if found["schema"]:
            schema, place = json.JSONDecoder().raw_decode(lark, place)
            pieces += [lark[copied : found.start()], inline(convert_schema(schema, lenient=False))]
            copied = place
    return "".join([*pieces, lark[copied:]])


def _join(frame: str, parts: list[dict[str, Any]]) -> str:
    named = ({"name": f"part{place}", **part} for place, part in enumerate(parts))
    return json.dumps({"grammars": [{"lark_grammar": frame}, *named]}, separators=(",", ":"))


def _fault(grammar: str, matchers: Matchers) -> str:
    """Why a grammar cannot be used, if so. It follows forced tokens too, since the vocabulary may lack them."""
    matcher = matchers.compile(grammar)
    for _ in range(_PROBED_TOKENS):
        allowed = int.from_bytes(matcher.compute_bitmask(), "little")
        if allowed.bit_count() != 1 or (token_id := allowed.bit_length() - 1) == matchers.end_id:
            break
        matcher.consume_token(token_id)
    return fault_of(matcher)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    for which, limit in (
        (resource.RLIMIT_DATA, limits.GRAMMAR_COMPILE_BYTES),
        (resource.RLIMIT_STACK, _STACK_BYTES),
        (resource.RLIMIT_CORE, 0),
    ):
        with contextlib.suppress(ValueError, OSError):  # a lower limit is in force
            resource.setrlimit(which, (limit, limit))
    matchers = Matchers(read_frame(sys.stdin.buffer, list[bytes]))
    while spec := read_frame(sys.stdin.buffer, GrammarSpec):
        signal.setitimer(signal.ITIMER_PROF, limits.GRAMMAR_COMPILE_S)
        try:
            answer: str | ErrorInfo = build(spec, matchers)
        except RequestError as error:
            answer = error.info()
        signal.setitimer(signal.ITIMER_PROF, 0)
        write_frame(sys.stdout.buffer, answer)


if __name__ == "__main__":
    main()

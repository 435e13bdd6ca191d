"""llguidance, set up in one way for the process that checks grammars and for the workers that follow them."""

from types import SimpleNamespace

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from octavo.protocol import limits

_LIMITS = LLParserLimits(max_items_in_row=limits.GRAMMAR_PARSER_ITEMS, step_lexer_fuel=1_000_000, verbose_errors=False)
_FAULT_CHARS = 500


class _Source(SimpleNamespace):
    def __call__(self, text: bytes) -> list[int]:
        """llguidance encodes only text that it forces, and our grammars turn forcing off."""
        return []


class Matchers:
    """Compiles grammars. Requests have different stop tokens, so a made-up `end_id` stands for those in masks."""

    def __init__(self, tokens: list[bytes]) -> None:
        self.end_id = len(tokens)
        source = _Source(tokens=[*tokens, b"\xff<end>"], eos_token_id=self.end_id, bos_token_id=None)
        self._tokenizer = LLTokenizer(TokenizerWrapper(source))

    def compile(self, grammar: str) -> LLMatcher:
        """Compiles a grammar, releasing the GIL. A bad one gives a matcher in an error state; see `fault_of`."""
        return LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)

    def token_bytes(self, token_id: int) -> bytes:
        return self._tokenizer.decode_bytes([token_id])


def fault_of(matcher: LLMatcher) -> str:
    return describe(matcher.get_error()) if matcher.is_error() else ""


def describe(error: str) -> str:
    """llguidance's error, as one short line."""
    error = " ".join(error.partition("<non-verbose/>")[0].split())
    if error.startswith("NoExtension"):
        return "the model has no token with which to go on"
    return error[:_FAULT_CHARS]

"""Compiles grammars on threads, off the step loop, and keeps each until its request is admitted."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from llguidance import LLMatcher

from octavo.protocol.background import Background
from octavo.protocol.matchers import Matchers, fault_of
from octavo.protocol.messages.grammars import CompileGrammar, DropGrammar, GrammarCompiled, TokenBytes
from octavo.protocol.transport import codec
from octavo.protocol.transport.codec import Message

GrammarMessage = TokenBytes | CompileGrammar | DropGrammar


class CompiledGrammar(NamedTuple):
    fresh: LLMatcher
    # By choice, a matcher that has read that choice's output so far.
    resumed: dict[int, LLMatcher]
    token_bytes: Callable[[int], bytes]


class GrammarCompiler(Background):
    def __init__(self) -> None:
        super().__init__()
        self._threads = ThreadPoolExecutor(2)
        self._matchers: Future[Matchers] = Future()
        # None while it is being compiled.
        self._compiled: dict[int, CompiledGrammar | None] = {}

    def handle(self, message: GrammarMessage, send: Callable[[Message], None]) -> None:
        match message:
            case TokenBytes():
                self._matchers = self._threads.submit(Matchers, message.tokens)
            case CompileGrammar():
                self._compile(message, send)
            case DropGrammar():
                self._compiled.pop(message.key, None)

    def take(self, key: int) -> CompiledGrammar:
        compiled = self._compiled.pop(key)
        assert compiled
        return compiled

    def forget(self) -> None:
        """Drops every grammar, since a new session's keys start over."""
        self._compiled = {}

    def _compile(self, request: CompileGrammar, send: Callable[[Message], None]) -> None:
        key, compiled, matchers = request.key, self._compiled, self._matchers

        def work() -> CompiledGrammar | None:
            if key not in compiled:
                return None
            fresh = matchers.result().compile(request.grammar)
            fresh.compute_bitmask()  # this builds lexer states, which each choice would otherwise build in a step
            resumed = {choice: fresh.deep_copy() for choice in request.outputs}
            for choice, output in request.outputs.items():
                for token_id in codec.unpack(output):  # one at a time, since llguidance holds the GIL meanwhile
                    if key not in compiled:
                        return None
                    resumed[choice].consume_token(token_id)
            return CompiledGrammar(fresh, resumed, matchers.result().token_bytes)

        def then(result: Callable[[], CompiledGrammar | None]) -> None:
            if compiled is self._compiled and key in compiled and (ready := result()):
                compiled[key] = ready
                send(GrammarCompiled(key, fault_of(ready.fresh)))

        compiled[key] = None
        self.start(self._threads, work, then)

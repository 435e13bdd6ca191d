"""Messages that bring a request's grammar to a worker, which compiles it before the request is admitted."""

from octavo.protocol.codec import Message


class Spellings(Message):
    """The bytes of each of the model's tokens, and none for one that no grammar may use. It precedes any grammar."""

    tokens: list[bytes]


class CompileGrammar(Message):
    """The result waits under `key` for one admission, or for `DropGrammar`."""

    key: int
    grammar: str


class GrammarCompiled(Message):
    key: int
    fault: str = ""


class DropGrammar(Message):
    key: int

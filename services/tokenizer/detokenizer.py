"""Tokens to text, one at a time, at a cost that does not grow with the text."""

import codecs

from octavo.services.tokenizer.vocabulary import Vocabulary

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """`continues` says that text comes before, so that the first token keeps its leading space."""

    def __init__(self, vocabulary: Vocabulary, continues: bool, skip_special_tokens: bool) -> None:
        self._vocabulary = vocabulary
        self._skipped = vocabulary.special_ids if skip_special_tokens else frozenset()
        self._opens_text = not continues
        self._utf8 = _Utf8Decoder(errors="replace")

    def token_bytes(self, token_id: int) -> bytes:
        """What this token would add if it came next."""
        return self._vocabulary.token_bytes(token_id, self._opens_text)

    def feed(self, token_id: int) -> str:
        """The bytes of an unfinished character are held back."""
        if token_id in self._skipped:
            return ""
        utf8 = self.token_bytes(token_id)
        self._opens_text = False
        return self._utf8.decode(utf8)

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)

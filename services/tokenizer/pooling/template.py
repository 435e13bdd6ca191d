"""Writes a pooling input with a chat template, as rerankers that are language models need.

As in `sentence-transformers` and vLLM, a pair is a "query" message and a "document" message. A single text is a "user"
message, and an instruction is a "system" message.
"""

import itertools
from collections.abc import Sequence

from octavo.protocol.errors import RequestError, StartupError, field_names
from octavo.protocol.pooling.config import PoolingConfig
from octavo.services.tokenizer.control_tokens import Mask
from octavo.services.tokenizer.vocabulary import Vocabulary

# The prompt that Qwen3-Reranker was trained on. Its first release came with Qwen3's ordinary chat template instead.
_QWEN3_RERANKER = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n<Instruct>: '
    "{{ messages[0].content if messages[0].role == 'system' else "
    "'Given a web search query, retrieve relevant passages that answer the query' }}\n"
    "<Query>: {{ messages[-2].content }}\n<Document>: {{ messages[-1].content }}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>{{ '\\n\\n' }}"
)
_ROLES = {1: ("user",), 2: ("query", "document")}
_PROBES = ("first probe", "second probe")


class PoolingTemplate:
    """`source` is a template to use in place of the tokenizer's own."""

    def __init__(self, vocabulary: Vocabulary, config: PoolingConfig, trusts: bool, source: str | None = None) -> None:
        self._vocabulary, self._trusts_special_tokens, self._source = vocabulary, trusts, source
        self._variables, self._structured = dict(config.template_variables), config.structured_messages
        self._add_generation_prompt = bool(self._variables.pop("add_generation_prompt", False))
        # By the number of texts that it has a place for, the tokens that end every input.
        self.endings = {count: self._ending(count) for count in _ROLES if self._shows(count, "")}
        self.takes_instruction = any(self._shows(count, "an instruction") for count in self.endings)

    def encode(self, texts: Sequence[str], instruction: str) -> list[int]:
        """Control tokens that the texts or the instruction spell out stay text."""

        def masked(mask: Mask) -> str:
            return self._render(list(map(mask, texts)), mask(instruction))

        text = self._render(texts, instruction)
        if self._trusts_special_tokens:
            return self._vocabulary.encode(text, add_special_tokens=False)
        return self._vocabulary.control_tokens.encode(text, masked)

    def _render(self, texts: Sequence[str], instruction: str) -> str:
        turns = [*[("system", instruction)] * bool(instruction), *zip(_ROLES[len(texts)], texts, strict=True)]
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if self._structured else text}
            for role, text in turns
        ]
        with field_names({"messages": "input"}):
            return self._vocabulary.render_chat(
                messages, self._source, variables=self._variables, add_generation_prompt=self._add_generation_prompt
            )

    def _shows(self, count: int, instruction: str) -> bool:
        try:
            text = self._render(_PROBES[:count], instruction)
        except RequestError:
            return False
        return all(probe in text for probe in (*_PROBES[:count], instruction))

    def _ending(self, count: int) -> list[int]:
        one, other = (self.encode([text] * count, "")[::-1] for text in ("0", "1 2 3 4"))
        shared = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
        return [token_id for token_id, _ in shared][::-1]


def choose_template(
    vocabulary: Vocabulary, config: PoolingConfig, trusts_special_tokens: bool, is_qwen3: bool
) -> PoolingTemplate | None:
    """The template that the model's inputs need, if they need one."""
    if config.template == "none":
        return None
    own = PoolingTemplate(vocabulary, config, trusts_special_tokens) if vocabulary.chat_template else None
    if own and (2 if config.labels else 1) in own.endings:
        return own
    if config.template == "if_able":
        return None
    if is_qwen3 and config.head == "tokens":
        return PoolingTemplate(vocabulary, config, trusts_special_tokens, _QWEN3_RERANKER)
    roles = " and a ".join(map(repr, _ROLES[2 if config.labels else 1]))
    raise StartupError(f"this model needs a chat template that shows a {roles} message. Give one with --chat-template")

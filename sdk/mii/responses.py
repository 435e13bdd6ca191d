"""What MII's calls return."""

from dataclasses import dataclass
from typing import Any, Self

from octavo.mii.constants import GenerationFinishReason


@dataclass(repr=False)
class Response:
    generated_text: str
    prompt_length: int
    generated_length: int
    # It is a string too.
    finish_reason: GenerationFinishReason

    def __repr__(self) -> str:
        return self.generated_text

    def to_msg_dict(self) -> dict[str, Any]:
        return vars(self) | {"finish_reason": str(self.finish_reason)}

    @classmethod
    def from_msg_dict(cls, msg: dict[str, Any]) -> Self:
        response = cls(**msg)
        response.finish_reason = GenerationFinishReason(response.finish_reason)
        return response


class Responses(list[Response]):
    @property
    def response(self) -> list[str]:
        """The texts, as MII 0.1 gave them."""
        return [one.generated_text for one in self]

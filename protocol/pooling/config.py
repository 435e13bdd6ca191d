"""All that decides how a model's hidden states become an embedding or scores."""

from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from octavo.protocol.config.settings import PoolingMode
from octavo.protocol.messages.pooling import ScoreActivation, Task


class Dense(msgspec.Struct, frozen=True, kw_only=True):
    """A `sentence-transformers` module. Its fields and defaults are those of its config.json."""

    path: str
    in_features: int
    out_features: int
    bias: bool = True
    activation_function: str = "torch.nn.modules.activation.Tanh"
    use_residual: bool = False


class LayerNorm(msgspec.Struct, frozen=True):
    path: str


class Normalize(msgspec.Struct, frozen=True):
    pass


@dataclass
class PoolingConfig:
    # "classifier" is the checkpoint's own head. "tokens" scores by the logits of `score_tokens`.
    head: Literal["classifier", "tokens"] | None = None
    # Their results lie side by side.
    modes: tuple[PoolingMode, ...] = ("mean",)
    include_prompt: bool = True
    # They follow pooling. A last `Normalize` is not among them, since a request may turn it off: see `normalizes`.
    modules: list[Dense | LayerNorm | Normalize] = field(default_factory=list)
    normalizes: bool = False
    # The length of an embedding, unless a request says otherwise.
    dimensions: int | None = None
    # The score is the first one's logit, less that of the second if there is one.
    score_tokens: tuple[int | str, ...] = ()
    # Empty for a model that embeds.
    labels: tuple[str, ...] = ()
    activation: ScoreActivation = "identity"
    # What turns its logits into probabilities.
    probabilities: ScoreActivation = "sigmoid"
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    max_length: int | None = None
    lower_case: bool = False
    # Which inputs go through the chat template. "if_able" means pairs, if the template has a place for both texts.
    template: Literal["none", "if_able", "pairs", "all"] = "none"
    template_variables: dict[str, Any] = field(default_factory=dict)
    # The template takes a message's content as a list of parts.
    structured_messages: bool = False

    @property
    def tasks(self) -> tuple[Task, ...]:
        by_labels: list[tuple[Task, ...]] = [("embed",), ("score", "classify"), ("classify",)]
        return by_labels[min(len(self.labels), 2)]

    def width(self, hidden_size: int) -> int:
        """How many numbers a worker returns for an input."""
        outputs = [module.out_features for module in self.modules if isinstance(module, Dense)]
        return len(self.labels) or (outputs[-1] if outputs else hidden_size * len(self.modes))

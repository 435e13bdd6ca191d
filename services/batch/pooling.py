"""Embeds or classifies a batch's plain rows, and applies the command's flags to its pooling requests."""

import contextlib
from collections.abc import Mapping
from typing import Any

from octavo.protocol.client.pooling import pool
from octavo.protocol.client.pooling_keywords import KEYWORDS, make_options
from octavo.protocol.errors import OverloadedError, RequestError, field_names
from octavo.protocol.messages.pooling import Task
from octavo.services.batch.inputs import PRIORITY
from octavo.services.batch.source import BatchError
from octavo.services.serving.models import ServedModel
from octavo.services.serving.pooling.rows import float_rows

# The command's flags, under the SDK's names.
Flags = Mapping[str, Any]
# What a plain row's result has in place of generated text.
POOLED_FIELDS: dict[Task, tuple[str, ...]] = {"embed": ("embedding",), "classify": ("label", "score", "scores")}


class Pooler:
    def __init__(self, model: ServedModel, flags: Flags) -> None:
        self._model, self._info, self._flags = model, model.info.pooling, {"priority": PRIORITY, **flags}
        self._task: Task = "embed"
        # The result of a plain row that failed. It is None unless such rows are pooled.
        self.blank: dict[str, Any] | None = None

    async def check_for_rows(self) -> None:
        """Prepares for plain rows. It pools one short text, so that a bad flag fails before any row does."""
        assert self._info
        name, self._task = self._model.name, self._info.tasks[0]
        if self._task == "score":
            raise BatchError(f"{name} scores pairs, so it needs batch lines with the url /v1/rerank or /score")
        if unused := sorted(self._flags.keys() - KEYWORDS[self._task].__annotations__):
            raise RequestError(f"would have no effect, since {name} can only {self._task}", unused[0])
        self.blank = dict.fromkeys(POOLED_FIELDS[self._task])
        with contextlib.suppress(OverloadedError):
            await self.answer("a")

    async def answer(self, text: str) -> tuple[dict[str, Any], int]:
        """Returns a plain row's result, and its number of tokens."""
        assert self._info
        with field_names({"input[0]": "prompt"}):
            pooled = await pool(self._model.connection, self._task, [text], make_options(self._task, self._flags))
        [values], [tokens], labels = float_rows(pooled), pooled.token_counts, self._info.labels
        if self._task == "embed":
            return {"embedding": values}, tokens
        scores = dict(zip(labels, values, strict=True))
        return {"label": labels[values.index(max(values))], "score": max(values), "scores": scores}, tokens

    def with_flags(self, task: Task, body: dict[str, Any]) -> dict[str, Any]:
        """Supplies what a request's body leaves out. One that names no model gets the job's, if that has the task."""
        names = ("priority", "truncate_prompt_tokens", *(("dimensions", "prompt_name") if task == "embed" else ()))
        filled = {name: self._flags[name] for name in names if name in self._flags} | body
        if self._info and task in self._info.tasks and body.get("model") in (None, *self._model.settings.model_names):
            adapter = self._flags.get("adapter")
            filled["model"] = f"{self._model.name}:{adapter}" if adapter else body.get("model", self._model.name)
        return filled

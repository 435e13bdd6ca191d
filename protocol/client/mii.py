"""MII's generation keywords and responses, which its Python clients and its REST route share."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, Any, Self

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from octavo.protocol.client.connection import Connection
from octavo.protocol.client.keywords import refuse_unknown
from octavo.protocol.client.request_group import RequestGroup
from octavo.protocol.config.settings import MiiSettings
from octavo.protocol.conversion import parse, without_nulls
from octavo.protocol.errors import TRUNCATION_HINT, RequestError, ServingError
from octavo.protocol.messages.requests import Accepted, Delta, Options

Positive = Annotated[int, Meta(gt=0, lt=2**62)]

_FIELD_NAMES = {"stop_strings": "stop", "default_new_tokens": "max_new_tokens", "prompt": "prompts"}


class GenerationFinishReason(StrEnum):
    STOP = "stop"
    LENGTH = "length"
    NONE = "none"


@dataclass(repr=False)
class Response:
    generated_text: str
    prompt_length: int
    generated_length: int
    # It compares equal to its string.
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


class _Keywords(msgspec.Struct, kw_only=True):
    max_length: Positive | None = None
    max_new_tokens: Positive | None = None
    min_new_tokens: int = 0
    ignore_eos: bool = False
    return_full_text: bool = False
    do_sample: bool = True
    top_p: Annotated[float, Meta(gt=0, le=1)] = 0.9
    top_k: Positive | None = None
    temperature: Annotated[float, Meta(gt=0)] | None = None
    stop: str | list[str] = []
    # MII overwrites these two, whatever a caller gives.
    stream: bool = False
    prompt_length: int = 0


class Call:
    """One call's prompts and keywords, checked."""

    def __init__(self, prompts: object, keywords: dict[str, Any], rules: MiiSettings) -> None:
        refuse_unknown(keywords, _Keywords.__struct_fields__)
        try:
            self.prompts = msgspec.convert([prompts] if isinstance(prompts, str) else prompts, list[str])
        except msgspec.ValidationError:
            raise RequestError("must be a string or a list of strings", "prompts") from None
        self._given = parse(without_nulls(keywords), _Keywords)
        self._max_length = self._given.max_length or rules.max_length

    async def generate(self, connection: Connection) -> Responses:
        if self._given.stream:
            raise RequestError("needs streaming_fn, which only a client has", "stream")
        with self._reworded(connection), RequestGroup(connection, len(self.prompts)) as group:
            answers = await group.gather(self.prompts, self._options())
        return Responses(
            Response(self._opening(prompt) + delta.text, finished.prompt_tokens, len(delta.token_ids), _reason(delta))
            for prompt, ([delta], finished) in zip(self.prompts, answers, strict=True)
        )

    async def stream(self, connection: Connection, send: Callable[[list[Response]], None]) -> None:
        """Streams a response for each token, then one with the finish reason. `send` gets them in batches."""
        [prompt], prompt_tokens, count = self.prompts, 0, 0
        with self._reworded(connection), RequestGroup(connection) as group:
            group.submit(prompt, replace(self._options(), coalesce=True), True)
            opening, running = self._opening(prompt), GenerationFinishReason.NONE
            async for updates in group:
                responses = []
                for update in updates:
                    if isinstance(update, Delta):
                        for text in update.pieces:
                            responses.append(Response(opening + text, prompt_tokens, count := count + 1, running))
                            opening = ""
                        if update.finish_reason:
                            responses.append(Response("", prompt_tokens, count, _reason(update)))
                    elif isinstance(update, Accepted):
                        prompt_tokens = update.prompt_tokens
                send(responses)

    def _opening(self, prompt: str) -> str:
        return prompt if self._given.return_full_text else ""

    def _options(self) -> Options:
        given = self._given
        stops = [given.stop] if isinstance(given.stop, str) else given.stop
        options = Options(
            model_defaults=False,
            max_length=self._max_length,
            default_new_tokens=given.max_new_tokens,
            min_new_tokens=min(given.min_new_tokens, given.max_new_tokens or given.min_new_tokens),
            ignore_eos=given.ignore_eos,
            stop_strings=[stop for stop in stops if stop and not given.ignore_eos],
            temperature=0.0,
            temperature_last=True,
            skip_special_tokens=False,
            decode_alone=not given.return_full_text,
        )
        if given.do_sample:
            options.temperature, options.top_k, options.top_p = given.temperature, given.top_k, given.top_p
        return options

    @contextlib.contextmanager
    def _reworded(self, connection: Connection) -> Iterator[None]:
        """Starts the refusal of a long prompt with MII's own words, since programs match on them."""
        served = connection.require_serving().max_length
        try:
            yield
        except ServingError as error:
            if not error.prompt_tokens:
                raise error.with_field_names(_FIELD_NAMES) from None
            limit = min(self._max_length or served, served)
            reason = f"max_length ({limit}) must be greater than prompt_length ({error.prompt_tokens})"
            if error.field == "max_length":
                advice = "Pass a larger max_length with the request"
            else:
                advice = f"The {error.field} {error.reason.removesuffix(TRUNCATION_HINT)}"
                advice = advice.replace("--max-length", "the deployment's max_length")
            raise RequestError(f"{reason}. {advice}", prompt_tokens=error.prompt_tokens) from None


def _reason(delta: Delta) -> GenerationFinishReason:
    return GenerationFinishReason(delta.short_reason or "none")

"""Converts the SDK's prompts and keywords, which follow `transformers.generate`, to a request."""

import contextlib
import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypedDict

import msgspec
from msgspec.structs import replace

from octavo.protocol.client.uploads import Weights
from octavo.protocol.conversion import convert, parse
from octavo.protocol.errors import RequestError
from octavo.protocol.messages.requests import Chat, Options
from octavo.protocol.messages.sampling import GREEDY_VALUES, SamplingOptions

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
_NOT_OPTIONS = ("adapter_weights", "continue_final_message")


class ScoreKeywords(TypedDict, total=False):
    """The keywords of `score`, all of which `generate` takes too."""

    logprobs: int | None
    truncate_prompt_tokens: int | None
    cache_salt: str | None
    priority: int | None
    timeout_s: float | None
    adapter: str | None
    adapter_weights: Weights | None
    tools: Sequence[Mapping[str, Any]] | None
    chat_template_kwargs: Mapping[str, Any] | None
    reasoning_effort: str | None
    continue_final_message: bool | None


class Keywords(SamplingOptions, ScoreKeywords, total=False):
    do_sample: bool | None
    prompt_logprobs: bool | None
    untrusted_spans: Sequence[tuple[int, int]] | None
    # A Pydantic class, or a schema as a mapping or as JSON text.
    json_schema: type | Mapping[str, Any] | str | None
    regex: str | None
    choice: Sequence[str] | None
    grammar: str | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None


def plain(value: Any) -> Any:
    """Converts arrays, tensors and their scalars to lists and numbers."""
    if isinstance(value, Mapping):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple) and value and hasattr(value[0], "tolist"):
        return [plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def _schema_text(schema: Any) -> str:
    try:
        if hasattr(schema, "model_json_schema"):
            schema = schema.model_json_schema()
            for one in (schema, *schema.get("$defs", {}).values()):
                if "properties" in one:  # the class would throw other keys away
                    one.setdefault("additionalProperties", False)
        return schema if isinstance(schema, str) else json.dumps(schema, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"must be a JSON schema or a Pydantic class: {error}", "json_schema") from None


def refuse_unknown(keywords: Mapping[str, object], known: Collection[str]) -> None:
    if unknown := sorted(keywords.keys() - set(known)):
        raise RequestError(f"is not supported. These are: {', '.join(known)}", unknown[0][:100])


def make_score_options(continuations: str | Sequence[str | Sequence[int]], keywords: ScoreKeywords) -> list[Options]:
    refuse_unknown(keywords, ScoreKeywords.__annotations__)
    options = make_options(keywords)
    # One alternative tells whether a token was the likeliest.
    options.echo, options.max_new_tokens, options.logprobs = True, 0, options.logprobs or 1
    try:
        given = [continuations] if isinstance(continuations, str) else plain(continuations)
        return [replace(options, continuation=one) for one in convert(given, list[str | list[int]])]
    except msgspec.ValidationError:
        raise RequestError("must be a list, of strings or of lists of token ids", "continuations") from None


def make_options(keywords: Keywords | ScoreKeywords) -> Options:
    refuse_unknown(keywords, Keywords.__annotations__)
    given = {name: plain(value) for name, value in keywords.items() if value is not None and name not in _NOT_OPTIONS}
    if keywords.get("adapter_weights") is not None and "adapter" not in given:
        raise RequestError("needs adapter, the id to keep them under", "adapter_weights")
    do_sample = given.get("do_sample", any(name in given for name in GREEDY_VALUES))
    if do_sample not in (True, False):
        raise RequestError("must be True or False", "do_sample")
    if not do_sample:
        for name, greedy in GREEDY_VALUES.items():
            if name in given and given[name] not in greedy:
                raise RequestError("would have no effect, since do_sample is False", name)
        given["temperature"] = 0.0
    given["do_sample"] = bool(given.get("do_sample"))
    if "json_schema" in given:
        given["json_schema"] = _schema_text(given["json_schema"])
    return parse(given, Options)


def make_prompt(prompt: Prompt, keywords: Keywords | ScoreKeywords) -> str | list[int] | Chat:
    made, continues = _convert_prompt(prompt), keywords.get("continue_final_message")
    if continues not in (None, True, False):
        raise RequestError("must be True or False", "continue_final_message")
    if not continues:
        return made
    if not isinstance(made, Chat):
        raise RequestError("needs the prompt to be chat messages", "continue_final_message")
    return replace(made, continue_final_message=True)


def _convert_prompt(prompt: Prompt) -> str | list[int] | Chat:
    given = plain(prompt)
    if isinstance(given, str):
        return str(given)
    if isinstance(given, list | tuple):
        with contextlib.suppress(msgspec.ValidationError):
            if given and isinstance(given[0], Mapping):
                return Chat(msgspec.convert(given, list[dict[str, Any]]))
            return convert(given, list[int])
    raise RequestError("must be a string, a list of token ids or a list of chat messages", "prompt")


def make_prompts(prompts: Prompt | Sequence[Prompt], keywords: Keywords) -> list[str | list[int] | Chat]:
    """Converts one prompt or a list of them. An empty list means no prompts."""
    given = plain(prompts)
    if isinstance(given, list | tuple) and (not given or isinstance(plain(given[0]), str | list | tuple)):
        return [make_prompt(prompt, keywords) for prompt in given]
    return [make_prompt(given, keywords)]

"""The bodies of completion and chat requests, and their conversion to `Options`."""

import json
import operator
from array import array
from typing import Annotated, Any, ClassVar, Literal, Self

import msgspec

from octavo.protocol import limits
from octavo.protocol.client.request_group import Prompt
from octavo.protocol.conversion import convert, parse
from octavo.protocol.errors import RequestError
from octavo.protocol.messages.adapters import Upload
from octavo.protocol.messages.requests import Chat, Options
from octavo.protocol.messages.sampling import FIELDS, OPENAI_NAMES, OpenAIFields
from octavo.protocol.storage.adapter_store import AdapterStore
from octavo.services.serving.tgi.requests import Grammar

_DEFAULT_COMPLETION_TOKENS = 16
_ANY_OBJECT = {"type": "object"}
_sampling_values = operator.attrgetter(*FIELDS)
# These fields identify, route or speed up a request elsewhere, or tune OpenAI's own models. They change no answer.
HINTS = frozenset(
    {"user", "metadata", "store", "service_tier", "safety_identifier", "verbosity", "prediction"}
    | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "guided_decoding_backend"}
)
# vLLM's earlier names for the fields of `structured_outputs`.
_GUIDED = {f"guided_{kind}": kind for kind in ("json", "regex", "choice", "grammar")}
# Fields that Octavo, or one of the two routes, does not implement, each with the values that make it a no-op.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "parallel_tool_calls": (True, False),
    "modalities": (["text"],),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "include_reasoning": (True,),
    "reasoning_effort": ("none",),
    "chat_template_kwargs": ({},),
}


class StreamOptions(msgspec.Struct, forbid_unknown_fields=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None


class NamedSchema(msgspec.Struct, forbid_unknown_fields=True):
    schema: dict[str, Any]
    # A schema is always enforced, and the model sees neither its name nor its description.
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(msgspec.Struct, forbid_unknown_fields=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(msgspec.Struct, forbid_unknown_fields=True):
    json: str | dict[str, Any] | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None


class SentAdapter(msgspec.Struct, forbid_unknown_fields=True):
    config: dict[str, Any]
    # A safetensors file, in base64.
    weights: bytes

    def stage(self, store: AdapterStore) -> Upload:
        return store.stage_bytes(msgspec.json.encode(self.config), self.weights)


class OpenAIRequest(OpenAIFields, kw_only=True):  # type: ignore
    """What both routes take: each of `SamplingOptions`, under OpenAI's name for it, and these."""

    api_names: ClassVar[dict[str, str]] = OPENAI_NAMES | {"adapter": "model", "weights": "lora"}

    model: str | None = None
    # The response's id ends with it.
    request_id: Annotated[str, msgspec.Meta(max_length=limits.NAME_CHARS)] | None = None
    lora: SentAdapter | None = None
    max_completion_tokens: int | None = None
    use_beam_search: bool | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: str | dict[str, Any] | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    return_token_ids: bool = False
    stream: bool = False
    stream_options: StreamOptions | None = None

    @classmethod
    def parse(cls, given: dict[str, Any]) -> Self:
        given = {field: value for field, value in given.items() if value is not None and field not in HINTS}
        known = cls.__struct_encode_fields__
        for field, value in given.items():
            is_plain_best_of = field == "best_of" and value == given.get("n")
            if field not in known and value not in _NEUTRAL.get(field, ()) and not is_plain_best_of:
                reason = "is not supported" if field in _NEUTRAL else "is not a field that Octavo supports"
                raise RequestError(reason, field[:100])
        body = parse(given, cls, str_keys=True)
        if body.stream_options and not body.stream:
            raise RequestError("is allowed only when stream is true", "stream_options")
        if body.stream_options and body.stream_options.include_obfuscation:
            raise RequestError("is not supported", "stream_options.include_obfuscation")
        if len({body.max_new_tokens, body.max_completion_tokens} - {None}) > 1:
            raise RequestError("differs from max_completion_tokens; give only one of them", "max_tokens")
        if body.use_beam_search is False and (body.num_beams or 1) > 1:
            raise RequestError(f"is false, but num_beams is {body.num_beams}", "use_beam_search")
        for field in sorted(given.keys() & _GUIDED):
            if body.structured_outputs or (body.response_format and body.response_format.type != "text"):
                raise RequestError("cannot be combined with another constraint on the answer", field)
            body.structured_outputs = StructuredOutputs(**{_GUIDED[field]: given[field]})
        return body

    def field_names(self) -> dict[str, str]:
        """This request's names for the fields of `Options`, for error messages."""
        names = self.api_names | {kind: f"structured_outputs.{kind}" for kind in ("regex", "choice", "grammar")}
        names["json_schema"] = "structured_outputs.json" if self.structured_outputs else "response_format"
        for field, kind in _GUIDED.items():
            if getattr(self, field) is not None:
                names["json_schema" if kind == "json" else kind] = field
        if self.max_completion_tokens is not None:
            names["max_new_tokens"] = "max_completion_tokens"
        if self.use_beam_search and self.num_beams is None:
            names["num_beams"] = "n"
        return names

    def options(self) -> Options:
        options = Options(**dict(zip(FIELDS, _sampling_values(self), strict=True)))
        options.stop_strings = [stop for stop in options.stop_strings if stop]
        options.default_beams = self.use_beam_search is not False
        if self.max_new_tokens is None:
            options.max_new_tokens = self.max_completion_tokens
        if self.use_beam_search and self.num_beams is None:
            options.num_beams = self.num_return_sequences
        _constrain(options, self.response_format, self.structured_outputs)
        return options

    def prompts(self) -> list[Prompt]:
        raise NotImplementedError


class CompletionRequest(OpenAIRequest, kw_only=True):  # type: ignore[call-arg]
    prompt: Any
    echo: bool = False

    def options(self) -> Options:
        options = super().options()
        options.echo, options.default_new_tokens = self.echo, _DEFAULT_COMPLETION_TOKENS
        return options

    def prompts(self) -> list[Prompt]:
        several = isinstance(self.prompt, list) and self.prompt and isinstance(self.prompt[0], str | list | array)
        try:
            listed = self.prompt if several else [self.prompt]
            return [one if isinstance(one, array) else convert(one, str | list[int]) for one in listed]
        except msgspec.ValidationError:
            raise RequestError("must be a string, a list of token ids, or a list of either", "prompt") from None


class ChatCompletionRequest(OpenAIRequest, kw_only=True):  # type: ignore[call-arg]
    api_names: ClassVar[dict[str, str]] = OpenAIRequest.api_names | {"logprobs": "top_logprobs"}

    messages: list[dict[str, Any]]
    logprobs: bool = False
    top_logprobs: int = 0
    tools: list[dict[str, Any]] = []
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None
    include_reasoning: bool = True
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    @classmethod
    def parse(cls, given: dict[str, Any]) -> Self:
        return super().parse(_without_tgi_forms(given))

    def options(self) -> Options:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("needs logprobs to be true", "top_logprobs")
        options = super().options()
        options.logprobs = self.top_logprobs if self.logprobs else None
        options.tools, options.tool_choice = self.tools, self.tool_choice
        options.parallel_tool_calls, options.chat_template_kwargs = self.parallel_tool_calls, self.chat_template_kwargs
        options.reasoning_effort = self.reasoning_effort
        return options

    def chat(self) -> Chat:
        if self.add_generation_prompt and self.continue_final_message:
            raise RequestError("cannot be true together with add_generation_prompt", "continue_final_message")
        return Chat(self.messages, self.add_generation_prompt is not False, self.continue_final_message)

    def prompts(self) -> list[Prompt]:
        return [self.chat()]


def _constrain(options: Options, form: ResponseFormat | None, outputs: StructuredOutputs | None) -> None:
    """Applies OpenAI's `response_format` or vLLM's `structured_outputs`."""
    schema: str | dict[str, Any] | None = None
    if form:
        if (form.type == "json_schema") != (form.json_schema is not None):
            reason = 'is needed with the type "json_schema", and with no other'
            raise RequestError(reason, "response_format.json_schema")
        schema = form.json_schema.schema if form.json_schema else _ANY_OBJECT if form.type == "json_object" else None
    if outputs:
        if schema is not None:
            raise RequestError("cannot be combined with response_format", "structured_outputs")
        if sum(value not in (None, False) for value in msgspec.structs.astuple(outputs)) != 1:
            raise RequestError(f"must have exactly one of {', '.join(outputs.__struct_fields__)}", "structured_outputs")
        schema = _ANY_OBJECT if outputs.json_object else outputs.json
        options.regex, options.choice, options.grammar = outputs.regex, outputs.choice, outputs.grammar
    options.json_schema = json.dumps(schema, ensure_ascii=False) if isinstance(schema, dict) else schema


def _without_tgi_forms(body: dict[str, Any]) -> dict[str, Any]:
    """Rewrites the forms of a chat request that only TGI has, which `huggingface_hub.InferenceClient` sends."""
    choice, form = body.get("tool_choice"), body.get("response_format")
    if isinstance(choice, str) and choice not in ("none", "auto", "required"):  # a function's name
        choice = {"function": {"name": choice}}
    if isinstance(choice, dict) and choice.keys() == {"function"}:
        body = body | {"tool_choice": {"type": "function", **choice}}
    if isinstance(form, dict) and "value" in form:
        if body.get("structured_outputs") is not None:
            raise RequestError("cannot be combined with response_format", "structured_outputs")
        body = body | _from_tgi_grammar(form)
    return body


def _from_tgi_grammar(form: dict[str, Any]) -> dict[str, Any]:
    try:
        grammar = parse(form, Grammar)
    except RequestError as error:
        raise RequestError(error.reason, f"response_format.{error.field}".rstrip(".")) from None
    if grammar.type != "regex" and isinstance(schema := grammar.schema, dict):
        return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    outputs = {"regex": grammar.value} if grammar.type == "regex" else {"json": grammar.schema}
    return {"response_format": None, "structured_outputs": outputs}

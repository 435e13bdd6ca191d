"""Each family's format for tool calls and for reasoning, and how a chat template tells which it has."""

import functools
from collections.abc import Iterable
from dataclasses import replace
from typing import Generic, NamedTuple, TypeVar

from octavo.protocol.errors import StartupError
from octavo.services.tokenizer.tools.syntax import ArgumentSyntax, ChannelFormat, ReasoningFormat, ToolCallFormat

T = TypeVar("T")

_JSON_CALL = '{"name": "NAME", "arguments": ARGUMENTS}'
_BAR = "\uff5c"


def _json_list(opener: str, closer: str = "") -> ToolCallFormat:
    return ToolCallFormat(opener, _JSON_CALL, closer, before="[", between=", ", after="]")


def _invoke(block: str, prefix: str, parameter: ArgumentSyntax | None = None) -> ToolCallFormat:
    """A block of `<invoke>` tags. `prefix` begins the name of each tag inside it."""
    parameter = parameter or ArgumentSyntax(f'<{prefix}parameter name="KEY">VALUE</{prefix}parameter>\n')
    call = f'<{prefix}invoke name="NAME">\nARGUMENTS</{prefix}invoke>'
    return ToolCallFormat(f"<{block}>", call, f"</{block}>", parameter, before="\n", between="\n", after="\n")


def _dsml(block: str, space: str = "") -> ToolCallFormat:
    prefix = f"{_BAR}DSML{_BAR}{space}"
    tags = (f'<{prefix}parameter name="KEY" string="{flag}">VALUE</{prefix}parameter>\n' for flag in ("true", "false"))
    string_tag, json_tag = tags
    return _invoke(prefix + block, prefix, ArgumentSyntax(string_tag, json_tag))


def _deepseek(name: str) -> str:
    return f"<{_BAR}{name.replace(' ', '▁')}{_BAR}>"


HERMES = ToolCallFormat("<tool_call>", _JSON_CALL, "</tool_call>", before="\n", after="\n")
HERMES_LIST = _json_list("<tool_call>", "</tool_call>")
LLAMA = ToolCallFormat(
    "<|python_tag|>",
    '{"name": "NAME", "parameters": ARGUMENTS}',
    parallel=False,
    bare=True,
    stops=("<|eom_id|>", "<|eot_id|>"),
)
MISTRAL_LIST = replace(_json_list("[TOOL_CALLS]"), short_ids=True)
MISTRAL_NAMED = ToolCallFormat("[TOOL_CALLS]", "NAME[ARGS]ARGUMENTS", id_marker="[CALL_ID]", short_ids=True)
QWEN_XML = replace(
    HERMES,
    call="<function=NAME>\nARGUMENTS</function>",
    arguments=ArgumentSyntax("<parameter=KEY>\nVALUE\n</parameter>\n"),
    bare=True,
)
SEED = replace(
    QWEN_XML,
    opener="<seed:tool_call>",
    closer="</seed:tool_call>",
    arguments=ArgumentSyntax("<parameter=KEY>VALUE</parameter>\n"),
)
GLM = ToolCallFormat(
    "<tool_call>",
    "NAME\nARGUMENTS",
    "</tool_call>",
    ArgumentSyntax("<arg_key>KEY</arg_key>\n<arg_value>VALUE</arg_value>\n"),
    stops=("<|observation|>", "<|user|>"),
)
MINIMAX = _invoke("minimax:tool_call", "")
DEEPSEEK_V31 = ToolCallFormat(
    _deepseek("tool calls begin"),
    f"{_deepseek('tool call begin')}NAME{_deepseek('tool sep')}ARGUMENTS{_deepseek('tool call end')}",
    _deepseek("tool calls end"),
    between="",
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V31,
    call=f"{_deepseek('tool call begin')}function{_deepseek('tool sep')}NAME"
    f"\n```json\nARGUMENTS\n```{_deepseek('tool call end')}",
    between="\n",
)
KIMI = ToolCallFormat(
    "<|tool_calls_section_begin|>",
    "<|tool_call_begin|>NAME<|tool_call_argument_begin|>ARGUMENTS<|tool_call_end|>",
    "<|tool_calls_section_end|>",
    between="",
    named_ids=True,
    stops=("<|im_end|>",),
)
GEMMA = ToolCallFormat(
    "<|tool_call>",
    "call:NAMEARGUMENTS",
    "<tool_call|>",
    ArgumentSyntax(quote='<|"|>'),
    stops=("<|tool_response>", "<turn|>"),
)
LFM2 = replace(
    _json_list("<|tool_call_start|>", "<|tool_call_end|>"), call="NAMEARGUMENTS", arguments=ArgumentSyntax(python=True)
)
OLMO = ToolCallFormat("<function_calls>", "NAMEARGUMENTS", "</function_calls>", LFM2.arguments, between="\n")
# The name is in the message's header, and the body is the arguments.
HARMONY = ToolCallFormat("", "NAMEARGUMENTS", parallel=False, in_messages=True)
MUSE = replace(_invoke("atem:function_calls", "atem:"), in_messages=True)

THINK = ReasoningFormat("<think>", "</think>")
HARMONY_CHANNELS = ChannelFormat(
    *("<|end|>", "<|start|>assistant", "<|message|>"),
    *("<|channel|>analysis", "<|channel|>commentary", "<|channel|>final"),
    calls=(
        *(f"<|channel|>{channel} to=functions.NAME" for channel in ("commentary", "analysis")),
        *(f" to=functions.NAME<|channel|>{channel}" for channel in ("commentary", "analysis")),
    ),
    content_types=(" json", "<|constrain|>json", " <|constrain|>json", " <|constrain|> json"),
    stops=("<|call|>", "<|return|>"),
)
MUSE_CHANNELS = ChannelFormat(
    *("<|eom|>", "<|start|>assistant", "<|message|>"),
    *(" to=self", " to=commentary", " to=user"),
    calls=(" to=NAME",),
    stops=("<|eot|>",),
)


class _Known(NamedTuple, Generic[T]):
    form: T
    # A template has the format if it contains all of these.
    signs: tuple[str, ...]
    # The names of vLLM's parsers for it.
    names: str = ""


# In each table, the first match counts.
_CALLS: list[_Known[ToolCallFormat]] = [
    _Known(HARMONY, ("<|channel|>", "functions."), "openai"),
    _Known(MUSE, ("<atem:invoke",)),
    _Known(GEMMA, ("<|tool_call>",), "gemma4"),
    _Known(_dsml("calls", " "), ("DSML", " calls>"), "deepseek_v4"),
    _Known(_dsml("function_calls"), ("DSML", "function_calls>"), "deepseek_v32"),
    _Known(_dsml("tool_calls"), ("DSML", "tool_calls>"), "deepseek_v4"),
    _Known(DEEPSEEK_V3, (DEEPSEEK_V3.opener, "```json"), "deepseek_v3"),
    _Known(DEEPSEEK_V31, (DEEPSEEK_V31.opener,), "deepseek_v31"),
    _Known(KIMI, (KIMI.opener,), "kimi_k2"),
    _Known(MINIMAX, (MINIMAX.opener,), "minimax_m2"),
    _Known(SEED, (SEED.opener,), "seed_oss"),
    _Known(QWEN_XML, ("<tool_call>", "<function="), "qwen3_coder qwen3_xml mimo step3p5"),
    _Known(GLM, ("<tool_call>", "<arg_key>"), "glm45 glm47 poolside_v1"),
    _Known(LFM2, (LFM2.opener,), "lfm2"),
    _Known(LFM2, ("List of tools: ",)),
    _Known(OLMO, (OLMO.opener, "<functions>"), "olmo3"),
    _Known(_json_list("<tool_calls>", "</tool_calls>"), ("<tool_calls>[",), "jamba"),
    _Known(HERMES_LIST, ("<tool_call>[",)),
    _Known(HERMES, ("<tool_call>",), "hermes granite4"),
    _Known(MISTRAL_NAMED, ("[TOOL_CALLS]", "[ARGS]"), "mistral"),
    _Known(MISTRAL_LIST, ("[TOOL_CALLS]",), "mistral"),
    _Known(_json_list("<TOOLCALL>", "</TOOLCALL>"), ("<TOOLCALL>[",)),
    _Known(replace(HERMES, opener="<tool_calls>", closer="</tool_calls>", between="\n"), ("<tool_calls>", '{"name"')),
    _Known(_json_list("<|tool_call|>"), ("<|tool_call|>", "<|start_of_role|>"), "granite"),
    _Known(ToolCallFormat("<|function_call|>", _JSON_CALL, parallel=False), ("<|function_call|>",)),
    _Known(ToolCallFormat("<function=", "NAME>ARGUMENTS", "</function>", stops=LLAMA.stops), ("<function=",)),
    _Known(LLAMA, ("<|start_header_id|>", '"parameters"'), "llama3_json llama4_json"),
]
_THINK_NAMES = "deepseek_r1 deepseek_v3 deepseek_v4 glm45 glm47 kimi_k2 mimo minimax_m2 nemotron_v3 olmo3 poolside_v1"
_REASONING: list[_Known[ReasoningFormat | ChannelFormat]] = [
    _Known(HARMONY_CHANNELS, ("<|channel|>", "<|message|>"), "openai_gptoss"),
    _Known(MUSE_CHANNELS, ("<|message|>", "to=self")),
    _Known(ReasoningFormat("<|channel>thought", "<channel|>"), ("<channel|>",), "gemma4"),
    _Known(ReasoningFormat("<seed:think>", "</seed:think>"), ("</seed:think>",), "seed_oss"),
    _Known(ReasoningFormat("<mm:think>", "</mm:think>"), ("</mm:think>",), "minimax_m3"),
    _Known(THINK, (THINK.closer,), _THINK_NAMES),
    _Known(THINK, (THINK.opener,), "qwen3 step3 step3p5"),
    _Known(ReasoningFormat("[THINK]", "[/THINK]"), ("THINK]",), "mistral"),
]
TOOL_CALL_PARSERS = sorted({name for known in _CALLS for name in known.names.split()})
REASONING_PARSERS = sorted({name for known in _REASONING for name in known.names.split()})
# No user's text may become one of these tokens, whatever the template.
MARKERS = frozenset(marker for table in (_CALLS, _REASONING) for known in table for marker in known.form.markers)
RESULT_MARKERS = ("<tool_response>", "</tool_response>")
# MiniMax M3's markup contains that of Hermes, and has a syntax of its own inside.
_UNKNOWN_CALLS = "]<]minimax[>["


def _find(table: list[_Known[T]], template: str, name: str | None) -> T | None:
    """The template's format. A parser's name narrows the choice, and its last format is used if none matches."""
    named = [known for known in table if name is None or name in known.names.split()]
    matching = (known.form for known in named if all(sign in template for sign in known.signs))
    return next(matching, named[-1].form if name else None)


@functools.lru_cache(maxsize=16)
def call_format(template: str, name: str | None = None) -> ToolCallFormat | None:
    """The format of calls that the template has, or that `name` chooses. Its template may not show the tools."""
    return None if name is None and _UNKNOWN_CALLS in template else _find(_CALLS, template, name)


@functools.lru_cache(maxsize=16)
def _reasoning_format(template: str, name: str | None) -> ReasoningFormat | ChannelFormat | None:
    return _find(_REASONING, template, name)


class FormatTokens(NamedTuple):
    markers: set[str]
    turn_ends: set[str]
    # These end a message within a turn, as Harmony's `<|end|>` does, and so must not stop a chat.
    message_ends: set[str]


class Parsers(NamedTuple):
    """A model's formats. The fields are vLLM's names for those that were chosen by hand."""

    tool_call_parser: str | None = None
    reasoning_parser: str | None = None

    def check(self) -> None:
        for field, name, known in zip(self._fields, self, (TOOL_CALL_PARSERS, REASONING_PARSERS), strict=True):
            if name is not None and name not in known:
                flag = f"--{field.replace('_', '-')}"
                raise StartupError(f"{flag} {name[:100]} is not supported. These are: {', '.join(known)}")

    def calls(self, template: str) -> ToolCallFormat | None:
        return call_format(template, self.tool_call_parser)

    def reasoning(self, template: str, prompt: str = "", prefill: str = "") -> ReasoningFormat | ChannelFormat | None:
        """The reasoning that may follow a prompt. `prefill` is the assistant's text that the answer continues."""
        is_harmony = self.calls(template) is HARMONY  # its calls cannot be read without its channels
        form = HARMONY_CHANNELS if is_harmony else _reasoning_format(template, self.reasoning_parser)
        if isinstance(form, ChannelFormat):
            header, has_body, text = prompt.rpartition(form.start)[2].partition(form.body)
            return replace(form, begun=header) if has_body and form.end not in text else form
        ending = prompt[-200:].rstrip()
        if form is None or ending.endswith(form.closer):
            return None
        if ending.endswith(form.opener) or form.opener in prefill.rpartition(form.closer)[2]:
            return replace(form, begun=True, has_text=not ending.endswith(form.opener))
        return None if prefill.strip() else form

    def tokens(self, templates: Iterable[str]) -> FormatTokens:
        """The markers of a model that has these templates. Any model may be asked for Hermes calls."""
        forms = [HERMES, *(form for one in templates for form in (self.calls(one), self.reasoning(one)) if form)]
        return FormatTokens(
            markers={marker for form in forms for marker in form.markers},
            turn_ends={stop for form in forms if not isinstance(form, ReasoningFormat) for stop in form.stops},
            message_ends={form.end for form in forms if isinstance(form, ChannelFormat)},
        )

"""Writes the outer grammar of an answer: its reasoning, and then content, calls or both."""

from octavo.services.tokenizer.grammar.calls import SPACE, CallRules
from octavo.services.tokenizer.grammar.schemas.lark import any_of, escape, markup, without
from octavo.services.tokenizer.tools.definitions import AllowedTools
from octavo.services.tokenizer.tools.syntax import ChannelFormat, ReasoningFormat, markers_in

_ANY = "(?s:.*)"


class Frame:
    """`content` is the kind of the content's constraint, which is then the first part. The tools' parts follow."""

    def __init__(self, tools: AllowedTools | None, content: str | None) -> None:
        self._tools, self._content = tools, content
        self._calls = tools and CallRules(tools, first_part=int(content is not None))
        self._lines: list[str] = []
        self._allows_prose = content is None and not (tools and tools.required)

    def write(self, reasoning: ReasoningFormat | ChannelFormat | None, may_lead_with_space: bool) -> list[str]:
        if self._calls and self._tools and self._tools.format.opener:
            self._calls.write_sections()
        if isinstance(reasoning, ChannelFormat):
            start = self._messages(reasoning)
        elif reasoning:
            opener = "" if reasoning.begun else rf"\n?{escape(reasoning.opener)}"
            self._lines.append(f"reasoning[lazy]: /{opener}{_ANY}{escape(reasoning.closer)}/")
            # Prose must not swallow the start of reasoning.
            answer = self._answer(f" & ~/{SPACE}{escape(reasoning.opener)}{_ANY}/")
            start = r"(reasoning /[ \n]{1,4}/?)" + ("" if reasoning.begun else "?") + f" {answer}"
        else:
            start = ('" "? ' if may_lead_with_space and not self._tools else "") + self._answer()
        return [f"start: {start}", *self._lines, *(self._calls.lines if self._calls else ())]

    def _answer(self, prose_conditions: str = "") -> str:
        """Content, or calls that stand in the text."""
        options, calls = ["@part0"] if self._content else [], self._calls
        if self._allows_prose:
            self._lines.append(f"PROSE: /{_ANY}/{prose_conditions}")
            options.append("PROSE")
        if not (calls and self._tools and (form := self._tools.format).opener):
            return f"({' | '.join(options)})"
        if self._allows_prose:
            self._lines += [f"preface{at}[lazy]: PROSE {markup(opener)}" for at, opener in enumerate(form.openers)]
            options += ["preface0 calls", "preface1 from_name"][: len(form.openers)]
            options += [f"preface0 {no_call}"] if (no_call := calls.empty_list()) else []
        else:
            self._lines.append("OPENER: " + markup(form.opener if self._content else f"\n{form.opener}"))
            options.append("OPENER calls")
        if form.bare and form.is_json:
            options.append(calls.bare_json(self._content in ("json_schema", "grammar"), self._allows_prose))
        return f"({' | '.join(options)})"

    def _messages(self, form: ChannelFormat) -> str:
        """An answer that is a series of messages: reasoning, and then the final answer or a call."""
        text = f"(/{_ANY}/{without(form.end, *markers_in(form.start))})"
        types = f"{any_of(form.content_types)}?" if form.content_types else ""
        ending, tools = markup(form.end + form.start), self._tools
        answers = []
        # A format that does not belong to these channels has its calls in the final answer.
        has_call_messages = tools is not None and tools.format.in_messages
        if self._content or self._allows_prose or not has_call_messages:
            self._lines.append(f"FINAL: {markup(form.final)} {types} {markup(form.body)}")
            answer = self._answer(without(form.end, *markers_in(form.start)))
            if form.begun is not None and form.reasoning.strip() not in form.begun:
                return answer
            answers.append(f"FINAL {answer}")
        if self._calls and has_call_messages:
            self._lines.append(f"PREAMBLE: {markup(form.preamble + form.body)} {text} {ending}")
            answers.append(f"{'PREAMBLE?' if self._allows_prose else ''} {self._calls.messages(form)}")
        header = markup(form.reasoning + form.body) if form.begun is None else ""
        self._lines.append(f"THOUGHT: {header} {text} {ending}")
        return f"THOUGHT{'?' if form.begun is None else ''} ({' | '.join(answers)})"

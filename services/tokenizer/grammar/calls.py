"""Writes the Lark rules for the markup of tool calls, from the description of their format."""

import json
from collections.abc import Iterable

from octavo.services.tokenizer.grammar.schemas.lark import any_of, markup
from octavo.services.tokenizer.tools.calls import ARGUMENT_KEYS
from octavo.services.tokenizer.tools.definitions import SHORT_ID_CHARS, AllowedTools
from octavo.services.tokenizer.tools.syntax import ChannelFormat

# All that the parser takes for white space.
SPACE = r"[\s\x1c-\x1f]*"
_SHORT_ID = f"[a-zA-Z0-9]{{{SHORT_ID_CHARS}}}"


class CallRules:
    """The rules for one request's calls. The arguments of its tools are the parts from `first_part` on."""

    def __init__(self, tools: AllowedTools, first_part: int) -> None:
        self.lines: list[str] = []
        self._tools, self._form = tools, tools.format
        self._parts = {one.name: f"@part{place}" for place, one in enumerate(tools.functions.values(), first_part)}
        self._several = tools.several and tools.format.parallel

    def _terminal(self, body: str) -> str:
        self.lines.append(f"CALL{len(self.lines)}: {body}")
        return f"CALL{len(self.lines) - 1}"

    def _markup(self, text: str) -> str:
        return self._terminal(markup(text)) if text else ""

    def write_sections(self) -> None:
        """Writes `calls`, which follows an opener, and `from_name`, which is the same from the first name on."""
        form = self._form
        before_name, _, after_arguments = form.parts
        each = " | ".join(f"{self._terminal(self._head(name))} {part}" for name, part in self._parts.items())
        if form.short_ids and form.is_json:
            each = f"({each}) " + self._terminal(f'/, "id": "{_SHORT_ID}"/') + "?"
        ending = form.after + form.closer
        if form.arguments.tags:
            after_arguments = f"\n{after_arguments}"
        more = f"({self._markup(after_arguments + form.separator + before_name)} call)*" if self._several else ""
        # Some templates end the last call with a line break.
        last = self._markup(f"{after_arguments}{ending}\n") if after_arguments + ending else ""
        lead = self._markup(form.before + before_name)
        if form.before == "[":  # SentencePiece may put a space before the list
            lead = self._terminal(f'" "? {lead}')
        self.lines += [f"call: {each}", f"from_name: call {more} {last}", f"calls: {lead} from_name"]

    def empty_list(self) -> str | None:
        """What follows an opener to say that no call is needed, in a format that lists its calls."""
        form = self._form
        return self._markup(form.before + form.after + form.closer) if form.before == "[" else None

    def _head(self, name: str) -> str:
        """A call's markup from its name to its arguments."""
        form = self._form
        head = f'"functions.{name}:" /[0-9]{{1,6}}/' if form.named_ids else f'"{name}"'
        if form.id_marker:
            head += f" ({markup(form.id_marker)} /{_SHORT_ID}/)?"
        # The line break before a tag is part of the tag's terminal.
        before_arguments = form.parts[1].rstrip("\n") if form.arguments.tags else form.parts[1]
        return f"{head} {markup(before_arguments)}"

    def bare_json(self, beside_json: bool, beside_prose: bool) -> str:
        """A JSON call without an opener. Until its last key has come, the text may be content too.

        Beside a JSON answer it must be cut into the same lexemes as that, and beside any other it must be one.
        Prose may have any white space, so a call beside it may too. Elsewhere a model could pad with it for ever.
        """
        gap, key = f"/{SPACE}/" if beside_prose else '" "?', any_of(f'"{key}"' for key in ARGUMENT_KEYS)

        def spaced(*lexemes: str) -> str:
            return " ".join(f"{json.dumps(lexeme)} {gap}" for lexeme in lexemes)

        opening, options = spaced("{") + " (" + spaced('"type"', ":", '"function"', ",") + ")?", []
        for place, (name, part) in enumerate(self._parts.items()):
            head = opening + " " + spaced('"name"', ":", f'"{name}"', ",")
            # A lazy lexeme wins over all others that match, so from there on the text can only be a call.
            self.lines.append(f"bare{place}[lazy]: {key if beside_json else f'{gap} {head} {key}'}")
            options.append(f'{head if beside_json else ""} bare{place} /: ?/ {part} "}}"')
        return f"({' | '.join(options)})"

    def messages(self, channels: ChannelFormat) -> str:
        """Calls that are messages of their own, from the first one's header on."""
        types = f"{any_of(channels.content_types)}?" if channels.content_types else ""

        def header(names: Iterable[str]) -> str:
            headers = any_of(one.replace("NAME", name) for name in names for one in channels.calls)
            return self._terminal(f"{headers} {types} {markup(channels.body)}")

        if not self._form.opener:
            return f"({' | '.join(f'{header([name])} {part}' for name, part in self._parts.items())})"
        message = f"{header(self._parts)} {self._markup(self._form.opener)} calls"
        return f"{message} ({self._markup(channels.end + channels.start)} {message})*" if self._several else message

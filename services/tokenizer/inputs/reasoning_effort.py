"""Maps `reasoning_effort` onto the variables by which a chat template controls thinking."""

import functools
from typing import Any, NamedTuple

from octavo.protocol.errors import RequestError
from octavo.protocol.messages.requests import Options
from octavo.services.tokenizer.tools.syntax import ReasoningFormat
from octavo.services.tokenizer.vocabulary import Vocabulary

_LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
# A template that prints any level is taken to know these.
_USUAL_LEVELS = ("low", "medium", "high")
_LEVEL_VARIABLES = ("reasoning_effort", "thinking_effort", "reasoning_strength")
# The variables that turn thinking off and on, with their values for each.
_SWITCHES: dict[str, tuple[object, object]] = {
    "enable_thinking": (False, True),
    "thinking": (False, True),
    "thinking_mode": ("disabled", "enabled"),
    "thinking_budget": (0, -1),
    "disable_reasoning": (True, False),
}


class _Controls(NamedTuple):
    switches: list[str]
    # For each variable that takes a level, the template's words by their places in `_LEVELS`.
    levels: dict[str, dict[int, str]]


def template_variables(options: Options, vocabulary: Vocabulary, template: str) -> dict[str, Any]:
    """The request's `chat_template_kwargs`, with the variables that its `reasoning_effort` stands for."""
    effort, given = options.reasoning_effort, options.chat_template_kwargs
    if effort is None:
        return given
    switches, levels = _find_controls(vocabulary, template)
    if not (switches or levels) or given.keys() & levels.keys():
        return given
    if effort not in _LEVELS:
        raise RequestError(f"must be one of {', '.join(_LEVELS)}, not {effort[:40]!r}", "reasoning_effort")
    wanted, variables = _LEVELS.index(effort), {}
    if not given.keys() & switches:
        variables = {name: _SWITCHES[name][wanted > 0] for name in switches}
    elif not wanted:
        return given
    for name, words in levels.items():
        if wanted or 0 in words or not switches:
            # Thinking stays on if it was asked for, and a tie goes to the higher level.
            nearest = min(words, key=lambda place: (place == 0 < wanted, abs(place - wanted), -place))
            variables[name] = words[nearest]
    return variables | given


def end_of_reasoning(options: Options, vocabulary: Vocabulary, template: str, prompt: str) -> str:
    """The text that turns thinking off after a prompt whose template always opens the reasoning."""
    if options.reasoning_effort != "none":
        return ""
    (switches, levels), form = _find_controls(vocabulary, template), vocabulary.parsers.reasoning(template, prompt)
    if options.chat_template_kwargs.keys() & {*switches, *levels} or not (type(form) is ReasoningFormat and form.begun):
        return ""
    return f"\n{form.closer}\n\n" if prompt.endswith("\n") else form.closer


@functools.lru_cache(maxsize=8)
def _find_controls(vocabulary: Vocabulary, template: str) -> _Controls:
    """Finds the variables that change the prompt, and the levels that the template accepts."""

    def render(variables: dict[str, Any]) -> str | None:
        try:
            return vocabulary.render_chat([{"role": "user", "content": "Hi"}], template, variables=variables)
        except RequestError:
            return None

    switches = []
    for name, values in _SWITCHES.items():
        if name in template and None not in (prompts := {render({name: one}) for one in values}) and len(prompts) > 1:
            switches.append(name)
    thinking, levels = {name: _SWITCHES[name][True] for name in switches}, {}
    named = [(0, "no_think"), *enumerate(_LEVELS)]
    known = [one for one in named if one[1] in _USUAL_LEVELS or any(q + one[1] + q in template for q in "'\"")]
    for name in filter(template.__contains__, _LEVEL_VARIABLES):
        accepted = {one: prompt for one in known if (prompt := render(thinking | {name: one[1]}))}
        if len(set(accepted.values())) > 1:
            levels[name] = dict(accepted.keys())
    return _Controls(switches, levels)

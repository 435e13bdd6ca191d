"""Seeded chat histories and tools in the many shapes that clients send. Every text in them is a distinct word."""

import itertools
import json
import random
import re

# Texts that must reach the prompt start with "say", reasoning with "mull", and text beside calls with "aside".
_WORD = re.compile(r"(?:say|mull|aside)\d+x")


def words_in(value, *kinds):
    return {word for word in _WORD.findall(str(value)) if word.startswith(kinds)}


def _function(name, **fields):
    return {"type": "function", "function": {"name": name, **fields}}


def _object(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)[:1]}


_PLACE = _object(say901x={"type": "string"}, say902x={"type": "array", "items": {"type": "number"}})
_NODE = _object(say903x={"type": "array", "items": {"$ref": "#/$defs/Node"}})
PLAIN_TOOL = _function(
    "say910x", description="say911x", parameters=_object(say912x={"type": "string", "description": "say913x"})
)
ODD_TOOLS = [
    _function("say920x"),
    _function("say921x", description=None, parameters={}, strict=None),
    _function("say922x", parameters={"type": "object", "properties": {"say923x": {}, "say924x": True}}),
    _function(
        "say930x",
        description="say931x",
        parameters=_object(
            say932x={"anyOf": [{"type": "string", "enum": ["say933x"]}, {"type": "null"}], "default": None},
            say934x={"type": ["integer", "null"], "description": "say935x", "default": 3},
            say936x={"oneOf": [_PLACE, {"const": 1}]},
            say937x={"type": "array"},
        ),
    ),
    _function("say940x", parameters=_object(say941x={"$ref": "#/$defs/Place"}) | {"$defs": {"Place": _PLACE}}),
    _function("say950x", parameters=_object(say951x={"$ref": "#/$defs/Node"}) | {"$defs": {"Node": _NODE}}),
    _function(
        "say960x",
        description="say961x",
        parameters=_object(
            type={"type": "string", "description": "say962x"},
            description={"type": "string", "description": "say963x"},
            items={"type": "array", "items": _PLACE},
        ),
    ),
]


class Author:
    """Writes histories. `oddness` is the chance of each unusual choice, and `suffix` ends every untrusted text."""

    def __init__(self, seed, oddness, suffix=""):
        self._random, self._oddness, self._suffix = random.Random(seed), oddness, suffix
        self._numbers = itertools.count()

    def history(self, turns):
        """A history that ends where the assistant is to speak."""
        messages = [self._instruction() for _ in range(self._random.randint(0, 1) + self._odd() + self._odd())]
        if not (self._odd() and self._odd()):
            messages.append(self._spoken("user"))
        for _ in range(turns):
            messages += self._tool_turn() if self._random.random() < 0.65 else self._plain_turn()
            if self._odd():
                messages.append(self._instruction())
        return messages

    def _odd(self):
        return self._random.random() < self._oddness

    def _word(self, kind="say"):
        return f"{kind}{next(self._numbers)}x"

    def _spoken(self, role):
        suffix = self._suffix if role in ("user", "tool") else ""
        if self._odd() and self._odd():
            return {"role": role, "content": ""}
        if self._odd():
            parts = [{"type": "text", "text": self._word() + suffix} for _ in range(self._random.randint(1, 2))]
            return {"role": role, "content": parts}
        return {"role": role, "content": self._word() + suffix}

    def _instruction(self):
        return self._spoken("developer" if self._odd() else "system")

    def _reasoning(self):
        key = self._random.choice(["reasoning_content", "reasoning", None, None])
        return {key: self._word("mull")} if key else {}

    def _plain_turn(self):
        replies = [self._spoken("assistant") | self._reasoning() for _ in range(1 + self._odd())]
        between = [self._instruction()] if self._odd() else []
        return [*replies, *between, *(self._spoken("user") for _ in range(1 + self._odd()))]

    def _call(self):
        arguments = {"say912x": self._word() + self._suffix}
        if self._odd():
            arguments |= {"n": 1.5, "yes": True, "no": None, "list": [1, {"deep": self._word()}]}
        text = json.dumps(arguments)
        if self._odd():
            text = self._random.choice([text[:-1], "", "{}", json.dumps([self._word()])])
        function = {"name": PLAIN_TOOL["function"]["name"], "arguments": text}
        return {"id": f"id{next(self._numbers):07}", "type": "function", "function": function}

    def _tool_turn(self):
        calls = [self._call() for _ in range(1 + self._odd() + self._odd())]
        content = self._word("aside") if self._odd() else self._random.choice([None, ""])
        results = [self._spoken("tool") | {"tool_call_id": call["id"]} for call in calls]
        if self._odd():
            self._random.shuffle(results)
        if self._odd() and self._odd():  # the user interrupted, or the client lost a result or a call
            results = self._random.choice([results[1:] or [self._spoken("user")], [self._spoken("user"), *results]])
        after = [self._spoken("user")] if self._odd() else []
        return [{"role": "assistant", "content": content, "tool_calls": calls} | self._reasoning(), *results, *after]

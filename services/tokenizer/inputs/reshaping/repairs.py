"""The changes that fit a history to a template.

Each takes linear time, and changes only the messages that need it. Once a user has spoken, none looks past the
assistant's next reply, so an agent's earlier turns come out the same in every later request. None moves text into a
system or assistant message from a user's or a tool's.
"""

import enum
import itertools
from collections.abc import Callable, Iterator
from functools import partial

from octavo.services.tokenizer.inputs.messages import (
    ARGUMENTS_TEXT,
    IMAGE_MARK,
    IMAGE_OPENING,
    INSTRUCTION_ROLES,
    PARTS,
    join_texts,
    split_opening,
)
from octavo.services.tokenizer.inputs.tool_prompt import AFTER_RESULTS, arguments_text, write_calls, write_result
from octavo.services.tokenizer.tools.definitions import Json
from octavo.services.tokenizer.tools.syntax import ToolCallFormat

Messages = list[Json]


class Repair(enum.Flag):
    NONE = 0
    DEVELOPER_AS_SYSTEM = enum.auto()
    # A system message after the opening ones becomes a user's. Templates differ in what it may follow.
    SYSTEM_AFTER_USER = enum.auto()
    SYSTEM_AFTER_ASSISTANT = enum.auto()
    SYSTEM_AFTER_RESULT = enum.auto()
    # After a result, it joins that result instead, since a user's turn makes some templates forget earlier reasoning.
    SYSTEM_INTO_RESULT = enum.auto()
    MERGE_SYSTEM = enum.auto()
    SYSTEM_INTO_USER = enum.auto()
    MERGE_ASSISTANTS = enum.auto()
    NAME_RESULTS = enum.auto()
    STRAY_RESULTS_AS_TEXT = enum.auto()
    ANSWER_CALLS = enum.auto()
    SPLIT_CALLS = enum.auto()
    # A preamble is the text that the assistant writes beside its calls.
    PREAMBLE_INTO_REASONING = enum.auto()
    SPLIT_PREAMBLE = enum.auto()
    USER_AFTER_PREAMBLE = enum.auto()
    WRAP_ARGUMENTS = enum.auto()
    ARGUMENTS_AS_TEXT = enum.auto()
    CALLS_AS_TEXT = enum.auto()
    RESULTS_AS_TEXT = enum.auto()
    # A result's images follow it, in a user's message.
    IMAGES_AFTER_RESULTS = enum.auto()
    MERGE_USERS = enum.auto()
    OPEN_WITH_USER = enum.auto()
    # The same, but only if no user has spoken at all.
    SOME_USER = enum.auto()
    ASSISTANT_AFTER_RESULTS = enum.auto()
    ONE_MESSAGE = enum.auto()
    FILL_USER = enum.auto()
    FILL_ASSISTANT = enum.auto()
    FILL_RESULT = enum.auto()
    FILL_SYSTEM = enum.auto()
    ADD_REASONING = enum.auto()
    JOIN_PARTS = enum.auto()
    # These three change only how the template is given the messages and the tools.
    ADD_CONTENT = enum.auto()
    CONTENT_AS_PARTS = enum.auto()
    EMPTY_TOOLS = enum.auto()


def reshape(messages: Messages, repairs: Repair, form: ToolCallFormat) -> Messages:
    """Applies the repairs, in an order in which none undoes another. The given messages are not changed."""
    if not repairs:
        return messages
    late_system = Repair.SYSTEM_AFTER_USER | Repair.SYSTEM_AFTER_ASSISTANT | Repair.SYSTEM_AFTER_RESULT
    steps: dict[Repair, Callable[[Messages], Messages]] = {
        Repair.DEVELOPER_AS_SYSTEM: _each(lambda one: one | {"role": "system"} if one["role"] == "developer" else one),
        late_system: partial(_demote_late_system, repairs=repairs),
        Repair.MERGE_SYSTEM: _merge_opening_system,
        Repair.SYSTEM_INTO_USER: _system_into_user,
        Repair.MERGE_ASSISTANTS: partial(_merge_runs, role="assistant"),
        Repair.NAME_RESULTS | Repair.RESULTS_AS_TEXT: _name_results,
        Repair.STRAY_RESULTS_AS_TEXT: partial(_results_as_text, stray_only=True),
        Repair.ANSWER_CALLS: _answer_calls,
        Repair.SPLIT_CALLS: _split_calls,
        Repair.PREAMBLE_INTO_REASONING: _each(_preamble_into_reasoning),
        Repair.SPLIT_PREAMBLE: partial(_split_preambles, with_user=Repair.USER_AFTER_PREAMBLE in repairs),
        Repair.WRAP_ARGUMENTS: _each_call(_wrap_arguments),
        Repair.ARGUMENTS_AS_TEXT: _each_call(lambda call: _with_arguments(call, arguments_text(call))),
        Repair.CALLS_AS_TEXT: _each(partial(_calls_as_text, form=form)),
        Repair.RESULTS_AS_TEXT: _results_as_text,
        Repair.IMAGES_AFTER_RESULTS: _images_after_results,
        Repair.MERGE_USERS: partial(_merge_runs, role="user"),
        Repair.OPEN_WITH_USER: _open_with_user,
        Repair.SOME_USER: lambda given: (
            given if any(one["role"] == "user" for one in given) else _open_with_user(given)
        ),
        Repair.ASSISTANT_AFTER_RESULTS: _assistant_after_results,
        Repair.ONE_MESSAGE: _one_message,
        Repair.FILL_USER: _each(partial(_fill, roles=("user",))),
        Repair.FILL_ASSISTANT: _each(partial(_fill, roles=("assistant",))),
        Repair.FILL_RESULT: _each(partial(_fill, roles=("tool",))),
        Repair.FILL_SYSTEM: _each(partial(_fill, roles=INSTRUCTION_ROLES)),
        Repair.ADD_REASONING: _each(lambda one: {"reasoning_content": ""} | one if one["role"] == "assistant" else one),
        Repair.JOIN_PARTS: _each(lambda one: one | {PARTS: None}),
    }
    for needs, step in steps.items():
        if needs & repairs:
            messages = step(messages)
    return messages


def _each(change: Callable[[Json], Json]) -> Callable[[Messages], Messages]:
    return lambda messages: list(map(change, messages))


def _each_call(change: Callable[[Json], Json]) -> Callable[[Messages], Messages]:
    return _each(lambda one: one | {"tool_calls": list(map(change, one["tool_calls"]))} if "tool_calls" in one else one)


def _without(message: Json, key: str) -> Json:
    return {name: value for name, value in message.items() if name != key}


def _merge(run: Messages) -> Json:
    if len(run) == 1:
        return run[0]
    merged = run[0] | {"content": join_texts(*(one["content"] for one in run)), PARTS: None}
    if reasoning := join_texts(*(one.get("reasoning_content", "") for one in run if one["role"] == "assistant")):
        merged["reasoning_content"] = reasoning
    if calls := [call for one in run for call in one.get("tool_calls", ())]:
        merged["tool_calls"] = calls
    return merged


def _merge_runs(messages: Messages, role: str) -> Messages:
    runs = itertools.groupby(messages, lambda one: one["role"] == role)
    return [one for merges, run in runs for one in ([_merge(list(run))] if merges else run)]


def _turns(messages: Messages) -> Iterator[tuple[Json, Messages]]:
    """Yields each message with the results that directly follow its calls. Other results come alone."""
    place = 0
    while place < len(messages):
        end = place + 1
        while "tool_calls" in messages[place] and end < len(messages) and messages[end]["role"] == "tool":
            end += 1
        yield messages[place], messages[place + 1 : end]
        place = end


def _pair(calls: list[Json], results: Messages) -> list[int]:
    """For each result, the place of its call: by id, or else the next one that has no result, or else the last."""
    by_id = {call["id"]: place for place, call in reversed(list(enumerate(calls))) if "id" in call}
    found = [by_id.pop(result.get("tool_call_id"), None) for result in results]
    free = itertools.filterfalse(set(found).__contains__, range(len(calls)))
    return [next(free, len(calls) - 1) if place is None else place for place in found]


def _demote_late_system(messages: Messages, repairs: Repair) -> Messages:
    needs = {"assistant": Repair.SYSTEM_AFTER_ASSISTANT, "tool": Repair.SYSTEM_AFTER_RESULT}
    done: Messages = []
    for instructs, run in itertools.groupby(messages, lambda one: one["role"] in INSTRUCTION_ROLES):
        if not (instructs and done and needs.get(done[-1]["role"], Repair.SYSTEM_AFTER_USER) in repairs):
            done += run
        elif done[-1]["role"] == "tool" and Repair.SYSTEM_INTO_RESULT in repairs:
            done[-1] = _merge([done[-1], *run])
        else:
            done += ({"role": "user", "content": one["content"]} for one in run)
    return done


def _merge_opening_system(messages: Messages) -> Messages:
    opening, rest = split_opening(messages)
    return [_merge(opening), *rest] if opening else rest


def _system_into_user(messages: Messages) -> Messages:
    opening, rest = split_opening(messages)
    if not opening:
        return rest
    joins = bool(rest) and rest[0]["role"] == "user"
    return [{"role": "user", "content": _merge(opening + rest[:joins])["content"]}, *rest[joins:]]


def _name_results(messages: Messages) -> Messages:
    """Gives every call an id, and every result the id and the name of its call."""
    done: Messages = []
    ids = map("call{:05}".format, itertools.count())
    for message, results in _turns(messages):
        if calls := [call if "id" in call else call | {"id": next(ids)} for call in message.get("tool_calls", ())]:
            message = message | {"tool_calls": calls}
        done.append(message)
        for result, place in zip(results, _pair(calls, results), strict=True):
            done.append({"name": calls[place]["function"]["name"]} | result | {"tool_call_id": calls[place]["id"]})
    return done


def _answer_calls(messages: Messages) -> Messages:
    """Gives an empty result to each call that the history leaves without one."""
    done: Messages = []
    for message, results in _turns(messages):
        answered = set(_pair(calls := message.get("tool_calls", []), results))
        done += [message, *results]
        for call in (call for place, call in enumerate(calls) if place not in answered):
            done.append(
                {"role": "tool", "content": "", "name": call["function"]["name"], "tool_call_id": call.get("id")}
            )
    return done


def _split_calls(messages: Messages) -> Messages:
    """Makes a turn of each call and its result. The first keeps the message's text and reasoning."""
    done: Messages = []
    for message, results in _turns(messages):
        if len(calls := message.get("tool_calls", ())) < 2:
            done += [message, *results]
            continue
        bare = {"role": "assistant", "content": ""}
        turns = [[(bare if place else message) | {"tool_calls": [call]}] for place, call in enumerate(calls)]
        for result, place in zip(results, _pair(calls, results), strict=True):
            turns[place].append(result)
        done += itertools.chain.from_iterable(turns)
    return done


def _preamble_into_reasoning(message: Json) -> Json:
    if not ("tool_calls" in message and message.get("reasoning_content")):
        return message
    reasoning = join_texts(message["reasoning_content"], message["content"])
    return message | {"reasoning_content": reasoning, "content": "", PARTS: None}


def _split_preambles(messages: Messages, with_user: bool) -> Messages:
    done: Messages = []
    for message in messages:
        if "tool_calls" in message and message["content"].strip():
            done += [_without(message, "tool_calls"), *[{"role": "user", "content": ""}] * with_user]
            message = {"role": "assistant", "content": "", "tool_calls": message["tool_calls"]}
        done.append(message)
    return done


def _with_arguments(call: Json, arguments: Json | str) -> Json:
    return call | {"function": call["function"] | {"arguments": arguments}}


def _wrap_arguments(call: Json) -> Json:
    if isinstance(arguments := call["function"]["arguments"], dict):
        return call
    return _with_arguments(_without(call, ARGUMENTS_TEXT), {"raw_arguments": arguments})


def _calls_as_text(message: Json, form: ToolCallFormat) -> Json:
    if "tool_calls" not in message:
        return message
    content = "\n".join(filter(None, (message["content"], write_calls(message["tool_calls"], form))))
    return _without(message, "tool_calls") | {"content": content, PARTS: None}


def _results_as_text(messages: Messages, stray_only: bool = False) -> Messages:
    """Makes one user's message of each run of results. A stray result is one that follows no call."""
    done: Messages = []
    for are_results, run in itertools.groupby(messages, lambda one: one["role"] == "tool"):
        if are_results and not (stray_only and done and "tool_calls" in done[-1]):
            done.append({"role": "user", "content": "\n".join([*map(write_result, run), AFTER_RESULTS])})
        else:
            done += run
    return done


def _images_after_results(messages: Messages) -> Messages:
    done: Messages = []
    for are_results, run in itertools.groupby(messages, lambda one: one["role"] == "tool"):
        parts: list[str] = []
        for one in run:
            if are_results and IMAGE_OPENING in one["content"]:
                parts += [f"From the tool {one['name']}:" if one.get("name") else "From a tool:"]
                parts += (found[0] for found in IMAGE_MARK.finditer(one["content"]))
                one = one | {"content": IMAGE_MARK.sub("(an image, which follows)", one["content"]), PARTS: None}
            done.append(one)
        if parts:
            done.append({"role": "user", "content": "\n".join(parts), PARTS: parts})
    return done


def _open_with_user(messages: Messages) -> Messages:
    opening, rest = split_opening(messages)
    return messages if rest and rest[0]["role"] == "user" else [*opening, {"role": "user", "content": ""}, *rest]


def _assistant_after_results(messages: Messages) -> Messages:
    done = messages[:1]
    for before, message in itertools.pairwise(messages):
        if (before["role"], message["role"]) == ("tool", "user"):
            done.append({"role": "assistant", "content": ""})
        done.append(message)
    return done


def _one_message(messages: Messages) -> Messages:
    """A transcript, for a template that shows a single message."""
    return [{"role": "user", "content": join_texts(*(f"{one['role']}: {one['content']}" for one in messages))}]


def _fill(message: Json, roles: tuple[str, ...]) -> Json:
    is_empty = message["role"] in roles and not message["content"] and "tool_calls" not in message
    return message | {"content": " ", PARTS: None} if is_empty else message

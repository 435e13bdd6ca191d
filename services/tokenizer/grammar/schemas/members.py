"""Writes the rules for an object's members, in the schema's order or in any."""

from typing import NamedTuple

from octavo.services.tokenizer.grammar.schemas.lark import Lark, comma_list

# How many optional keys one rule lists. More make a larger grammar, and fewer give the parser more items.
_KEYS_PER_RULE = 6
# The size of a rule's parameter in llguidance.
_PARAMETER_BITS = 64


class Member(NamedTuple):
    key: str
    value: str
    required: bool


def in_order(lark: Lark, members: list[Member], other: str | None) -> str:
    """A JSON object with the members in order, and then any number of `other`."""
    # A run is some optional members and then a required one. The last run has the other keys, and the brace.
    runs: list[list[Member]] = [[]]
    for member in members:
        runs[-1].append(member)
        runs += [[]] if member.required else []
    ending = lark.rule(f'{comma_list(other, 1, None)} "}}"') if other else None
    last = _run(lark, runs.pop(), ending, may_close=True)
    fixed = ' "," '.join(_run(lark, run[:-1], lark.rule(f'{run[-1].key} ":" {run[-1].value}')) or "" for run in runs)
    more = "" if not last else f' | "," {last}' if fixed else f" | {last}"
    return lark.rule(f'"{{" {fixed} ("}}"{more})')


def _run(lark: Lark, members: list[Member], ending: str | None, may_close: bool = False) -> str | None:
    """Any of the members, in order, and then the ending. The parser holds about one item for each key to come."""
    onward, later_block = ending, ending
    branches: list[str] = []
    for key, value, _ in reversed(members):
        after = " | ".join([*(['"}"'] if may_close else []), *([f'"," {onward}'] if onward else [])])
        branches.append(f'{key} ":" {value} {lark.rule(after)}')
        onward = lark.rule(" | ".join(filter(None, [*branches, later_block])))
        if len(branches) == _KEYS_PER_RULE:
            branches, later_block = [], onward
    return onward


def in_any_order(lark: Lark, members: list[Member], other: str | None, colon: str, comma: str) -> str:
    """Each of the members at most once, and any number of `other` among them.

    The rule's parameter has a bit for each member that has been written. Optional members beyond its size may repeat,
    and required ones beyond it make all required members come in order.
    """
    required = [one for one in members if one.required]
    fits = len(required) <= _PARAMETER_BITS
    optional = [one for one in members if not one.required]
    counted = (required + optional)[:_PARAMETER_BITS] if fits else required
    tracked = [lark.rule(f"{key} {colon} {value}") for key, value, _ in counted]
    # Keys with the same value share a terminal, since each that may come next costs the parser an item.
    keys_by_value: dict[str, list[str | None]] = {}
    for key, value, _ in optional[len(counted) - len(required) :]:
        keys_by_value.setdefault(value, []).append(key)
    untracked = (lark.rule(f"{lark.either(keys)} {colon} {value}") for value, keys in keys_by_value.items())
    free = lark.either([*untracked, other])
    after_free = f"({comma} {free})*" if free else ""
    before_free = f"({free} {comma})*" if free else ""
    if not fits:
        return lark.rule(f"{before_free} " + f" {comma} ".join(f"{rule} {after_free}" for rule in tracked))
    options = [] if required else ['""', *([f"{free} {after_free}"] if free else [])]
    if tracked:
        name, more = f"m{len(lark.lines)}", lark.rule(after_free) if free else ""
        branches = ['""' + (f" %if is_ones([0:{len(required)}])" if required else "")]
        for bit, rule in enumerate(tracked):
            branches.append(f"{comma} {rule} {more} {name}::set_bit({bit}) %if bit_clear({bit})")
        lark.lines.append(f"{name}::_ : {' | '.join(branches)}")
        firsts = " | ".join(f"{rule} {more} {name}::{1 << bit:#x}" for bit, rule in enumerate(tracked))
        options.append(f"{before_free} {lark.rule(firsts)}")
    return lark.rule(" | ".join(options))

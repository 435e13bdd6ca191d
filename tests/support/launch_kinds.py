"""Chooses the launches that the tests' dry runs compile, which is most of what they cost."""

import dataclasses
import functools
import inspect

# These arguments bound loops and masks, and change neither a kernel's tiles nor its branches, unless they are 0.
_LAYER_SIZES = {"INPUTS", "OUTPUTS", "WIDTH", "BOUNDS", "VOCAB", "BLOCKS", "LISTS", "EXPERTS", "HEADS", "KV_HEADS"}
# A split-K matmul differs only in the type that it stores. An adapter's kernels repeat themselves for each part.
_REPEATS = {"_multiply": "out", "_shrink": "PARTS", "_expand": "PARTS"}


def first_of_each_kind(is_wanted):
    """Narrows `is_wanted` to the first of the launches that differ only in a layer's sizes."""
    seen = set()

    def is_first(function, arguments, options):
        own = (_without_sizes(name, *one) for name, one in arguments.items() if name != _REPEATS.get(function.__name__))
        kind = str([function.fn, options, *own])
        if kind in seen or not is_wanted(function, arguments, options):
            return False
        seen.add(kind)
        return True

    return is_first


def differs_on(capability):
    """Wants the kernels whose code on this card is not that of another card in the tests.

    sm_86 runs the code of sm_80, to which sm_89 adds only FP8. sm_120 differs from sm_100 in its tensor cores. Only
    Hopper, where any matmul may have a race, takes the middling tiles and the adapters of merged layers.
    """

    def differs(function, arguments, _):
        constants = {name: value for name, (kind, value) in arguments.items() if kind == "constexpr"}
        is_merged = function.__name__ == "_expand" and constants["PARTS"] > 1
        if capability != 90 and (is_merged or constants.get("TOKEN_BLOCK") == 32):
            return False
        if capability == 89:
            return any("fp8" in str(kind) for kind, _ in arguments.values())
        return capability != 120 or _uses_tensor_cores(inspect.getmodule(function.fn))

    return differs


@functools.cache
def _uses_tensor_cores(module):
    return any(words in inspect.getsource(module) for words in ("tl.dot", "wide_heads"))


def _without_sizes(name, kind, value):
    if kind != "constexpr":
        return kind
    if name == "LAYOUT" and value:
        return dataclasses.replace(value, outputs=0, inputs=0)
    return bool(value) if name in _LAYER_SIZES else value

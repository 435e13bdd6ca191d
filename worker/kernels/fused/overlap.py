"""Programmatic dependent launch: on Hopper, a kernel's programs may start while the kernel before it is finishing."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def await_inputs(OVERLAP: tl.constexpr):
    """Every program must call it, before it writes anything or reads anything but weights.

    The next kernel waits for this one alone, so a program that returned sooner would break the chain.
    """
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()


def overlapping(overlap: bool) -> dict[str, bool]:
    """The launch's options. Either without the other is a race, or useless."""
    return {"OVERLAP": overlap, "launch_pdl": overlap}

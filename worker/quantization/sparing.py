"""The layers that `--quantize fp8` leaves alone, since they cost the most accuracy for the time that they would save.

Better scales are no substitute: e4m3 keeps four significant bits of a weight or an input, whatever the scale.
"""

import re

# In a shallower model, the layers at the ends are too great a share of the weights.
_DEEP_LAYERS = 16
# A narrower model's attention matrices take a few megabytes, which a card reads in about the time of a launch.
_WIDE = 1024
_ATTENTION = re.compile(r"(attn|attention)\.")


def is_spared(name: str, depth: int, width: int) -> bool:
    """`name` is a linear layer's. The sizes are the whole model's, so that sharding changes nothing."""
    layer, deep = next(int(part) for part in name.split(".") if part.isdigit()), depth >= _DEEP_LAYERS
    if _ATTENTION.search(name):
        return width < _WIDE or (deep and layer == 0)
    return deep and layer in (0, depth - 2, depth - 1)

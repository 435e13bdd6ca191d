"""Serves decoders that have no file in `models/`, from their `transformers` class.

The class runs only at start-up, with no weights, while its operations are traced as a graph. `inspection` shows that
the graph mixes tokens only through attention, `fusion` finds our layers in it, and `model` loads and runs it.
"""

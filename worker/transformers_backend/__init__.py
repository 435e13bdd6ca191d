"""Serves decoders that have no file in `models/`, from their `transformers` class.

The class runs only at start-up, with no weights, while its operations are written down as a graph. `tracing` does that,
and shows that only attention mixes tokens. `fusion` finds our kernels in the graph, and `model` loads and runs it.
"""

"""Turns a `transformers` class into a graph that suits any batch, or says why that cannot be done."""

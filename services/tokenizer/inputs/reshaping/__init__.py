"""Fits a history and its tools to a chat template that would refuse them, or drop part of them."""

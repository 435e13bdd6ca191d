"""Quantised checkpoints: each published layout is read into one packed form, which the kernels take."""

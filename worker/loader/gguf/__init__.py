"""Reads the weights of a GGUF file as those of the checkpoint that it was converted from."""

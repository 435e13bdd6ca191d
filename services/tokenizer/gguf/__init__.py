"""Builds a tokenizer from the vocabulary in a GGUF file."""

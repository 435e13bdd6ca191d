"""Reads a model in GGUF, the format of llama.cpp and Ollama, as far as that needs no torch."""

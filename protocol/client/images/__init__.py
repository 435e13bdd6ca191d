"""Reads the images that a chat's messages name, so that only their bytes reach the tokenizer."""

"""Pooling requests in the tokenizer: embeddings, classification and scores."""

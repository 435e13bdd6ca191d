"""A client's sockets to the tokenizers, and what it keeps so that a request outlives any of them."""

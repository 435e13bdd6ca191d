"""Runs models that pool: their hidden states become an embedding or scores, and no token is sampled."""

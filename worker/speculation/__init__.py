"""Speculative decoding: guess a few tokens, compute them in one pass, and keep those that the sampler would draw."""

"""The long tail: decoders that run through their `transformers` class, with our paged attention."""

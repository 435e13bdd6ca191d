"""Takes over the requests of a tokenizer that is lost."""

"""How a model pools: what its files and the settings say. The tokenizer and the workers both read it."""

"""The tokenizer actor: text to checked requests on the way in, and tokens to text on the way out."""

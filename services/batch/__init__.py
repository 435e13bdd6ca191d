"""`octavo batch`: a file of requests or prompts in, a file of results out."""

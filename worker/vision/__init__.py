"""Vision towers, and how their embeddings get into a prompt."""

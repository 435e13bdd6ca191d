"""What the Responses and Messages APIs share. Each request becomes a chat completion, and its answer blocks."""

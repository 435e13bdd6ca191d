"""OpenAI's API, with vLLM's spelling for the extra fields."""

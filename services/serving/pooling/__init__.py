"""Embeddings, classification and reranking, in the forms of OpenAI, vLLM, Jina, Cohere and TEI."""

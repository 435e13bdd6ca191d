"""The routes for embeddings, classification and reranking."""

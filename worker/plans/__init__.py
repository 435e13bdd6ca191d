"""On a CPU, each of a model's passes is recorded once, and then replayed in one call for any batch."""

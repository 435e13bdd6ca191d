"""LoRA adapters by name: loading, unloading, and keeping their files."""

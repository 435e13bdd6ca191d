"""The weight cache: rounded and repacked weights on disk, which a CPU's later starts map instead of making again."""

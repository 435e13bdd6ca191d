"""The parts of `octavo doctor` and `octavo bench` that need torch. They run in a process of their own."""

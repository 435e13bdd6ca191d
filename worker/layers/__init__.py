"""The closed set of operations that models are written in, and the handles that those operations take."""

"""The scheduler: every live sequence, the queue, and each replica's pages. It never touches torch or text."""

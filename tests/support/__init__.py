"""What the tests share: tiny models, the reference implementation, and ways to run Octavo."""

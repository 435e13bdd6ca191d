"""`octavo doctor`: what this machine has, and whether the fast kernels are right on it."""

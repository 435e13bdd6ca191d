"""The compute kernels. Each one in `fused` (Triton) has a plain torch twin of the same signature in `twins`."""

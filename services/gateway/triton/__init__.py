"""Triton's protocol (KServe v2), with the models of its TensorRT-LLM and FasterTransformer back ends."""

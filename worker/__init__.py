"""A worker: one device, with its shard of the weights, its KV pages, its slot tables and the sampler."""

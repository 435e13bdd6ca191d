"""Pipeline parallelism: each stage holds some of the layers, and passes its hidden states on to the next."""

"""KV beyond the device: a rank's copies of its pages, in host memory and in files."""

"""KV beyond the device: which pages go to host memory and to the folder, and when they come back."""

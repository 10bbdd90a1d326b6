"""The kernels of a chunk's attention over every key that it may see, among which `select` chooses."""

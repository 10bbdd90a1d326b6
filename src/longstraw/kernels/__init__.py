"""The registry that chooses among an operation's kernels, and the Triton kernels that no library has."""

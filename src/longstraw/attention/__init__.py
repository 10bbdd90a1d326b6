"""Attention over pages: fused kernels and the log-sum-exp merge that joins their results."""

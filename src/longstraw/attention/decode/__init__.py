"""Attention of one new token in each row of a batch, with fixed shapes and no synchronisation with the host."""

"""Starts the ranks of a run and connects them."""

"""Rows and their tokens."""

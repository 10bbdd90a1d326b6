"""Reward functions: the built-in ones, loading a user's own, calling them, and checking them before a run."""

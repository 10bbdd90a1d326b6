"""Sending a run's metrics and samples to other programs."""

"""Goodput, the useful share of a run's time on a cluster that fails, and the best checkpoint interval."""

"""The useful share of a run on a cluster that fails, and the best time between checkpoints."""

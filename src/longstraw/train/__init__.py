"""A training run. Start at `trainer.py`, which sets it up, and go on to `loop.py`, which runs its steps."""

"""The objectives: each turns examples into a gradient and metrics. `registry.py` is the table of them."""

"""The objectives that learn from given rows: each is a mean loss over all that a step holds."""

"""The objectives that learn from given rows. Each is a mean loss over all that a step holds."""

"""`longstraw check`: the checks that precede training, as a report."""

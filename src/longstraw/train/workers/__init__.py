"""The ranks other than rank 0."""

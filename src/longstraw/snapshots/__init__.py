"""Snapshots inside a step: the records of its work so far, and the files that hold them."""

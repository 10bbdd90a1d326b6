"""The settings of a run: their declarations, their checks, and the files that hold them."""

"""The declarations of all settings, one module for each group that `--help` and the docs show."""

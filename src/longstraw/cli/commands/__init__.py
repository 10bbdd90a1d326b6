"""The commands, one module each, with a one-line `SUMMARY` and a function `run(argv)` that `cli/main.py` calls.

A command imports whatever needs torch inside `run`, after it has checked its arguments, so that `--help` and mistakes
are answered at once.
"""

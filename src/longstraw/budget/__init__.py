"""The code that fits a run into its memory budget on this machine, and keeps it there while it runs."""

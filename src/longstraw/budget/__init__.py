"""Fitting a run into its memory budget on the present machine, and keeping it there."""

"""Timing the phases of a step and showing their progress."""

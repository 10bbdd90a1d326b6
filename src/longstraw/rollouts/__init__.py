"""Collecting scored trajectories for the prompts of a step.

A trajectory is a `longstraw.data.trajectory.Trajectory`. A new place for them to come from is a `RolloutSource`
(`source.py`) and a row of `SOURCES` (`registry.py`).
"""

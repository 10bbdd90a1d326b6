"""The work of a step, in FLOPs, bytes and calls, and the time that it takes."""

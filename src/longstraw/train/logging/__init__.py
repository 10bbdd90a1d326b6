"""Metrics, the heartbeat, trackers and profiler traces."""

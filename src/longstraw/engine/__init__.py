"""Spans and their four phases: read, sample, replay, sweep."""

"""The engine: spans, the tree that drives them, and their four phases, which are read, sample, replay and sweep."""

"""The arithmetic of memory and time, from a model's config alone."""

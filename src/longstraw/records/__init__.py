"""What a run leaves on disk, and what can be told from it. None of it needs torch."""

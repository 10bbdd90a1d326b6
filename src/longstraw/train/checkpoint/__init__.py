"""Checkpoints and the journal, from which a run resumes."""

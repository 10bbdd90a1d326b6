"""Encoders and denoisers, which run as stock models and do not use the engine."""

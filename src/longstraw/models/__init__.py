"""Loading stock transformers models, and running them with the engine's attention."""

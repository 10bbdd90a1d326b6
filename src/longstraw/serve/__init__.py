"""`longstraw serve`: an OpenAI-compatible server with vLLM's routes, on the engine."""

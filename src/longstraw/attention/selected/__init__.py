"""The parts of sparse attention: an indexer's scores, the top-k among them, and the kernels that attend over those."""

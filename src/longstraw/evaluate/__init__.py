"""Using a trained model: scoring it, sampling from it, exporting it and verifying its gradient."""

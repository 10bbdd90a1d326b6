"""Checks that the engine gives the gradient of the stock model."""

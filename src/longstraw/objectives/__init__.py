"""What is trained for: examples in, gradients and metrics out."""

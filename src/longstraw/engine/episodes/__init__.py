"""Episodes in one tree of spans: finding what a call has in common with earlier ones, sampling it, and training."""

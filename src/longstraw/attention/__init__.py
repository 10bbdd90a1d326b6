"""How tokens mix: dense and sparse attention over pages, their kernels and LSE merge, and the delta rule."""

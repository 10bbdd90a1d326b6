"""What the benchmarks share: their models, their input, and running one measurement in a process of its own."""

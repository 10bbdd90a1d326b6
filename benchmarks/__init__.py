"""Speed and memory, measured beside other trainers. `docs/benchmarks.md` holds the results."""

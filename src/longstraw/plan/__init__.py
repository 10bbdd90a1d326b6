"""The planner: it predicts a run's memory and time from the model's config alone, and needs no torch.

- `job` and `machines` describe the input, and `objectives` describes each objective's step.
- `footprint` predicts memory. `pass_costs` and `work` predict time.
- `size_search` and `speedups` choose the sizes, and `proposal` chooses the parallel layout.
- `budget` holds the result that a run uses, and `report` the `Plan` that a user sees.
"""

"""The planner: it predicts a run's memory and time from the model's config alone, and needs no torch.

- `job` and `machines` describe the input, and `objectives` describes each objective's step.
- `placements` and `footprint` predict memory. `costs` predicts time.
- `size_search` and `division` choose the sizes, `proposal` the parallel layout, and `advice` the most helpful change.
- `budget` holds the result that a run uses, `report` the `Plan` that a user sees, and `plan_text` its text.
- `saved_rates` keeps what the doctor has measured. `snapshots` and `goodput` predict what saves and failures cost.
"""

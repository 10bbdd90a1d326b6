"""What the planner needs to know about each objective. The `planning` column of the objective table points here."""

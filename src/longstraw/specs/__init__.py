"""Plain descriptions of layers, placements and sizes, which the planner and the engine share."""

"""`longstraw doctor`: tries and times the kernels, tiers, graphs and collectives of this machine, with no download."""

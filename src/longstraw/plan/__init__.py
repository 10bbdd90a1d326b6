"""Memory arithmetic from a model's config alone."""

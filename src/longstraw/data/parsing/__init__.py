"""Turning a table's records into rows: finding their columns, recognising their layout, and building prompts."""

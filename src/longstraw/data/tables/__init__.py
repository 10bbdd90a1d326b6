"""Readers of data files, one module for each format. A table is scanned once, and then read one record at a time."""

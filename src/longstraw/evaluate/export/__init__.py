"""Exporting a model as a folder that the stock classes load."""

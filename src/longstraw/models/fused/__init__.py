"""Forwards that compute what a stock module does, with fewer passes over memory and a smaller graph."""

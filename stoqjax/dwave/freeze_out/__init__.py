"""Reads against the quantum thermal state at which an anneal froze."""

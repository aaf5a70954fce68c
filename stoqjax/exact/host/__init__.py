"""Contraction in NumPy, which needs no compiling."""

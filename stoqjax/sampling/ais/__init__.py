"""Annealed importance sampling (Neal, 2001)."""

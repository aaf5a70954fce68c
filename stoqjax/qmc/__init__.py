"""Quantum Monte Carlo: path-integral world lines, and Green's-function walkers."""

"""Quantum Monte Carlo: path-integral world lines, and Green's-function walkers."""

# Runs stop when their scatter looks small enough, which favours understated scatters.
STOPPING = 1.1

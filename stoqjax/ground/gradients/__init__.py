"""Expectation values that JAX can differentiate, and Hamiltonians fitted to measured ones."""

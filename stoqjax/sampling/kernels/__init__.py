"""Markov kernels, and what wraps them."""

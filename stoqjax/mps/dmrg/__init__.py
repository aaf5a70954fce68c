"""The density matrix renormalisation group, with two-site updates and conserved charges."""

"""Fitting machines to data, to distributions and to Hamiltonians."""

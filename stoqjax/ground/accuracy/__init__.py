"""The error of a circuit too large for a state vector, measured on the whole system."""

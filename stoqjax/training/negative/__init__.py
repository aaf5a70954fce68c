"""Strategies for the negative phase: the statistics of the model's own distribution."""

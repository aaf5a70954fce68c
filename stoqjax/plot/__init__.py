"""Figures, as functions of results."""

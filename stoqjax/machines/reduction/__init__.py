"""Reducing factors to pairs by hidden units, and pairs to three layers."""

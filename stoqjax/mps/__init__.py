"""Truncated contraction: matrix product states and operators."""

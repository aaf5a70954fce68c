"""Estimates with error bars, and every diagnostic of convergence."""

from stoqjax.stats.estimate import Estimate

__all__ = ["Estimate"]

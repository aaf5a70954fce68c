"""Figures, as functions of results. Each draws on `ax`, or on new axes, and returns them."""

from stoqjax.plot.circuits import circuit
from stoqjax.plot.graphs import machine
from stoqjax.plot.images import filters, samples
from stoqjax.plot.learning import learning_curve
from stoqjax.plot.qpu import comparison, sweep
from stoqjax.plot.scans import crossing, curves, structure_factor
from stoqjax.plot.traces import convergence, trace

__all__ = [
    "circuit",
    "comparison",
    "convergence",
    "crossing",
    "curves",
    "filters",
    "learning_curve",
    "machine",
    "samples",
    "structure_factor",
    "sweep",
    "trace",
]

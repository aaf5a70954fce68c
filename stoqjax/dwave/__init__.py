"""The Ocean adapter, a simulated QPU, and tests of how far reads are from Boltzmann."""

from stoqjax.dwave.bqm import from_bqm, to_bqm

__all__ = ["from_bqm", "to_bqm"]

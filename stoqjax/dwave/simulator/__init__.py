"""A simulated QPU."""

from stoqjax.dwave.simulator.effects import Effects
from stoqjax.dwave.simulator.qpu import SimulatedQPU

__all__ = ["Effects", "SimulatedQPU"]

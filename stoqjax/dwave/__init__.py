"""The Ocean adapter, a simulated QPU, and tests of how far reads are from Boltzmann."""

from stoqjax.dwave.bqm import from_bqm, to_bqm
from stoqjax.dwave.comparing import compare
from stoqjax.dwave.comparison import Comparison
from stoqjax.dwave.corrections import reweight
from stoqjax.dwave.drawing import estimate_qpu_seconds, sample
from stoqjax.dwave.embedding import find_embedding, native_machine
from stoqjax.dwave.estimates import effective_beta, fit_ising
from stoqjax.dwave.gibbs_sampler import GibbsSampler
from stoqjax.dwave.negative_phase import NegativePhase
from stoqjax.dwave.scans import Sweep, sweep
from stoqjax.dwave.schedules import annealing_hamiltonian, pause_schedule, read_energy_scales
from stoqjax.dwave.simulator import Effects, SimulatedQPU

__all__ = [
    "Comparison",
    "Effects",
    "GibbsSampler",
    "NegativePhase",
    "SimulatedQPU",
    "Sweep",
    "annealing_hamiltonian",
    "compare",
    "effective_beta",
    "estimate_qpu_seconds",
    "find_embedding",
    "fit_ising",
    "from_bqm",
    "native_machine",
    "pause_schedule",
    "read_energy_scales",
    "reweight",
    "sample",
    "sweep",
    "to_bqm",
]

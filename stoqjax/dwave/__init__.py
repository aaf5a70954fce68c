"""The Ocean adapter, a simulated QPU, and tests of how far reads are from Boltzmann."""

from stoqjax.dwave.adapter.embedding import find_embedding, native_machine
from stoqjax.dwave.adapter.schedules import (
    annealing_hamiltonian,
    pause_schedule,
    read_energy_scales,
)
from stoqjax.dwave.bqm import from_bqm, to_bqm
from stoqjax.dwave.compare import compare
from stoqjax.dwave.gibbs_sampler import GibbsSampler
from stoqjax.dwave.negative_phase import NegativePhase
from stoqjax.dwave.reads.corrections import reweight
from stoqjax.dwave.reads.inverse_ising import fit_ising
from stoqjax.dwave.reads.result import Comparison, FreezeOut
from stoqjax.dwave.reads.temperature import effective_beta
from stoqjax.dwave.sample import estimate_qpu_seconds, sample
from stoqjax.dwave.simulator import Effects, SimulatedQPU
from stoqjax.dwave.sweep import Sweep, sweep

__all__ = [
    "Comparison",
    "Effects",
    "FreezeOut",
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

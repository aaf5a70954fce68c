"""Exact overlaps, for machines that stay narrow however long the time is.

That is so when the sites that can flip form small groups: in classical models, for example.
"""

import math
from dataclasses import replace

import jax
import numpy as np

from stoqjax import exact, graphs
from stoqjax.errors import NotConverged
from stoqjax.ground.accuracy.task import Task
from stoqjax.machines import HBM
from stoqjax.quantum.circuit import attach
from stoqjax.quantum.imaginary_time import Schedule
from stoqjax.quantum.scales import bottlenecks, coupling_matrix, site_scales, symmetry_breaking

_WIDEST, _LARGEST_GROUP, _MOST_WORK = 20, 8, 1e9
_TRIAL_STEPS, _MOST_REFINEMENTS = 24, 24
# In node updates, for each site and step of a circuit: planning its three overlaps.
_NODE_WORK = 1e6


def is_narrow(task: Task) -> bool:
    splitting = task.splitting
    flippable = np.zeros(splitting.n_sites, bool)
    for bank in splitting.generators:
        flippable[bank.sites[:, : bank.n_flipped]] = True
    edges = graphs.clique_edges([bank.sites for bank in splitting.generators])
    groups = graphs.components(splitting.n_sites, edges[flippable[edges].all(axis=1)])
    if task.has_projectors or np.bincount(groups).max() > _LARGEST_GROUP:
        return False
    trial = _wavefunction(task, 1.0, _TRIAL_STEPS)
    cost = exact.cost(trial, max_width=_WIDEST)
    return cost.width <= _WIDEST and cost.work <= _MOST_WORK


def schedule(task: Task) -> Schedule:
    """Lengthen and refine a circuit until it is close to a much longer and finer one."""
    commutes, time = task.splitting.commutes, _slowest_time(task)
    n_steps = 1 if commutes else math.ceil(time / task.coarse_step)
    for _ in range(_MOST_REFINEMENTS):
        work = _NODE_WORK * n_steps * task.stoquastic.n_sites
        task.runner.reserve(work, f"contracting a circuit of {n_steps:,} steps")
        # A single layer costs the same at any time, so its reference can be far longer.
        ours = _wavefunction(task, time, n_steps)
        reference = _wavefunction(task, (1000 if commutes else 3) * time, 9 * n_steps)
        norms = _log_overlap(ours, ours) + _log_overlap(reference, reference)
        log_cosine = _log_overlap(ours, reference) - norms / 2
        # The reference keeps a ninth of the Trotter error.
        error = 9 / 8 * math.sqrt(max(-2 * math.expm1(log_cosine), 0))
        if error <= task.epsilon:
            return Schedule(time / n_steps, n_steps, error)
        time, n_steps = (2 * time, 1) if commutes else (1.5 * time, 2 * n_steps)
    raise NotConverged(f"the error is still {error:.1e} after {task.describe(time)}")


def _slowest_time(task: Task) -> float:
    """That of the weakest site, link or net field, before which a longer circuit shows nothing."""
    hamiltonian = task.stoquastic
    links = bottlenecks(coupling_matrix(hamiltonian))[1]
    rates = np.array([*site_scales(hamiltonian).frequency, *links, symmetry_breaking(hamiltonian)])
    return 1 / float(rates[rates > 0].min())


def _wavefunction(task: Task, time: float, n_steps: int) -> HBM:
    splitting = task.splitting
    n_steps = 1 if splitting.commutes else n_steps
    return splitting.circuit(time / n_steps, n_steps).applied_to(task.start)


def _log_overlap(first: HBM, second: HBM) -> float:
    """Without the offsets, which cancel in a cosine and would cost it digits."""
    joined = replace(attach(first, second, np.arange(first.n_visible)), offset=np.zeros(()))
    with jax.enable_x64(True):
        return float(exact.log_z(joined))

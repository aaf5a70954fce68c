"""Classical corrections of reads: reweighting the states found, and Gibbs sweeps."""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy.special import logsumexp

from stoqjax.arrays import Array
from stoqjax.dwave.bqm import spin_model
from stoqjax.dwave.keys import next_key, rng_of
from stoqjax.dwave.statistics.energies import distinct_rows, energies
from stoqjax.dwave.statistics.reads import Reads, as_reads
from stoqjax.dwave.statistics.reference import Reference
from stoqjax.dwave.statistics.verdict import judge
from stoqjax.machines import Ising, Machine
from stoqjax.sampling import estimate_log_z, run_chains
from stoqjax.stats import Estimate

# Tried in turn on the reads of a sampler that has no temperature.
_REMEDIES = ("gibbs", 32), ("gibbs", 512), ("cluster", 64), ("cluster", 1024), ("gibbs", 16384)
_FEWEST_JUDGED, _MOST_MEMORY = 1000, 0.1


class Reweighted(NamedTuple):
    """The distinct `states` (all nodes), likeliest first, and their `probabilities`, of sum 1.

    `missing` is the machine's probability of all other states, which is also the total variation
    between this distribution and the machine's.
    """

    states: np.ndarray
    probabilities: np.ndarray
    missing: Estimate


def reweight(key: Array, machine: Machine, reads: Any, *, atol: float = 0.05) -> Reweighted:
    """Give each state that was read its Boltzmann weight, as Pochart, Jacquot and Mikael do.

    The temperature of the reads does not matter. `atol` is that of `estimate_log_z`.
    """
    ising, rng = spin_model(machine), rng_of(key)
    states, chances, log_found = _discovered(ising, as_reads(ising, reads, rng).bits)
    reference = Reference(ising, 1, rng)
    if reference.is_exact:
        log_z = Estimate(reference.log_z(1.0) - ising.offset, 0.0)
    else:
        log_z = estimate_log_z(key, ising, atol=atol)
    found = math.exp(min(log_found - ising.offset - log_z.value, 0))
    order = np.argsort(-chances, kind="stable")
    return Reweighted(states[order], chances[order], Estimate(1 - found, found * log_z.error))


def _discovered(ising: Ising, bits: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    states = bits[distinct_rows(bits)[0]]
    log_weights = -energies(ising, states)
    log_found = float(logsumexp(log_weights))
    chances = np.exp(log_weights - log_found)
    return states, chances / chances.sum(), log_found


def swept(
    ising: Ising, bits: np.ndarray, sweeps: int, rng: np.random.Generator, kernel: str = "gibbs"
) -> np.ndarray:
    key = next_key(rng)
    moved = run_chains(key, ising, chains=len(bits), sweeps=sweeps, kernel=kernel, start=bits)
    return np.ascontiguousarray(moved)


def made_boltzmann(
    ising: Ising, bits: np.ndarray, n: int, rng: np.random.Generator
) -> tuple[np.ndarray, str] | None:
    """n samples from reads of any distribution, and how they were made; None if nothing worked."""
    count = max(n, _FEWEST_JUDGED)
    reference = Reference(ising, count, rng)
    if reference.is_exact:
        states, chances, log_found = _discovered(ising, bits)
        if reference.log_z(1.0) - log_found < 0.1 / count:
            return states[rng.choice(len(states), n, p=chances)], "reweighting the states found"
    if (target := reference.samples(1.0)) is None:
        return None
    bits, done = np.resize(bits, (count, ising.n_nodes)), 0
    for kernel, sweeps in _REMEDIES:
        trial = target[:_FEWEST_JUDGED]
        if _memory(trial, swept(ising, trial, sweeps, rng, kernel)) > _MOST_MEMORY:
            continue
        bits, done = swept(ising, bits, 4 * sweeps, rng, kernel), done + 4 * sweeps
        # Reads may sit in traps that samples of the machine never visit.
        reads = Reads(bits, np.array([count]))
        if judge(ising, reads, target, 1.0, rng, any_temperature=False).passes:
            return bits[:n], f"{done} sweeps"
    return None


def _memory(before: np.ndarray, after: np.ndarray) -> float:
    """The largest correlation of a node with its earlier value, beyond noise."""
    first, second = before - before.mean(axis=0), after - after.mean(axis=0)
    variance = np.maximum(first.var(axis=0) + second.var(axis=0), 0.01) / 2
    products = first * second
    noise = products.std(axis=0) / math.sqrt(len(before))
    return float(((products.mean(axis=0) - 3 * noise) / variance).max())

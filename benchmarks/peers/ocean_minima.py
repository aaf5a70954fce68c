"""Ocean's annealer and tabu search: the mean CPU time to an energy, with restarts.

That is the time of all reads over the number that got there. A call is set up only once.
"""

import time

import dimod
import numpy as np
from dwave.samplers import SimulatedAnnealingSampler, TabuSampler

from benchmarks.minima import problem


def _model(name: str) -> dimod.BQM:
    size, edges, couplings = problem(name)
    return dimod.BQM.from_numpy_vectors(np.zeros(size), (*edges.T, couplings), 0.0, "SPIN")


def _timed(sampler, model: dimod.BQM, **options) -> tuple[float, np.ndarray]:
    start = time.process_time()
    energies = sampler.sample(model, **options).record.energy
    return time.process_time() - start, energies


def _figures(setup: float, spent: float, energies: list[float], target: float) -> dict[str, float]:
    """Without any hit, the time is a lower bound."""
    hits = int((np.array(energies) <= target).sum())
    counts = {"hits": hits, "reads": len(energies), "lowest": float(min(energies))}
    return {"CPU s": setup + spent / max(hits, 1), "setup": setup} | counts


def annealer(
    name: str, target: float, sweeps: int, temperatures: list[float], seconds: float, seed: int = 0
) -> dict[str, float]:
    """Geometric between the two `temperatures`. A last few cold sweeps help it a lot."""
    model, sampler = _model(name), SimulatedAnnealingSampler()
    betas = np.append(1 / np.geomspace(*temperatures, sweeps), np.full(10, 100.0))
    schedule = {"beta_schedule": betas, "beta_schedule_type": "custom"}
    setup = min(_timed(sampler, model, num_sweeps=1, beta_range=[1, 1])[0] for _ in range(2))
    spent, energies, reads = 0.0, [], 1
    while spent < seconds:
        options = {"num_reads": reads, "seed": seed + len(energies)}
        taken, found = _timed(sampler, model, **options, **schedule)
        spent, energies = spent + max(taken - setup, 0), [*energies, *found]
        reads = int(np.clip((seconds - spent) * len(energies) / (spent + 1e-3), 1, 8 * reads))
    return _figures(setup, spent, energies, target)


def tabu(
    name: str, target: float, tenure: int, milliseconds: int, seconds: float, seed: int = 0
) -> dict[str, float]:
    """A read ends at the target, or else after so many `milliseconds`."""
    model, sampler = _model(name), TabuSampler()
    setup = min(_timed(sampler, model, timeout=1)[0] for _ in range(2))
    # Its threshold leaves out the constant of the model over bits.
    options = {"tenure": tenure, "energy_threshold": target - model.binary.offset + 1e-6}
    spent, energies = 0.0, []
    while spent < seconds:
        taken, found = _timed(
            sampler, model, timeout=milliseconds, seed=seed + len(energies), **options
        )
        spent, energies = spent + max(taken - setup, 1e-3), [*energies, *found]
    return _figures(setup, spent, energies, target)

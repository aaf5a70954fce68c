"""Ocean's path-integral annealer, held at one temperature, on an open Rydberg array."""

import time

import dimod
import numpy as np
from dwave.samplers import PathIntegralAnnealingSampler

from benchmarks.binning import binned, scaled
from benchmarks.qmc import C6, DETUNING, RABI, RTOL, pattern, positions

WARM_UP = 500


def time_to_error(side: int, beta: float, sweeps: int, seed: int = 1) -> dict[str, float]:
    """One chain, read after every sweep. The sampler has no estimator of the energy."""
    points, atoms = positions(side), side**2
    first, second = np.triu_indices(atoms, 1)
    repulsions = C6 / ((points[first] - points[second]) ** 2).sum(axis=1) ** 3
    model = dimod.BQM.from_numpy_vectors(
        np.full(atoms, -DETUNING), (first, second, repulsions), 0, "BINARY"
    )
    start = time.process_time()
    reads = PathIntegralAnnealingSampler().sample(
        model.change_vartype("SPIN", inplace=False),
        beta_schedule_type="custom",
        Hp_field=np.full(WARM_UP + sweeps, beta),
        Hd_field=np.full(WARM_UP + sweeps, beta * RABI / 2),
        schedule_sample_interval=1,
        seed=seed,
    )
    seconds = time.process_time() - start
    spins = reads.info["statistics"].reshape(-1, atoms)[WARM_UP:]
    order = spins @ pattern("Rydberg", side)[list(reads.variables)] / atoms
    figures = scaled("m2", binned(order**2), RTOL["m2"], seconds, WARM_UP, sweeps)
    return {"CPU s run": seconds} | figures

"""The Wolff clusters of peapods on the critical torus. Neither set-up nor warm-up is timed."""

import time

import numpy as np
import peapods

from benchmarks.mixing import rates

_CRITICAL = 2 / np.log(1 + np.sqrt(2))


def critical_torus(side: int, chains: int, draws: int, stride: int) -> dict[str, float]:
    """A step is a Metropolis sweep and one cluster. Reading the spins out is not timed either."""
    options = {"cluster_update_interval": 1, "warmup_ratio": 0.0, "sequential": True}
    model = peapods.Ising((side, side), temperatures=np.array([_CRITICAL]))
    model.sample(200, cluster_mode="sw", **options)
    bits, seconds = np.empty((chains * draws, side**2), np.int8), 0.0
    for row in bits:
        start = time.process_time()
        model.sample(stride, cluster_mode="wolff", **options)
        seconds += time.process_time() - start
        row[:] = np.ravel(model._sim.get_spins()) > 0
    # Stretches of one long chain stand in for chains.
    return rates("torus", side, bits.reshape(chains, draws, -1), seconds)

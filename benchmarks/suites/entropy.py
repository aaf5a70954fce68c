"""Renyi entropies by Monte Carlo: the calibration of their errors, and the time to 2%."""

import contextlib
import time
from typing import Any

import numpy as np

from benchmarks import free_fermions
from benchmarks.runs import Run

# Temperatures at which the seam's window is not used and is, and the ground state.
BETAS = 0.7, 4.0, None


def _measure(seed: int, hamiltonian: Any, sites: Any, **options: Any) -> Any:
    import jax

    import stoqjax as sx

    wanted = {"S2": sx.observables.renyi(sites)}
    return sx.measure(jax.random.key(seed), hamiltonian, wanted, **options)["S2"]


def calibration(families: list[str], runs: int) -> dict[str, float]:
    """Misses of diagonalisation in error bars, on a new model and region for each run."""
    import stoqjax as sx
    from benchmarks.entropies import FAMILIES, N

    misses, options = [], {"rtol": 0.1, "atol": {"S2": 0.03}, "max_updates": 1e10}
    for family, seed in ((family, seed) for family in families for seed in range(runs)):
        (build, ones), rng = FAMILIES[family], np.random.default_rng(seed)
        case = seed, build(rng), rng.permutation(N)[: rng.integers(1, N)]
        state = {"beta": BETAS[seed % len(BETAS)], "ones": ones}
        with contextlib.suppress(sx.NotConverged, sx.TooLarge):
            found = _measure(*case, method="chains", **options, **state)
            exact = _measure(*case, method="exact", **state)
            misses.append(float((found.value - exact.value) / found.error))
    return {
        "runs": len(misses),
        "refused": len(families) * runs - len(misses),
        "mean": float(np.mean(misses)),
        "rms": float(np.sqrt(np.mean(np.square(misses)))),
        "worst": max(map(abs, misses)),
    }


def _timed(hamiltonian: Any, n_inside: int) -> dict[str, float]:
    """With the moves compiled."""
    import stoqjax as sx

    _measure(0, sx.tfim(sx.lattice(4), 1.0), [0], atol={"S2": 0.1}, method="chains")
    wall, cpu = time.perf_counter(), time.process_time()
    found = _measure(0, hamiltonian, range(n_inside), method="chains")
    seconds = {"s": time.perf_counter() - wall, "CPU s": time.process_time() - cpu}
    return {"S2": float(found.value), "error": float(found.error)} | seconds


def ising_chain(n_sites: int) -> dict[str, float]:
    import stoqjax as sx

    exact = free_fermions.renyi(np.ones(n_sites - 1), np.ones(n_sites), 0, n_sites // 2)
    return _timed(sx.tfim(sx.lattice(n_sites), 1.0), n_sites // 2) | {"free fermions": exact}


def heisenberg_torus(side: int) -> dict[str, float]:
    import stoqjax as sx

    return _timed(sx.xxz(sx.lattice(side, side, periodic=True)), side**2 // 2)


_MOVES = {
    "clusters": ["Ising", "Ising in a field", "XXZ"],
    "lines": ["frustrated", "Rydberg", "blockade", "three sites", "triple flips"],
    "directed loops": ["bosons", "three bosons", "hops and flips"],
}
RUNS = [
    Run(f"calibration, {moves}", "stoqjax", f"{__name__}:calibration", {"families": own, "runs": 9})
    for moves, own in _MOVES.items()
]
RUNS += [Run("critical Ising chain of 64", "stoqjax", f"{__name__}:ising_chain", {"n_sites": 64})]
RUNS += [
    Run(f"Heisenberg {side}x{side}", "stoqjax", f"{__name__}:heisenberg_torus", {"side": side})
    for side in (16, 24)
]

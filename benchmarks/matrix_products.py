"""stoqjax on chains and strips: energies, disordered chains and shots."""

import time

import jax
import numpy as np

import stoqjax as sx
from benchmarks import free_fermions
from stoqjax.ground import measure


def energy(model: str, shape: list[int], truth: float, rtol: float) -> dict[str, float | str]:
    """A first call, with the building of the model. As for the peers, imports are not timed."""
    key, start = jax.random.key(0), time.process_time()
    if model == "tfim":
        hamiltonian = sx.tfim(sx.lattice(*shape), 1.0 if len(shape) == 1 else 3.0)
    elif model == "heisenberg":
        hamiltonian = sx.xxz(sx.lattice(*shape))
    else:
        hamiltonian = sx.rydberg(np.arange(shape[0]), 1.0, 1.5, 1.2**6)
    result = measure(key, hamiltonian, rtol=rtol)
    return {
        "CPU seconds": time.process_time() - start,
        "true error": abs(result["energy"].value / truth - 1),
        "stated error": abs(result["energy"].error / truth),
        "method": result.method,
    }


def random_chains(disorder: float, count: int, method: str | None) -> dict[str, float]:
    """Couplings and fields are uniform numbers to the power `disorder`, so chains are critical."""
    start, refused, worst, largest = time.process_time(), 0, 0.0, 0.0
    for number in range(count):
        rng = np.random.default_rng([number, round(100 * disorder)])
        n_sites = int(rng.integers(32, 129))
        couplings, fields = rng.random(n_sites - 1) ** disorder, rng.random(n_sites) ** disorder
        pairs = np.stack(np.triu_indices(n_sites, 1), axis=1)
        pairs = np.vstack([[0, n_sites - 1], rng.choice(pairs, 200)])
        hamiltonian = sx.tfim(sx.lattice(n_sites), fields, couplings)
        wanted = {"zz": sx.observables.correlation("ZZ", pairs)}
        try:
            found = measure(jax.random.key(number), hamiltonian, wanted, method=method)["zz"]
        except sx.NotConverged:
            refused += 1
            continue
        misses = np.abs(found.value - free_fermions.zz(couplings, fields, pairs))
        worst, largest = max(worst, np.max(misses / found.error)), max(largest, misses.max())
    return {
        "chains": count,
        "refused": refused,
        "worst miss in errors": worst,
        "largest miss": largest,
        "CPU seconds a chain": (time.process_time() - start) / count,
    }


def shots(n_sites: int, count: int) -> dict[str, float | str]:
    start = time.process_time()
    found = sx.shots(jax.random.key(0), sx.tfim(sx.lattice(n_sites), 1.0), count)
    seconds, spins = time.process_time() - start, 1.0 - 2 * found.visible
    pairs = np.array([(n_sites // 4, site) for site in range(n_sites)])
    truth = free_fermions.zz(np.ones(n_sites - 1), np.ones(n_sites), pairs)
    misses = np.abs(spins[:, n_sites // 4] @ spins / count - truth) * np.sqrt(count)
    method = found.diagnostics.method
    return {"CPU seconds": seconds, "worst miss in errors": misses.max(), "method": method}

"""stoqjax on chains and strips: energies, disordered chains and shots."""

import time
from contextlib import suppress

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


def misses(disorder: float, number: int) -> tuple[np.ndarray, np.ndarray]:
    """True and stated errors of the ends' correlation and 200 others, with default settings."""
    couplings, fields = free_fermions.critical_chain(disorder, number)
    pairs = np.stack(np.triu_indices(n_sites := len(fields), 1), axis=1)
    pairs = np.vstack([[0, n_sites - 1], np.random.default_rng(number).choice(pairs, 200)])
    hamiltonian = sx.tfim(sx.lattice(n_sites), fields, couplings)
    wanted = {"zz": sx.observables.correlation("ZZ", pairs)}
    found = measure(jax.random.key(number), hamiltonian, wanted)["zz"]
    return np.abs(found.value - free_fermions.zz(couplings, fields, pairs)), found.error


def random_chains(disorder: float) -> dict[str, float]:
    start, found, count = time.process_time(), [], len(free_fermions.NUMBERS)
    for number in free_fermions.NUMBERS:
        with suppress(sx.NotConverged):
            found.append(misses(disorder, number))
    true, stated = np.concatenate(found, axis=1)
    return {
        "chains": count,
        "refused": count - len(found),
        "worst miss in errors": np.max(true / stated),
        "largest miss": true.max(),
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

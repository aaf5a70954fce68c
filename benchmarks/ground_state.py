"""stoqjax's side of the ground-state benchmarks. Times include planning and compiling."""

import time

import jax
import jax.numpy as jnp
import numpy as np

import stoqjax as sx
from benchmarks.settling import Race


def squared_magnetisation(bits: jax.Array) -> jax.Array:
    return jnp.mean(2 * bits - 1) ** 2


def time_to_accuracy(
    shape: list[int],
    periodic: bool,
    field: float | None,
    observable: str,
    truth: float | None,
    rtol: float,
    seed: int = 0,
) -> dict[str, float]:
    """Unlike the peer, stoqjax is not told the truth: it stops when its own error bar is met."""
    start = time.perf_counter()
    graph = sx.lattice(*shape, periodic=periodic)
    hamiltonian = sx.xxz(graph) if field is None else sx.tfim(graph, field)
    wanted = {} if observable == "energy" else {observable: squared_magnetisation}
    estimate = sx.measure(jax.random.key(seed), hamiltonian, wanted, {observable: rtol})[observable]
    figures = {"seconds": time.perf_counter() - start, "value": estimate.value}
    misses = {} if truth is None else {"errors off": (estimate.value - truth) / estimate.error}
    return figures | {"error": estimate.error} | misses


def time_to_fit(
    shape: list[int],
    field: float,
    truth: float,
    rtol: float,
    alpha: int,
    symmetric: bool,
    seed: int,
) -> dict[str, float]:
    """A variational fit on a torus, under the same rule for stopping as the peer's."""
    race = Race(truth, rtol, draws_per_step=256)
    hamiltonian, key = sx.tfim(sx.lattice(*shape, periodic=True), field), jax.random.key(seed)
    machine = sx.RBM.init(key, hamiltonian.n_sites, alpha * hamiltonian.n_sites)

    def is_over(history: dict[str, np.ndarray]) -> bool:
        return any(race.record(energy) for energy in history["energy"][race.steps :])

    options = {"symmetry": "translation" if symmetric else None, "rtol": 1e-9, "max_steps": 10**5}
    sx.fit_ground_state(key, machine, hamiltonian, callback=is_over, **options)
    return race.result


def compile_machine(side: int, n_steps: int) -> dict[str, float]:
    start = time.perf_counter()
    circuit = sx.trotter(sx.tfim(sx.lattice(side, side), 3.0), 0.05, n_steps)
    machine = sx.square(sx.to_hbm(circuit))
    return {"seconds": time.perf_counter() - start, "nodes": machine.n_nodes}


def coverage(model: str, runs: int, guided: bool) -> dict[str, float]:
    """How often seeded runs of the chains land near an independent answer."""
    hamiltonian, wanted, truths, rtol = _calibration_model(model)
    if guided:
        wanted, truths, rtol = {}, {"energy": truths["energy"]}, rtol / 5
    start, scores = time.perf_counter(), {name: [] for name in truths}
    for seed in range(runs):
        key = jax.random.key(seed)
        result = sx.measure(key, hamiltonian, wanted, rtol, method="chains", guided=guided)
        for name, truth in truths.items():
            scores[name].append((result[name].value - truth) / result[name].error)
    figures = {"runs": runs, "seconds a run": (time.perf_counter() - start) / runs}
    for name, found in scores.items():
        figures[f"{name} within 2 errors"] = int(np.sum(np.abs(found) <= 2))
        figures[f"{name} rms score"] = float(np.sqrt(np.mean(np.square(found))))
    return figures


def _calibration_model(model: str) -> tuple[sx.Hamiltonian, dict, dict[str, float], float]:
    from benchmarks import references
    from tests import oracles

    rng = np.random.default_rng(1)
    if model == "6x6 torus":
        torus = sx.tfim(sx.lattice(6, 6, periodic=True), 3.0)
        return torus, {}, {"energy": references.TORUS_6X6_ENERGY}, 1e-3
    if model == "Heisenberg 6x6":
        torus = sx.xxz(sx.lattice(6, 6, periodic=True))
        return torus, {}, {"energy": references.HEISENBERG_6X6_ENERGY}, 5e-3
    if model == "random 3-local":
        terms = oracles.random_terms(rng, 8, 4)
        energy = oracles.lowest_state(oracles.dense_terms(terms, 8))[0]
        return sx.Hamiltonian.from_terms(terms), {}, {"energy": energy}, 5e-3
    fields, couplings = {
        "critical ring": (np.ones(32), np.ones(32)),
        "ordered chain": (np.full(32, 0.5), np.ones(31)),
        "disordered chain": (rng.uniform(0.2, 2, 32), rng.uniform(-2, 2, 31)),
    }[model]
    strings = [("X", (site,), -field) for site, field in enumerate(fields)]
    strings += [("ZZ", (site, (site + 1) % 32), -value) for site, value in enumerate(couplings)]
    oracle = oracles.FreeFermions(fields, couplings)
    wanted = {"m2": squared_magnetisation, "x": sx.Hamiltonian.from_paulis([("X", (16,), 1)])}
    truths = {"energy": oracle.energy, "m2": oracle.squared_magnetisation(), "x": oracle.x(16)}
    return sx.Hamiltonian.from_paulis(strings), wanted, truths, 1e-3

"""Whether the quantum verdict's false alarms are rare, and its errors honest."""

import time
from typing import Any, NamedTuple

import jax
import numpy as np

import stoqjax as sx
from benchmarks.qpu.machines import random_rbm, reference_data

READS, MILLIKELVIN, SCALE, DEVICE_BETA = 4000, 17.0, 0.2, 8.6
_GHZ_PER_MK = 0.020836619


class Case(NamedTuple):
    """Reads of a random model of 6 spins, by dense diagonalisation. A new model for each run."""

    size: float = 1.0
    beta: float = 1.0
    field: float = 0.8
    flaw: str = ""
    s: float | None = None
    runs: int = 40


CASES = {
    "field 0.8": Case(runs=100),
    "field 0.3": Case(field=0.3),
    "no field": Case(field=0.0, runs=100),
    "no field, peaked": Case(size=2.5, field=0.0),
    "weak couplings": Case(size=0.15),
    "nearly the ground state": Case(beta=6.0, field=1.5),
    "four reads in five repeat": Case(flaw="repeats"),
    "two nodes unread": Case(flaw="unread", runs=20),
    "s = 0.45": Case(s=0.45, runs=60),
    "weights off by 0.1": Case(flaw="weights", runs=20),
    "5% of bits flipped": Case(field=0.0, flaw="flips", runs=20),
    "1% of bits flipped": Case(field=0.0, flaw="few flips", runs=20),
}


def _thermal_reads(ising: sx.Ising, beta: float, field: float, rng: np.random.Generator):
    bits = np.arange(2**ising.n_nodes)[:, None] >> np.arange(ising.n_nodes) & 1
    spins, flips = 2 * bits - 1, np.abs(bits[:, None] - bits[None]).sum(axis=2) == 1
    energy = spins @ np.asarray(ising.h) + spins[:, ising.edges].prod(axis=2) @ np.asarray(ising.J)
    levels, vectors = np.linalg.eigh(np.diag(energy) - field * flips)
    weights = vectors**2 @ np.exp(-beta * (levels - levels[0]))
    return bits[rng.choice(len(bits), READS, p=weights / weights.sum())]


def _figures(results: list[sx.dwave.Comparison], truths: dict[str, Any]) -> dict[str, float]:
    found = [result.freeze_out for result in results]
    figures = {
        "runs": len(results),
        "not Boltzmann": sum(not result.is_boltzmann for result in results),
        "not quantum": sum(one.is_thermal is False for one in found),
        "undecided": sum(one.is_thermal is None for one in found),
        "misreading fits too": sum("misread" in one.reason for one in found),
    }
    for name, truth in truths.items():
        fitted = [one for one in found if name in one.intervals]
        values, errors = np.array([jax.tree.leaves(getattr(one, name)) for one in fitted]).T
        lows, highs = np.array([one.intervals[name] for one in fitted]).T
        figures[f"{name}: covered"] = int(np.sum((lows <= truth) & (truth <= highs)))
        figures[f"{name}: rms pull"] = float(np.sqrt(np.mean(((values - truth) / errors) ** 2)))
        figures[f"{name}: median"] = float(np.median(values))
        figures[f"{name}: median error"] = float(np.median(errors))
    return figures


def rate(case: str, runs: int | None = None) -> dict[str, float]:
    size, beta, field, flaw, s, usual = CASES[case]
    options, truths = {"freeze_out": "fit"}, {"beta": beta, "transverse_field": field}
    if s:
        path = reference_data("schedules/Advantage2_system1_standard.csv")
        a, b = (schedule := sx.dwave.read_energy_scales(path)).at(s)
        beta, field = SCALE * b / (2 * _GHZ_PER_MK * MILLIKELVIN), a / (SCALE * b)
        options |= {"schedule": schedule, "millikelvin": MILLIKELVIN, "scale": SCALE}
        truths = {"s": s}
    edges, results = [*((i, (i + 1) % 6) for i in range(6)), (0, 3), (1, 4)], []
    for seed in range(runs or usual):
        rng = np.random.default_rng([seed, list(CASES).index(case)])
        h, J = 0.4 * rng.normal(size=6), rng.uniform(0.4, 1, 8) * rng.choice([-1, 1], 8)
        read = 4 if flaw == "unread" else 6
        ising = sx.Ising.from_arrays(size * h, edges, size * J, n_visible=read)
        errors = 0.1 * (flaw == "weights") * rng.normal(size=8)
        realised = sx.Ising.from_arrays(size * h, edges, size * J + errors)
        bits = _thermal_reads(realised, beta, field, rng)[:, :read]
        if flaw == "repeats":
            bits = bits[np.maximum.accumulate(np.arange(READS) * (rng.random(READS) < 0.2))]
        if chance := {"flips": 0.05, "few flips": 0.01}.get(flaw):
            bits = bits ^ (rng.random(bits.shape) < chance)
        results.append(sx.dwave.compare(jax.random.key(seed), ising, bits, **options))
    return _figures(results, truths)


def _chained() -> tuple[sx.Ising, dict[str, Any], dict[str, Any]]:
    """Two triangles that share an edge, on a device without any."""
    couplers = [[0, 1], [1, 2], [2, 3], [3, 4], [4, 5], [5, 0], [1, 4]]
    edges, h = [(0, 1), (1, 2), (0, 2), (1, 3), (2, 3)], [0.3, -0.5, 0.2, 0.4]
    ising = sx.Ising.from_arrays(h, edges, [0.9, -0.7, 0.6, -1.0, 0.8])
    embedding = {0: [0], 1: [1, 2], 2: [4, 5], 3: [3]}
    return (
        ising,
        {"solver": {"qubits": list(range(6)), "couplers": couplers}},
        {"embedding": embedding},
    )


def _grid(rows: int, columns: int) -> tuple[sx.Ising, dict[str, Any], dict[str, Any]]:
    sites, rng = np.arange(rows * columns).reshape(rows, columns), np.random.default_rng(0)
    edges = np.hstack([[a[:-1].ravel(), a[1:].ravel()] for a in (sites, sites.T)]).T
    ising = sx.Ising.from_arrays(
        0.3 * rng.normal(size=sites.size), edges, rng.uniform(-1, 1, len(edges))
    )
    return ising, {"solver": {"qubits": sites.ravel().tolist(), "couplers": edges.tolist()}}, {}


# The problem, and the runs.
DEVICES = {
    "4x4 RBM": (lambda: (random_rbm(4, 4, 2.5), {"size": 1}, {}), 20),
    "4 spins on 6 qubits": (_chained, 15),
    "10x10 grid": (lambda: _grid(10, 10), 1),
}


def simulated(case: str, runs: int | None = None) -> dict[str, float]:
    """Through `dwave.sample`, with its calibration, gauges and chains."""
    build, usual = DEVICES[case]
    (machine, chip, options), results, seconds = build(), [], np.zeros(2)
    effects = sx.dwave.Effects(transverse_field=0.1)
    for seed in range(runs or usual):
        device = sx.dwave.SimulatedQPU(**chip, beta=DEVICE_BETA, effects=effects, seed=seed)
        key, start = jax.random.key(seed), time.process_time()
        reads = sx.dwave.sample(key, machine, device, READS, sweeps=0, **options)
        middle = time.process_time()
        results.append(sx.dwave.compare(key, machine, reads, freeze_out="fit"))
        seconds += middle - start, time.process_time() - middle
    times = zip(("CPU s to sample", "CPU s to compare"), seconds / len(results), strict=True)
    return _figures(results, {"device_field": effects.transverse_field}) | dict(times)

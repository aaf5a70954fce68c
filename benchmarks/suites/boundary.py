"""log Z by a boundary state: a Gaussian glass beside quimb, and Kaufman's critical tori."""

import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.runs import Run

SIDE, RTOL = 64, 1e-6
CRITICAL = math.log(1 + math.sqrt(2)) / 2
QUIMB_OPTIONS: dict[str, dict[str, Any]] = {
    "default": {},
    "one side": {"sequence": ["xmin"]},
    "not canonised": {"canonize": False},
    "zip-up": {"mode": "zipup", "sequence": ["xmin"]},
    "density matrix": {"mode": "dm", "sequence": ["xmin"]},
}


def square_edges(side: int, periodic: bool = False) -> np.ndarray:
    sites = np.arange(side * side).reshape(side, side)
    pairs = [np.stack([rows, np.roll(rows, -1, 0)], -1) for rows in (sites, sites.T)]
    return np.concatenate([pair[: side - (not periodic)].reshape(-1, 2) for pair in pairs])


def kac_ward(side: int, edges: np.ndarray, couplings: np.ndarray) -> float:
    """The exact log Z of `exp(sum J s s')`, for edges of an open grid that do not cross."""
    from scipy import sparse
    from scipy.sparse.linalg import splu

    tails, heads = np.concatenate([edges, edges[:, ::-1]]).T
    directions = (heads // side - tails // side) + 1j * (heads % side - tails % side)
    ones, rows, shape = np.ones(len(tails)), np.arange(len(tails)), (len(tails), side * side)
    into, out = (sparse.csr_array((ones, (rows, ends)), shape) for ends in (heads, tails))
    first, second = (into @ out.T).nonzero()
    onward = heads[second] != tails[first]
    first, second = first[onward], second[onward]
    turns = np.exp(0.5j * np.angle(directions[second] / directions[first]))
    walks = sparse.csc_array((turns * np.tanh(np.tile(couplings, 2))[first], (first, second)))
    walks.resize(len(tails), len(tails))
    pivots = splu(sparse.eye_array(len(tails), format="csc") - walks).U.diagonal()
    return side**2 * math.log(2) + np.log(np.cosh(couplings)).sum() + np.log(abs(pivots)).sum() / 2


def kaufman(side: int, coupling: float) -> float:
    """log Z of the square Ising torus, from Kaufman's four products."""
    angles = np.pi * np.arange(2 * side) / side
    gamma = np.arccosh(
        np.maximum(np.cosh(2 * coupling) / np.tanh(2 * coupling) - np.cos(angles), 1)
    )
    gamma[0] = 2 * coupling + np.log(np.tanh(coupling))
    halves = (side * gamma / 2).reshape(side, 2)
    # The products of 2 cosh would overflow. Those of 2 sinh are shares of them.
    logs, shares = np.logaddexp(halves, -halves).sum(axis=0), np.tanh(halves).prod(axis=0)
    total = logs.max() + np.log(np.exp(logs - logs.max()) @ (1 + shares) / 2)
    return side**2 / 2 * np.log(2 * np.sinh(2 * coupling)) + total


def _glass(seed: int) -> tuple[np.ndarray, np.ndarray, float]:
    edges = square_edges(SIDE)
    couplings = np.random.default_rng(seed).normal(size=len(edges))
    return edges, couplings, kac_ward(SIDE, edges, couplings)


def _timed(function: Callable[[], Any]) -> tuple[float, Any]:
    """In CPU seconds."""
    start = time.process_time()
    result = function()
    return time.process_time() - start, result


def _ours(edges: np.ndarray, couplings: Any, truth: float, atol: float, **options: Any) -> dict:
    """The nodes are shuffled, so that the lattice has to be found."""
    import jax

    import stoqjax as sx

    size, key = edges.max() + 1, jax.random.key(0)
    shuffled = np.random.default_rng(0).permutation(size)[edges]
    machine = sx.Ising.from_arrays(np.zeros(size), shuffled, -couplings)
    first, found = _timed(lambda: sx.estimate_log_z(key, machine, atol, **options))
    return {"first": first, "stated error": found.error, "true error": abs(found.value - truth)}


def our_glass(seed: int) -> dict:
    edges, couplings, truth = _glass(seed)
    return _ours(edges, couplings, truth, RTOL * truth)


def our_torus(side: int, atol: float) -> dict:
    edges, truth = square_edges(side, periodic=True), kaufman(side, CRITICAL)
    return _ours(edges, CRITICAL, truth, atol, method="boundary")


def quimb_glass(seed: int, options: str) -> dict:
    """One warm contraction, with the least bond that is right. Building the network is free."""
    import quimb.tensor as qtn

    edges, couplings, truth = _glass(seed)
    table = {
        frozenset(divmod(n, SIDE) for n in e): j for e, j in zip(edges, couplings, strict=True)
    }
    network = qtn.TN2D_classical_ising_partition_function(
        SIDE, SIDE, beta=1.0, j=lambda *ends: table[frozenset(ends)]
    )

    def error(bond: int) -> float:
        mantissa, exponent = network.contract_boundary(
            max_bond=bond, cutoff=0.0, strip_exponent=True, **QUIMB_OPTIONS[options]
        )
        return abs(math.log(abs(mantissa)) + exponent * math.log(10) - truth)

    first, _ = _timed(lambda: error(4))
    for bond in (4, 6, 8, 12):
        warm, reached = _timed(lambda: error(bond))  # noqa: B023
        if reached <= RTOL * truth:
            return {"first": first, "warm": warm, "bond": bond, "true error": reached}
    return {"failed": f"the error is {reached:.1e} at bond {bond}"}


_HERE = "benchmarks.suites.boundary"
RUNS = []
for _seed in range(3):
    _case = f"glass {SIDE}x{SIDE}, seed {_seed}"
    RUNS.append(Run(_case, "stoqjax", f"{_HERE}:our_glass", {"seed": _seed}))
    RUNS += [
        Run(_case, f"quimb, {name}", f"{_HERE}:quimb_glass", {"seed": _seed, "options": name})
        for name in QUIMB_OPTIONS
    ]
RUNS += [
    Run(f"torus {side}x{side}", "stoqjax", f"{_HERE}:our_torus", {"side": side, "atol": atol})
    for side, atol in ((16, 1e-3), (24, 1e-2), (32, 0.1))
]

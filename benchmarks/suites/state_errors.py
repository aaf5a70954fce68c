"""The error that `ground_state` states, beside the true one.

On Ising chains the circuit's state and the ground state are both free fermions, so their distance
is known exactly. On tori it is known from state vectors, or bounded below by observables.
"""

import math
import time

import numpy as np

from benchmarks.free_fermions import DISORDERS, NUMBERS, critical_chain
from benchmarks.runs import Run

EPSILON = 1e-2
BIASED_CHAINS = 72
# A tenth of the default, so that the slowest chains are refused in seconds.
MAX_UPDATES = 1e10


def chain_error(fields: np.ndarray, couplings: np.ndarray, step: float, n_steps: int) -> float:
    """The 2-norm error of `trotter` on the open chain `-sum h X - sum J ZZ`, all positive.

    A state is the orthogonal matrix G for which the Majorana operators `a + i G b` annihilate it.
    """
    size = len(fields)
    left, _, right = np.linalg.svd(np.diag(fields) + np.diag(couplings, -1))
    # A level lost in rounding may come with the wrong parity.
    left[:, -1] *= np.sign(np.linalg.det(left @ right))

    def boost(first: np.ndarray, second: np.ndarray, angles: np.ndarray) -> np.ndarray:
        matrix = np.eye(2 * size)
        matrix[first, first] = matrix[second, second] = np.cosh(2 * angles)
        matrix[first, second] = matrix[second, first] = np.sinh(2 * angles)
        return matrix

    sites = np.arange(size)
    half = boost(sites[1:], size + sites[:-1], step * couplings / 2)
    one = half @ boost(sites, size + sites, step * fields) @ half
    stride = max(int(2 / step / (fields.max() + couplings.max())), 1)
    state, many = np.eye(size), np.linalg.matrix_power(one, stride)
    for matrix in [many] * (n_steps // stride) + [one] * (n_steps % stride):
        rows = matrix[:size] + state @ matrix[size:]
        state = np.linalg.solve(rows[:, :size], rows[:, size:])
        state = 1.5 * state - 0.5 * state @ state.T @ state
    return math.sqrt(abs(2 - 2 * math.sqrt(abs(np.linalg.det((state + left @ right) / 2)))))


def random_chain(seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Of 32 to 128 sites. Terms spread evenly about their means by a share between 0.1 and 1."""
    rng = np.random.default_rng(seed)
    size, spread, field = rng.integers(32, 129), rng.uniform(0.1, 1), 2 ** rng.uniform(-1, 1)
    fields, couplings = (1 + spread * rng.uniform(-1, 1, count) for count in (size, size - 1))
    return field * fields, couplings


def ratio(fields: np.ndarray, couplings: np.ndarray) -> float:
    """The true error over the stated one, or NaN for a refusal."""
    import stoqjax as sx

    hamiltonian = sx.tfim(sx.lattice(len(fields)), fields, couplings)
    try:
        found = sx.ground_state(hamiltonian, EPSILON, "l2", max_updates=MAX_UPDATES)
    except sx.NotConverged:
        return math.nan
    return chain_error(fields, couplings, found.step, found.n_steps) / found.error.value


def chains(disorder: float | None) -> dict:
    """The critical chains of the `mps` suite, or without a disorder those of `random_chain`."""
    start = time.process_time()
    if disorder is None:
        terms = [random_chain(seed) for seed in range(BIASED_CHAINS)]
    else:
        terms = [critical_chain(disorder, number)[::-1] for number in NUMBERS]
    ratios = [found for chain in terms if not math.isnan(found := ratio(*chain))]
    return {
        "returned": len(ratios),
        "refused": len(terms) - len(ratios),
        "within the stated error": sum(found <= 1 for found in ratios),
        "least true over stated": min(ratios, default=math.nan),
        "most true over stated": max(ratios, default=math.nan),
        "seconds": time.process_time() - start,
    }


def torus(sides: list[int], field: float) -> dict:
    """The Monte Carlo route, on a torus small enough for state vectors."""
    import stoqjax as sx
    from stoqjax.ground.accuracy import monte_carlo
    from stoqjax.ground.accuracy.task import Task
    from stoqjax.quantum import statevector
    from stoqjax.quantum.imaginary_time import split
    from stoqjax.runtime.runner import Runner

    hamiltonian, start = sx.tfim(sx.lattice(*sides, periodic=True), field), time.process_time()
    splitting = split(hamiltonian)
    step, n_steps, stated = monte_carlo.schedule(
        Task(hamiltonian, splitting, None, EPSILON, Runner(1e11))
    )
    seconds, state = time.process_time() - start, statevector.evolve(splitting, step, n_steps)
    true = float(np.linalg.norm(state - statevector.lowest(hamiltonian).state))
    return {"steps": n_steps, "stated": stated, "true": true, "seconds": seconds}


def large_torus(shots: int = 3000) -> dict:
    """m^2 of the machine of the critical 10x10 torus. Series expansion gives 0.1085(8)."""
    import jax

    import stoqjax as sx

    start = time.process_time()
    state = sx.ground_state(sx.tfim(sx.lattice(10, 10, periodic=True), 3.05), EPSILON)
    figures = {"steps": state.n_steps, "step": state.step, "seconds": time.process_time() - start}
    samples = sx.sample(jax.random.key(0), state.distribution, shots)
    squares = (1 - 2.0 * samples.visible).mean(axis=1) ** 2
    error = squares.std() / samples.diagnostics.ess**0.5
    return figures | {"m2": float(squares.mean()), "m2 error": float(error)}


_HERE = "benchmarks.suites.state_errors"
RUNS = [
    Run(f"chains of disorder {disorder}", "stoqjax", f"{_HERE}:chains", {"disorder": disorder})
    for disorder in DISORDERS
]
RUNS.append(Run("chains off criticality", "stoqjax", f"{_HERE}:chains", {"disorder": None}))
RUNS += [
    Run(f"torus 4x4 at {field}", "stoqjax", f"{_HERE}:torus", {"sides": [4, 4], "field": field})
    for field in (1.0, 2.0, 3.05, 4.0, 6.0)
]
RUNS.append(Run("torus 10x10", "stoqjax", f"{_HERE}:large_torus"))

"""What is no mean of an operator: the entropy of a part, and the gap."""

import math
from collections.abc import Sequence

import numpy as np

from stoqjax.errors import NotConverged
from stoqjax.quantum.statevector.operators import Operator
from stoqjax.quantum.statevector.states import ROUNDING, Lowest
from stoqjax.quantum.statevector.vectors import HostVector, Vector, VectorProgram, placed
from stoqjax.runtime.random import generator
from stoqjax.stats import Estimate

_RESIDUAL = 1e-10


def renyi(state: Lowest, sites: Sequence[int]) -> Estimate[float]:
    """`-log tr rho**2` of these sites."""
    cube = np.moveaxis(state.vector.reshape((2,) * state.n_sites), sites, range(len(sites)))
    matrix = cube.reshape(1 << len(sites), -1)
    purity = np.sum(
        (matrix @ matrix.T if 2 * len(sites) <= state.n_sites else matrix.T @ matrix) ** 2
    )
    return Estimate(abs(math.log(purity)), float(2 * state.error / purity))


def gap(state: Lowest) -> Estimate[float]:
    """From the lowest level that is left once the ground state has been lifted out of the way."""
    from scipy.sparse import linalg

    operator, ground = Operator.of(state.stoquastic), state.vector
    size, norm = len(ground), operator.norm or 1.0
    counts = True if state.ones is None else np.bitwise_count(np.arange(size)) == state.ones
    if np.sum(np.broadcast_to(counts, size)) < 2:
        return Estimate(math.inf, 0.0)

    def lowered(vector: HostVector) -> HostVector:
        """All that counts then lies below zero, where the other states are."""
        image = np.asarray(_shifted(placed(vector, state.n_sites), operator)) - 2 * norm * vector
        return (image - (ground @ image) * ground) * counts

    start = generator(np.zeros(2, np.uint32)).normal(size=size) * counts
    matrix = linalg.LinearOperator((size, size), lowered, dtype=float)
    try:
        (level,), _ = linalg.eigsh(matrix, 1, which="SA", v0=start, tol=_RESIDUAL)
    except linalg.ArpackNoConvergence:
        raise NotConverged("Lanczos iteration did not find the first excited level") from None
    value = level + 2 * norm + operator.shift - state.energy.value
    error = state.energy.error + 3 * norm * _RESIDUAL + ROUNDING * abs(operator.shift)
    return Estimate(max(float(value), 0.0), float(error))


@VectorProgram
def _shifted(vector: Vector, operator: Operator) -> Vector:
    return operator.shifted(vector)

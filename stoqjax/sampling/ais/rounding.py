"""Weights in bfloat16 for annealing, and the last step that undoes their rounding."""

from itertools import accumulate

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int8

from stoqjax.machines import DBM

# Narrow weights repay their rounding from this many weights a node.
_LEAST_DEGREE = 32
# Rounding adds a quarter of this at most to the variance of a state's energy.
_MOST_SQUARED_ROUNDING = 0.5


def narrowed(rng: np.random.Generator, machine: DBM) -> list[np.ndarray] | None:
    """The weights in bfloat16, whose products are quicker, unless that would change them much.

    Rounding up or down at random keeps the errors of equal weights from adding up.
    """
    weights = [np.array(matrix, np.float32) for matrix in machine.weights]
    if sum(matrix.size for matrix in weights) < _LEAST_DEGREE * machine.n_nodes:
        return None
    squares, rounded = 0.0, []
    for matrix in weights:
        words = matrix.view(np.uint32) + rng.integers(1 << 16, size=matrix.shape, dtype=np.uint32)
        rounded.append((words >> 16).astype(np.uint16).view(jnp.bfloat16))
        squares += np.square(rounded[-1].astype(float) - matrix).sum()
    return rounded if squares <= _MOST_SQUARED_ROUNDING else None


def unrounding(
    machine: DBM, rounded: list[np.ndarray], bits: Int8[np.ndarray, "nodes chains"]
) -> Float[np.ndarray, " chains"]:
    """The gain of one more step, from the rounded weights to the true ones: it undoes bias."""
    layers = np.split(bits.astype(float), list(accumulate(machine.sizes[:-1])))
    parts = zip(machine.weights, rounded, layers, layers[1:], strict=False)
    gains = [
        ((np.asarray(true) - used.astype(float)) @ upper * lower).sum(axis=0)
        for true, used, lower, upper in parts
    ]
    return np.sum(gains, axis=0)

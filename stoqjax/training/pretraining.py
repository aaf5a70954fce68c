"""Layer-wise pre-training of a DBM, as a stack of RBMs."""

from collections.abc import Callable
from typing import Any

import numpy as np

from stoqjax.arrays import Array
from stoqjax.machines import DBM, RBM
from stoqjax.training.rows import Rows

# Each RBM already models the correlations of its hidden layer, and the next would count them
# again. So upper weights only set out in their direction, and joint training finds their size.
UPPER_SHARE = 0.15
_ROWS_AT_ONCE = 4096


def pretrained(
    dbm: DBM, rows: Rows, rng: np.random.Generator, train: Callable[[int, RBM, Rows], Any]
) -> DBM:
    """`train(layer, rbm, rows)` fits one RBM. The next one gets samples of its hidden nodes."""
    weights: list[Array] = []
    biases: list[Array] = []
    for layer, matrix in enumerate(dbm.weights):
        rbm = train(layer, RBM(matrix, dbm.biases[layer], dbm.biases[layer + 1], dbm.offset), rows)
        hidden = _hidden_rows(rbm, rows, rng)
        weights.append((UPPER_SHARE if layer else 1) * rbm.weights)
        if layer:
            # Under the data, each node keeps the mean field that it had.
            biases[-1] = biases[-1] - weights[-1] @ hidden.means
            biases.append(rbm.hidden_bias + rows.means @ (rbm.weights - weights[-1]))
        else:
            biases += [rbm.visible_bias, rbm.hidden_bias]
        rows = hidden
    return DBM(tuple(weights), tuple(biases), dbm.offset)


def _hidden_rows(rbm: RBM, rows: Rows, rng: np.random.Generator) -> Rows:
    from scipy.special import expit

    count = int(np.clip(rows.size, 4 * _ROWS_AT_ONCE, 16 * _ROWS_AT_ONCE))
    numbers, bits = rows.spread(rng, count), np.empty((count, rbm.n_hidden), np.int8)
    for start in range(0, count, _ROWS_AT_ONCE):
        part = slice(start, start + _ROWS_AT_ONCE)
        chances = expit(rows.bits[numbers[part]] @ rbm.weights + rbm.hidden_bias)
        bits[part] = rng.random(chances.shape, np.float32) < chances
    return Rows(bits, np.full(count, min(rows.size / count, 1.0)))

"""A dense DBM whose state is one array of bits (slots, chains) for each layer."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import jax.numpy as jnp
import numpy as np
from flax import struct

from stoqjax.arrays import Array
from stoqjax.machines import DBM
from stoqjax.sampling.draws import DRAWS_PER_BLOCK
from stoqjax.sampling.tiles import pad_rows, working_precision

# Narrow weights repay their rounding from this many weights a node.
_LEAST_DEGREE = 32
# Rounding adds a quarter of this at most to the variance of a state's energy.
_MOST_SQUARED_ROUNDING = 0.5


@struct.dataclass
class DenseLayers:
    """`up[l]` takes layer l to log-odds of the next, and `down[l]` is its transpose.

    Layers are padded with idle nodes to whole blocks of draws.
    """

    up: tuple[Array, ...]
    down: tuple[Array, ...]
    biases: tuple[Array, ...]

    @classmethod
    def of(cls, weights: Sequence[Array], biases: Sequence[Array]) -> "DenseLayers":
        """Weights in bfloat16 stay so, and all else takes the working precision."""
        up, down = [], []
        for matrix in map(np.asarray, weights):
            matrix = matrix if matrix.dtype == jnp.bfloat16 else working_precision(matrix)
            up.append(_padded(_padded(matrix).T))
            down.append(up[-1].T.copy())
        columns = (_padded(working_precision(np.asarray(bias))[:, None]) for bias in biases)
        return cls(tuple(up), tuple(down), tuple(columns))

    def first_slot(self, layer: int) -> int:
        return sum(map(len, self.biases[:layer]))

    def pull(self, layers: Sequence[Array], layer: int) -> Array:
        """The log-odds that a layer gets from its neighbours."""
        below = _product(self.up[layer - 1], layers[layer - 1]) if layer else 0
        is_top = layer == len(self.up)
        return below + (0 if is_top else _product(self.down[layer], layers[layer + 1]))


def split_layers(nodes: np.ndarray, sizes: Sequence[int]) -> tuple[np.ndarray, ...]:
    """An array with a row for each node, as padded layers."""
    return tuple(_padded(nodes[start:end]) for start, end in pairwise([0, *accumulate(sizes)]))


def join_layers(layers: Sequence[np.ndarray], sizes: Sequence[int]) -> np.ndarray:
    return np.concatenate([layer[:size] for layer, size in zip(layers, sizes, strict=True)])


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


def _padded(array: np.ndarray) -> np.ndarray:
    return pad_rows(array, max(len(array) + -len(array) % DRAWS_PER_BLOCK, DRAWS_PER_BLOCK))


def _product(matrix: Array, bits: Array) -> Array:
    if matrix.dtype != jnp.bfloat16:
        return jnp.matmul(matrix, bits.astype(matrix.dtype), precision="highest")
    product = jnp.matmul(matrix, bits.astype(matrix.dtype), preferred_element_type=np.float32)
    return product.astype(float)

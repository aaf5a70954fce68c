"""Block Gibbs by matrix products, for layers that are densely joined.

Sampling, annealing, filling in and training all draw their layers here.
"""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import TypeAlias

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Float, Int8, Shaped

from stoqjax.arrays import Array, namespace
from stoqjax.runtime.hardware import Hardware, hardware
from stoqjax.runtime.ops import pad_rows, unfused, working_precision
from stoqjax.runtime.random import Stream
from stoqjax.sampling.kernels.draws import DRAWS_PER_BLOCK, draw_layer
from stoqjax.sampling.kernels.protocol import Betas, Info

# Each layer's bits, padded with idle nodes to whole blocks of draws.
Layers: TypeAlias = tuple[Int8[Array, "rows chains"], ...]

# In node updates: the fixed cost of a sweep of one chain, and that of a weight.
SWEEP_OVERHEAD, _WEIGHT_COST = 60, 0.025


@struct.dataclass
class DenseGibbs:
    """`weights[i][j]` takes the bits of layer `j` to log-odds of layer `i`.

    Layer `i` lies in the slots from `starts[i]`. Those in `order` are drawn, and the rest clamped.
    """

    weights: dict[int, dict[int, Float[Array, "rows columns"]]]
    biases: dict[int, Float[Array, "rows 1"]]
    starts: tuple[int, ...] = struct.field(pytree_node=False)
    order: tuple[int, ...] = struct.field(pytree_node=False)

    @classmethod
    def of(
        cls,
        matrices: dict[tuple[int, int], Array],
        biases: Sequence[Array],
        order: Sequence[int],
    ) -> "DenseGibbs":
        """`matrices[i, j]` joins layer `i` to `j`. Those in bfloat16 stay so."""
        rows = [padded_size(len(bias)) for bias in biases]
        weights: dict[int, dict[int, Array]] = {layer: {} for layer in order}
        for (lower, upper), matrix in matrices.items():
            matrix = matrix if matrix.dtype == jnp.bfloat16 else working_precision(matrix)
            for layer, other, oriented in (lower, upper, matrix), (upper, lower, matrix.T):
                if layer in weights:
                    weights[layer][other] = pad_rows(
                        pad_rows(oriented.T, rows[other]).T, rows[layer]
                    )
        columns = {i: pad_rows(working_precision(biases[i])[:, None], rows[i]) for i in order}
        return cls(weights, columns, (0, *accumulate(rows)), tuple(order))

    @classmethod
    def stacked(cls, weights: Sequence[Array], biases: Sequence[Array]) -> "DenseGibbs":
        """Of a DBM: the odd layers are drawn first, and then the even ones."""
        xp, count = namespace(weights, biases), len(biases)
        matrices = {(layer, layer + 1): xp.asarray(matrix) for layer, matrix in enumerate(weights)}
        order = *range(1, count, 2), *range(0, count, 2)
        return cls.of(matrices, [xp.asarray(bias) for bias in biases], order)

    def init(self, bits: Int8[Array, "slots chains"]) -> Layers:
        return tuple(bits[start:end] for start, end in pairwise(self.starts))

    def step(self, stream: Stream, state: Layers, beta: Betas) -> tuple[Layers, Info]:
        layers = list(state)
        for layer in self.order:
            log_odds = beta[None] * (self.biases[layer] + self.pull(layers, layer))
            layers[layer] = self.draw(stream, layer, log_odds)
        return tuple(layers), {}

    def bits(self, state: Layers) -> Int8[Array, "slots chains"]:
        return namespace(state).concatenate(state)

    def cost(self, hardware: Hardware) -> float:
        return dense_sweep_cost(np.diff(self.starts).tolist())

    def pull(self, layers: Sequence[Array], layer: int) -> Float[Array, "rows chains"]:
        """The log-odds that a layer gets from its neighbours."""
        products = [self._product(layer, other, layers[other]) for other in self.weights[layer]]
        return sum(products[1:], products[0]) if products else jnp.zeros(layers[layer].shape)

    def draw(
        self,
        stream: Stream,
        layer: int,
        log_odds: Float[Array, "rows chains"],
        leaving: Int8[Array, "rows chains"] | None = None,
    ) -> Int8[Array, "rows chains"]:
        """A layer's new bits; see `draw_layer`."""
        return draw_layer(stream, self.starts[layer], log_odds, leaving)

    def _product(self, layer: int, other: int, bits: Array) -> Array:
        matrix = self.weights[layer][other]
        inputs = bits.astype(matrix.dtype)
        if matrix.dtype == jnp.bfloat16:
            return jnp.matmul(matrix, inputs, preferred_element_type=np.float32).astype(float)
        if bits.shape[1] > 1 or not hardware().is_cpu:
            return jnp.matmul(matrix, inputs, precision="highest")
        # With one chain, a CPU runs a scalar loop if the product is fused, or if it is asked for
        # the precision that it gives anyway. It waits for memory, so both ways read one matrix.
        vector = unfused(inputs[:, 0])
        is_back = other > layer and other in self.weights
        operands = (vector, self.weights[other][layer]) if is_back else (matrix, vector)
        return unfused(jnp.matmul(*operands, precision="default"))[:, None]


def padded_size(n_nodes: int) -> int:
    return max(n_nodes + -n_nodes % DRAWS_PER_BLOCK, DRAWS_PER_BLOCK)


def split_layers(nodes: Shaped[Array, "nodes ..."], sizes: Sequence[int]) -> tuple[Array, ...]:
    """An array with a row for each node, as padded layers."""
    bounds = pairwise([0, *accumulate(sizes)])
    return tuple(pad_rows(nodes[start:end], padded_size(end - start)) for start, end in bounds)


def join_layers(layers: Sequence[Array], sizes: Sequence[int]) -> Shaped[Array, "nodes ..."]:
    parts = [layer[:size] for layer, size in zip(layers, sizes, strict=True)]
    return namespace(parts).concatenate(parts)


def dense_sweep_cost(sizes: Sequence[int]) -> float:
    return SWEEP_OVERHEAD + sum(sizes) + _WEIGHT_COST * sum(map(math.prod, pairwise(sizes)))

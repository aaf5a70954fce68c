"""Training steps for RBMs and DBMs with dense weights, as matrix products."""

from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax

from stoqjax.arrays import Array
from stoqjax.inference.mean_field import mean_field
from stoqjax.training.network import Network, States, log_mean_factor
from stoqjax.training.noise import Noise

MEAN_FIELD_SWEEPS = 6


@struct.dataclass
class Layers(Network):
    """Each layer is a group. After a sweep, the odd layers hold probabilities."""

    @staticmethod
    def parts(machine: Any) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
        *arrays, _ = jax.tree.leaves(machine)
        return tuple(arrays[: len(arrays) // 2]), tuple(arrays[len(arrays) // 2 :])

    @staticmethod
    def with_parts(machine: Any, weights: Any, biases: Any) -> Any:
        return jax.tree.unflatten(jax.tree.structure(machine), [*weights, *biases, machine.offset])

    def pull(self, values: States) -> States:
        weights = self.parts(self.parameters)[0]
        return tuple(_pull(weights, values, layer) for layer in range(len(values)))

    def pair_sums(self, left: States, right: States) -> tuple[Array, ...]:
        return tuple(_product(*pair, 0, 0) for pair in zip(left[:-1], right[1:], strict=True))

    def energy(self, states: States) -> Array:
        (weights, biases), deviations = self.parts(self.parameters), self.deviations(states)
        total = sum(values @ bias for values, bias in zip(deviations, biases, strict=True))
        for (lower, upper), matrix in zip(pairwise(deviations), weights, strict=True):
            total += (_product(lower, matrix, 1, 0) * upper).sum(axis=1)
        return -total

    def independent(self, clamped: bool) -> np.ndarray:
        layers = np.repeat(np.arange(len(self.means)), [len(means) for means in self.means])
        sides = [(layers % 2 == parity) & (layers >= clamped) for parity in (1, 0)]
        return max(sides, key=np.sum)

    def sweep(self, noise: Noise, states: States, count: int, beta: Array = None) -> States:
        means = [vector[None] for vector in self.means]
        weights = self.parts(self.parameters)[0]

        def field(layers: list[Array], layer: int) -> Array:
            value = _pull(weights, tuple(layers), layer) + self.biases[layer][None]
            return value if beta is None else beta[:, None] * value

        # The loop holds deviations alone, since XLA would draw twice to keep the bits as well.
        def one_sweep(index: Array, deviations: States) -> States:
            layers, source = list(deviations), noise.at(index)
            odd, even = range(1, len(layers), 2), range(0, len(layers), 2)
            for i in odd:
                layers[i] = source.at(i).bits(layers[i] + means[i]) - means[i]
            for i in even:
                layers[i] = source.at(i).bits_with_odds(field(layers, i)) - means[i]
                # Outside a loop, XLA would draw again for each use.
                layers[i] = lax.optimization_barrier(layers[i]) if count == 1 else layers[i]
            for i in odd:
                layers[i] = jax.nn.sigmoid(field(layers, i)) - means[i]
            return tuple(layers)

        first = self.deviations(states)
        last = one_sweep(0, first) if count == 1 else lax.fori_loop(0, count, one_sweep, first)
        return tuple(map(jnp.add, last, means))

    def infer(self, noise: Noise, visible: Array) -> States:
        if len(self.means) <= 2:
            return self.guess(visible)
        return visible, *mean_field(self.plain(), visible, MEAN_FIELD_SWEEPS, start=self.means[1:])

    def flip_odds(self, states: States, columns: Array) -> Array:
        weights, biases = self.parts(self.plain())
        bits = states[0][:, columns]
        odds = (1 - 2 * bits) * biases[0][columns][None]
        if not weights:
            return odds
        factors = log_mean_factor(
            states[1][:, None], weights[0][columns][None], bits[..., None] > 0
        )
        return odds + factors.sum(axis=2)


def _pull(weights: tuple[Array, ...], values: States, layer: int) -> Array:
    total = jnp.zeros_like(values[layer])
    if layer:
        total += _product(values[layer - 1], weights[layer - 1], 1, 0)
    if layer < len(weights):
        total += _product(values[layer + 1], weights[layer], 1, 1)
    return total


def _product(left: Array, right: Array, left_axis: int, right_axis: int) -> Array:
    return lax.dot_general(left, right, (((left_axis,), (right_axis,)), ((), ())))

"""What a training step needs from a machine, whatever its shape.

Parameters are centred (Melchior, Fischer and Wiskott, 2016): with `d = x - means`, the energy is
`-biases.d - sum weights d d`. That is the same distribution as a plain machine's, but its
gradient no longer couples the weights to the biases.
"""

from abc import ABC, abstractmethod
from itertools import accumulate
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from stoqjax.arrays import Array
from stoqjax.training.noise import Noise

# One array (rows, nodes) for each group of nodes. Nodes that share no edge may hold their
# conditional probabilities in place of bits, which gives the same statistics with less noise.
States = tuple[Array, ...]
# exp() of a larger weight would overflow float32.
_LARGEST_EXPONENT = 80.0


@struct.dataclass
class Network(ABC):
    """`parameters` has the type of the machine. `means` has one vector for each group."""

    parameters: Any
    means: tuple[Array, ...]

    @staticmethod
    @abstractmethod
    def parts(machine: Any) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
        """The weights, and the biases of each group."""

    @staticmethod
    @abstractmethod
    def with_parts(machine: Any, weights: Any, biases: Any) -> Any:
        """The inverse of `parts`."""

    @abstractmethod
    def pull(self, values: States) -> States:
        """For each node, the weighted sum of its neighbours' values."""

    @abstractmethod
    def pair_sums(self, left: States, right: States) -> tuple[Array, ...]:
        """For each weight, the sum over rows of `left` at one end times `right` at the other."""

    @abstractmethod
    def independent(self, clamped: bool) -> np.ndarray:
        """A mask of many nodes that share no edge; of hidden ones only if `clamped`."""

    @abstractmethod
    def sweep(self, noise: Noise, states: States, count: int, beta: Array = None) -> States:
        """`count` Gibbs sweeps, with an inverse temperature for each row if `beta` is given."""

    @abstractmethod
    def infer(self, noise: Noise, visible: Array) -> States:
        """States that approximate the posterior of each row."""

    @abstractmethod
    def flip_odds(self, states: States, columns: Array) -> Array:
        """The log-odds of flipping each of the visible `columns`, with the hidden nodes summed.

        They are exact if hidden nodes share no edge and `states` hold their posterior means.
        """

    @classmethod
    def centre(cls, machine: Any, means: tuple[Array, ...]) -> Self:
        return cls(cls(machine, means)._shifted(1), means)

    def plain(self) -> Any:
        """The machine itself, up to a constant in the energy."""
        return self._shifted(-1)

    def _shifted(self, sign: int) -> Any:
        weights, biases = self.parts(self.parameters)
        shifts = self.pull(tuple(means[None] for means in self.means))
        biases = tuple(bias + sign * shift[0] for bias, shift in zip(biases, shifts, strict=True))
        return self.with_parts(self.parameters, weights, biases)

    @property
    def biases(self) -> tuple[Array, ...]:
        return self.parts(self.parameters)[1]

    def split(self, nodes: Array) -> States:
        """An array with all nodes on its last axis, as groups."""
        ends = [0, *accumulate(map(len, self.means))]
        return tuple(nodes[..., ends[group] : ends[group + 1]] for group in range(len(self.means)))

    def around(self, visible: Array, hidden: States) -> States:
        """Rows of visible bits, each with the hidden nodes of the vectors `hidden`."""
        rest = [jnp.broadcast_to(group, (len(visible), len(group))) for group in hidden]
        return jnp.concatenate([visible, rest[0][:, visible.shape[1] :]], axis=1), *rest[1:]

    def deviations(self, states: States) -> States:
        return tuple(group - means[None] for group, means in zip(states, self.means, strict=True))

    def fields(self, states: States) -> States:
        """Each node's log-odds, given all the others."""
        pulls = self.pull(self.deviations(states))
        return tuple(pull + bias[None] for pull, bias in zip(pulls, self.biases, strict=True))

    def energy(self, states: States) -> Array:
        deviations = self.deviations(states)
        terms = zip(deviations, self.biases, self.pull(deviations), strict=True)
        return -sum((value * (bias[None] + pull / 2)).sum(axis=1) for value, bias, pull in terms)

    def guess(self, visible: Array) -> States:
        """One pass up from the visible nodes: the posterior, if hidden nodes share no edge."""
        states = self.around(visible, self.means)
        hidden = self.split(np.arange(self.parameters.n_nodes) >= visible.shape[1])
        return select(hidden, tuple(map(jax.nn.sigmoid, self.fields(states))), states)

    def statistics(self, states: States, shares: Array) -> Any:
        """The gradient of `-sum shares * energy(states)`, in the shape of the parameters."""
        deviations = self.deviations(states)
        weighted = tuple(shares[:, None] * group for group in deviations)
        zeros = jax.tree.map(jnp.zeros_like, self.parameters)
        sums = tuple(group.sum(axis=0) for group in weighted)
        return self.with_parts(zeros, self.pair_sums(weighted, deviations), sums)

    def marginal(self, states: States, summed: np.ndarray) -> tuple[Array, States]:
        """Log-weights with the independent nodes `summed` out, and states with their means."""
        masks = self.split(summed)
        centres = tuple(
            jnp.broadcast_to(means, group.shape)
            for means, group in zip(self.means, states, strict=True)
        )
        rest = select(masks, centres, states)
        fields, log_weights = self.fields(rest), -self.energy(rest)
        for mask, field, means in zip(masks, fields, centres, strict=True):
            if mask.any():
                log_weights += (mask[None] * (softplus(field) - means * field)).sum(axis=1)
        return log_weights, select(masks, tuple(map(jax.nn.sigmoid, fields)), states)


def select(masks: tuple[np.ndarray, ...], chosen: States, others: States) -> States:
    """`chosen` where the mask is set. A group that is not needed is never computed."""
    return tuple(
        one if mask.all() else jnp.where(mask[None], one, other) if mask.any() else other
        for mask, one, other in zip(masks, chosen, others, strict=True)
    )


def draw(noise: Noise, states: States) -> States:
    """Bits in place of any probabilities."""
    return tuple(noise.at(index).bits(group) for index, group in enumerate(states))


def softplus(values: Array) -> Array:
    """To within 1e-7, and several times quicker on a CPU than the form that uses `log1p`."""
    return jnp.maximum(values, 0) + jnp.log(1 + jnp.exp(-jnp.abs(values)))


def log_mean_factor(chances: Array, weights: Array, is_set: Array) -> Array:
    """log E[exp(+-weights * bit)] for bits with these chances; the sign is minus where `is_set`."""
    weights = jnp.clip(weights, -_LARGEST_EXPONENT, _LARGEST_EXPONENT)
    return jnp.log(1 - chances + chances * jnp.where(is_set, jnp.exp(-weights), jnp.exp(weights)))

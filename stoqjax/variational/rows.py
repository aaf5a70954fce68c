"""States of a layered wavefunction with their weights and local energies: sampled, or all of them.

Given the even layers, the odd ones are independent units and are summed in closed form. Sampling
keeps two copies of the deeper even layers, one for the bra and one for the ket.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from stoqjax.arrays import Array
from stoqjax.machines.finite import FORBIDDEN
from stoqjax.machines.spin_layers import Layers
from stoqjax.quantum.local_energy import Amplitude, LocalEnergy, column_sums
from stoqjax.runtime.random import Stream
from stoqjax.sampling.kernels import collapsed
from stoqjax.sampling.kernels.collapsed import Collapsed, Spins, log_cosh_sums
from stoqjax.variational.ansatz import Ansatz


class Rows(NamedTuple):
    """`shares` sum to 1. Derivatives are given as a `jacobian`, or by the `means` of each layer."""

    shares: Float[Array, " rows"]
    energies: Float[Array, " rows"]
    means: Sequence[Float[Array, "rows nodes"]] = ()
    jacobian: Float[Array, "rows parameters"] | None = None


def joined(layers: Layers) -> Collapsed:
    """The even layers take the place of an RBM's visible nodes, and the odd ones of its units."""
    weights, biases = layers

    def block(odd: int, even: int) -> Array:
        if abs(odd - even) > 1:
            return jnp.zeros((len(biases[odd]), len(biases[even])))
        return weights[even].T if even < odd else weights[odd]

    evens, odds = range(0, len(biases), 2), range(1, len(biases), 2)
    matrix = jnp.block([[block(odd, even) for even in evens] for odd in odds])
    return Collapsed(jnp.concatenate(biases[::2]), matrix, jnp.concatenate(biases[1::2]))


def sweep(layers: Layers, stream: Stream, spins: Spins, keeps_count: bool) -> Spins:
    """Of the squared machine. Without deeper even layers, one copy is both bra and ket."""
    n_sites = len(layers[1][0])
    return collapsed.sweep(joined(layers), stream, spins, n_sites, keeps_count, 2 / len(spins))


def sampled_rows(layers: Layers, local: LocalEnergy, spins: Spins) -> Rows:
    """One copy gives the energy and the other the derivatives, so their noises are independent."""
    biases, weights, unit_biases = joined(layers)
    energies = local(Amplitude(biases, None, weights, unit_biases), spins[0])
    return Rows(jnp.full(len(energies), 1 / len(energies)), energies, _means(layers, spins[-1]))


def all_rows(ansatz: Ansatz, layers: Layers, local: LocalEnergy) -> Rows:
    """Every visible state, with the hidden nodes contracted: the odd layers, then the even."""
    state, n_sites = joined(layers), ansatz.sizes[0]
    shifts = jnp.arange(len(state.biases))[::-1, None]
    evens = (2 * (jnp.arange(1 << len(shifts))[None] >> shifts & 1) - 1).astype(float)
    joint = state.biases @ evens + log_cosh_sums(state.fields(evens[None]))
    joint = joint.reshape(1 << n_sites, -1)
    logs, means = jax.nn.logsumexp(joint, axis=1), _means(layers, evens)

    spins = evens[:n_sites, :: joint.shape[1]]
    diagonal, moves = local.rates(Amplitude(jnp.zeros(n_sites)), spins)
    masks = [(1 << (n_sites - 1 - terms.flipped)).sum(axis=0) for terms in local.moves]
    others = jnp.concatenate([np.zeros(0, np.int32), *masks])[:, None] ^ jnp.arange(len(logs))[None]
    if ansatz.ones is not None:
        logs = jnp.where(column_sums(spins) == 2 * ansatz.ones - n_sites, logs, -FORBIDDEN)
    # States too light to matter may have ratios that overflow.
    ratios = jnp.exp(jnp.minimum(logs[others] - logs[None], 30))
    rows = jax.nn.softmax(2 * logs), diagonal - column_sums(moves * ratios)
    if joint.shape[1] == 1:
        return Rows(*rows, means)
    slopes = ansatz.jacobian(means).reshape(*joint.shape, -1)
    return Rows(*rows, jacobian=jnp.einsum("xz,xzp->xp", jax.nn.softmax(joint, axis=1), slopes))


def _means(layers: Layers, evens: Array) -> list[Array]:
    state, sizes = joined(layers), [len(bias) for bias in layers[1]]
    odds = jnp.tanh(state.fields(evens[None])[0])
    parts = [
        jnp.split(nodes.T, list(accumulate(sizes[parity::2]))[:-1], axis=1)
        for parity, nodes in enumerate([evens, odds])
    ]
    return [parts[layer % 2][layer // 2] for layer in range(len(sizes))]

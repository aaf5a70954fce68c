"""States of a layered wavefunction with their weights and local energies: sampled, or all of them.

Given the even layers, the odd ones are independent units and are summed in closed form. Sampling
keeps two copies of the deeper even layers, one for the bra and one for the ket.
"""

from itertools import accumulate
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from stoqjax.arrays import Array
from stoqjax.machines.finite import FORBIDDEN
from stoqjax.quantum.local_energy import Amplitude, LocalEnergy, column_sums
from stoqjax.runtime.ops import column, working_precision
from stoqjax.runtime.random import Stream
from stoqjax.variational.ansatz import Ansatz, Layers


class Rows(NamedTuple):
    """`shares` sum to 1. Derivatives are given as a `jacobian`, or by the `means` of each layer."""

    shares: Array
    energies: Array
    means: list[Array] | None = None
    jacobian: Array | None = None


def amplitude(layers: Layers) -> Amplitude:
    """The even layers, joined, take the place of the sites."""
    weights, biases = layers

    def block(odd: int, even: int) -> Array:
        if abs(odd - even) > 1:
            return jnp.zeros((len(biases[odd]), len(biases[even])))
        return weights[even].T if even < odd else weights[odd]

    evens, odds = range(0, len(biases), 2), range(1, len(biases), 2)
    matrix = jnp.block([[block(odd, even) for even in evens] for odd in odds])
    return Amplitude(jnp.concatenate(biases[::2]), None, matrix, jnp.concatenate(biases[1::2]))


def sweep(layers: Layers, stream: Stream, spins: Array, keeps_count: bool) -> Array:
    """Heat-bath moves on the squared machine, for `spins` of shape (copies, even nodes, chains).

    The units stay summed, since the best states tie some of them to one site, which would freeze
    block Gibbs. With `keeps_count`, each site tries to swap with two others.
    """
    state, n_sites, (copies, n_even, _) = amplitude(layers), len(layers[1][0]), spins.shape
    tries, deep = n_sites * (1 + keeps_count), np.arange(n_sites, n_even)
    nodes = np.concatenate([np.arange(tries) % n_sites, deep, deep]).astype(np.uint32)
    # A site flips in every copy, and a deeper node in one.
    masks = np.repeat([[1.0, 1], [1, 0], [0, 1]], [tries, len(deep), len(deep)], axis=0)[:, :copies]
    numbers = stream.uniform(column(np.int32(0), len(nodes)))
    odds = jnp.log(numbers / (1 - numbers))
    draws = stream.fork(0).uniform(column(np.int32(0), len(nodes)))[:, 0]
    partners = (draws * n_sites).astype(np.uint32)

    def move(carry: tuple[Array, Array, Array], step: tuple) -> tuple[tuple, None]:
        (spins, fields, logs), (node, mask, threshold, partner) = carry, step
        changes = [(node, -2 * mask[:, None] * spins[:, node])]
        if keeps_count:
            own = jnp.where(node < n_sites, spins[:, partner] - spins[:, node], changes[0][1])
            changes = [(node, own), (partner, -own * (node < n_sites))]
        tried = fields + sum(state.weights[None, :, at, None] * d[:, None] for at, d in changes)
        gained = _log_cosh_sums(tried)
        gain = gained - logs + sum(state.biases[at] * change for at, change in changes)
        accepted = (2 * gain.mean(axis=0) > threshold)[None]
        for at, change in changes:
            spins = jax.lax.dynamic_update_index_in_dim(
                spins, spins[:, at] + accepted * change, at, axis=1
            )
        fields = jnp.where(accepted[None], tried, fields)
        return (spins, fields, jnp.where(accepted, gained, logs)), None

    fields = _fields(state, spins)
    steps = nodes, working_precision(masks), odds, partners
    return jax.lax.scan(move, (spins, fields, _log_cosh_sums(fields)), steps)[0][0]


def sampled_rows(layers: Layers, local: LocalEnergy, spins: Array) -> Rows:
    """One copy gives the energy and the other the derivatives, so their noises are independent."""
    energies = local(amplitude(layers), spins[0])
    return Rows(jnp.full(len(energies), 1 / len(energies)), energies, _means(layers, spins[-1]))


def all_rows(ansatz: Ansatz, layers: Layers, local: LocalEnergy) -> Rows:
    """Every visible state, with the hidden nodes contracted: the odd layers, then the even."""
    state, n_sites = amplitude(layers), ansatz.sizes[0]
    shifts = jnp.arange(len(state.biases))[::-1, None]
    evens = (2 * (jnp.arange(1 << len(shifts))[None] >> shifts & 1) - 1).astype(float)
    joint = (state.biases @ evens + _log_cosh_sums(_fields(state, evens[None]))[0]).reshape(
        1 << n_sites, -1
    )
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


def _fields(state: Amplitude, spins: Array) -> Array:
    return state.unit_biases[None, :, None] + state.weights[None] @ spins


def _log_cosh_sums(fields: Array) -> Array:
    """Of (copies, units, chains), less a constant."""
    terms = jnp.abs(fields) + jnp.log(0.5 + 0.5 * jnp.exp(-2 * jnp.abs(fields)))
    return jnp.stack([column_sums(copy) for copy in terms])


def _means(layers: Layers, evens: Array) -> list[Array]:
    state, sizes = amplitude(layers), [len(bias) for bias in layers[1]]
    odds = jnp.tanh(_fields(state, evens[None])[0])
    parts = [
        jnp.split(joined.T, list(accumulate(sizes[parity::2]))[:-1], axis=1)
        for parity, joined in enumerate([evens, odds])
    ]
    return [parts[layer % 2][layer // 2] for layer in range(len(sizes))]

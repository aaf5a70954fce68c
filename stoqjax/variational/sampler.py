"""Heat-bath flips and swaps of spins, on the square of a layered wavefunction.

The odd layers stay summed, since the best states tie some of their units to one site, which would
freeze block Gibbs. So each move needs a sum over all units, and depends on the move before it.

An accelerator prefetches: one pass weighs all 2**k outcomes of the next k moves, which are then
decided in order from that table. The chain is the same for every k.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from stoqjax.arrays import Array, bit_table
from stoqjax.machines.spin_layers import Layers
from stoqjax.runtime.hardware import hardware
from stoqjax.runtime.ops import pad_rows, working_precision
from stoqjax.runtime.random import Stream
from stoqjax.variational.rows import Joined, Spins, joined, log_cosh_sums

# Random pairings of the sites in one sweep of swaps.
_PAIRINGS = 4
# The launches of one pass take about as long as this many tiles of values.
_TILES_PER_PASS = 16
_MOST_PREFETCHED = 6

_Fields = Float[Array, "copies units chains"]


def sweep(layers: Layers, stream: Stream, spins: Spins, keeps_count: bool) -> Spins:
    """A flip of every node or, with `keeps_count`, swaps in place of the sites' flips."""
    state, n_sites, (copies, n_even, _) = joined(layers), len(layers[1][0]), spins.shape
    fields, flipped = state.fields(spins), 0 if keeps_count else n_sites
    if keeps_count:
        sites, fields = _swap_sites(state, stream.fork(0), spins[0, :n_sites], fields)
        spins = jnp.asarray(spins).at[:, :n_sites].set(sites[None])

    # A site flips in every copy at once, and a deeper node in one copy at a time.
    deep = np.arange(n_sites, n_even)
    nodes = np.concatenate([np.arange(flipped), *[deep] * copies])
    if not len(nodes):
        return spins
    moved = np.repeat([np.ones(copies), *np.eye(copies)], [flipped, *[len(deep)] * copies], axis=0)
    changes = -2 * working_precision(moved)[:, :, None] * spins[:, nodes].swapaxes(0, 1)
    pulls, biases = state.weights.T[nodes], state.biases[nodes]
    accepted = _heat_bath(stream.fork(1), fields, pulls, biases, changes)[1]
    of_sites = jnp.tile(accepted[:flipped], (copies, 1, 1))
    of_deep = accepted[flipped:].reshape(copies, len(deep), spins.shape[2])
    kept = jnp.zeros((copies, n_sites - flipped, spins.shape[2]), bool)
    return jnp.where(jnp.concatenate([of_sites, kept, of_deep], axis=1), -spins, spins)


def prefetched_moves(values: int) -> int:
    """The moves to decide in one pass, where weighing one outcome takes so many values."""
    if hardware().is_cpu:
        return 1
    overhead = _TILES_PER_PASS * hardware().tile
    return min(range(1, _MOST_PREFETCHED + 1), key=lambda k: (overhead + (2**k - 1) * values) / k)


def _swap_sites(
    state: Joined, stream: Stream, sites: Float[Array, "sites chains"], fields: _Fields
) -> tuple[Float[Array, "sites chains"], _Fields]:
    """All chains share the pairings, so that a move reads one column of the weights."""
    half, shared = len(sites) // 2, stream._replace(chains=np.arange(_PAIRINGS, dtype=np.uint32))
    orders = jnp.argsort(shared.words(len(sites))[0].T, axis=1)

    def swap_pairs(carry: tuple[Array, _Fields], pairing: tuple[Array, ...]) -> tuple[tuple, None]:
        (sites, fields), (number, order, ranks) = carry, pairing
        first, second, left_out = jnp.split(sites[order], [half, 2 * half])
        pulls, biases = (
            part[order[:half]] - part[order[half : 2 * half]]
            for part in (state.weights.T, state.biases)
        )
        changes = jnp.repeat((second - first)[:, None], len(fields), axis=1)
        fields, swapped = _heat_bath(stream.fork(number), fields, pulls, biases, changes)
        parts = jnp.where(swapped, second, first), jnp.where(swapped, first, second), left_out
        return (jnp.concatenate(parts)[ranks], fields), None

    pairings = np.arange(_PAIRINGS, dtype=np.uint32), orders, jnp.argsort(orders, axis=1)
    return jax.lax.scan(swap_pairs, (sites, fields), pairings)[0]


def _heat_bath(
    stream: Stream,
    fields: _Fields,
    pulls: Float[Array, "moves units"],
    biases: Float[Array, " moves"],
    changes: Float[Array, "moves copies chains"],
) -> tuple[_Fields, Bool[Array, "moves chains"]]:
    """Moves of disjoint spins in turn: the fields after them, and which were accepted.

    Move m adds `changes[m]` times its `pulls` to the fields, and times its bias to `log psi`.
    """
    n_moves, copies, chains = changes.shape
    size = min(prefetched_moves(fields.size), n_moves)
    passes = -(-n_moves // size)
    size = -(-n_moves // passes)
    numbers = stream.uniform(n_moves)
    # The weight is the product of a bra and a ket, which are one copy if there is no other.
    odds = copies / 2 * jnp.log(numbers / (1 - numbers))
    thresholds = odds - biases[:, None] * changes.sum(axis=1)
    outcomes = working_precision(bit_table(size)[1:].T)

    def decide(carry: tuple[_Fields, Array], moves: list[Array]) -> tuple[tuple, Array]:
        (fields, now), (pulls, changes, thresholds) = carry, moves
        shifts = [pulls[k][None, :, None] * changes[k][:, None] for k in range(size)]
        tried = fields[:, :, None] + sum(
            shift[:, :, None] * is_made[None, None, :, None]
            for shift, is_made in zip(shifts, outcomes, strict=True)
        )
        table, accepted = [now, *log_cosh_sums(tried)], []
        for threshold in thresholds:
            stays, goes = table[: len(table) // 2], table[len(table) // 2 :]
            accepted.append(goes[0] - stays[0] > threshold)
            table = [jnp.where(accepted[-1], *pair) for pair in zip(goes, stays, strict=True)]
        for shift, is_made in zip(shifts, accepted, strict=True):
            fields = fields + shift * is_made[None, None]
        return (fields, table[0]), jnp.stack(accepted)

    moves = [
        pad_rows(jnp.asarray(part), passes * size).reshape(passes, size, *part.shape[1:])
        for part in (pulls, changes, thresholds)
    ]
    (fields, _), accepted = jax.lax.scan(decide, (fields, log_cosh_sums(fields)), moves)
    return fields, accepted.reshape(-1, chains)[:n_moves]

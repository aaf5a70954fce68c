"""Heat-bath flips and swaps of an RBM's visible spins, with its hidden units summed.

Units that are tied to single sites would freeze block Gibbs. With them summed, each move needs a
pass over all units, and depends on the move before it. So an accelerator prefetches: one pass
weighs all 2**k outcomes of the next k moves, which are then decided in order from that table. The
chain is the same for every k.
"""

from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Bool, Float

from stoqjax.arrays import Array, Scalar, bit_table, namespace
from stoqjax.quantum.local_energy import column_sums
from stoqjax.runtime.hardware import Hardware, hardware
from stoqjax.runtime.ops import pad_rows, working_precision
from stoqjax.runtime.random import Stream
from stoqjax.sampling.kernels.protocol import Betas, Bits, Info

# Random pairings of the sites in one sweep of swaps.
_PAIRINGS = 4
# The launches of one pass take about as long as this many tiles of values.
_TILES_PER_PASS = 16
_MOST_PREFETCHED = 6

# Copies share their first nodes, the sites, and a chain's weight is the product of theirs.
Spins: TypeAlias = Float[Array, "copies nodes chains"]
_Fields = Float[Array, "copies units chains"]


class Collapsed(NamedTuple):
    """`log weight = biases.s + sum log cosh(unit_biases + weights s)`."""

    biases: Float[Array, " nodes"]
    weights: Float[Array, "units nodes"]
    unit_biases: Float[Array, " units"]

    def fields(self, spins: Spins) -> _Fields:
        pulls = jnp.matmul(self.weights[None], spins, precision="highest")
        return self.unit_biases[None, :, None] + pulls


@struct.dataclass
class Swaps:
    """The kernel of an RBM whose first `n_sites` nodes hold so many `ones`."""

    machine: Collapsed
    ones: Scalar
    n_sites: int = struct.field(pytree_node=False)

    def init(self, bits: Bits) -> Bits:
        """Chains with another count have their first ones, or zeros, flipped."""
        xp, sites = namespace(self, bits), bits[: self.n_sites]
        excess = (sites.sum(axis=0) - xp.asarray(self.ones))[None]
        is_spare = xp.where(sites == 1, sites.cumsum(0) <= excess, (sites - 1).cumsum(0) >= excess)
        return xp.concatenate([sites ^ is_spare, bits[self.n_sites :]])

    def step(self, stream: Stream, bits: Bits, beta: Betas) -> tuple[Bits, Info]:
        spins = 2 * bits[None, : len(self.machine.biases)].astype(float) - 1
        spins = sweep(self.machine, stream.fork(0), spins, self.n_sites, True, beta=beta)
        units = stream.fork(1).bernoulli(2 * beta[None] * self.machine.fields(spins)[0])
        return jnp.concatenate([(spins[0] > 0).astype(np.int8), units]), {}

    def bits(self, bits: Bits) -> Bits:
        return bits

    def cost(self, hardware: Hardware) -> float:
        return self.machine.weights.size * _PAIRINGS / 2


def sweep(
    machine: Collapsed,
    stream: Stream,
    spins: Spins,
    n_sites: int,
    keeps_count: bool,
    power: float = 1.0,
    beta: Betas | None = None,
) -> Spins:
    """A flip of every node or, with `keeps_count`, swaps in place of the sites' flips.

    `beta` scales the machine before its units are summed, and the weight is raised to `power`.
    """
    copies, n_nodes, chains = spins.shape
    bath = _HeatBath(power, jnp.ones(chains) if beta is None else beta)
    fields, flipped = bath.beta[None, None] * machine.fields(spins), 0 if keeps_count else n_sites
    if keeps_count and n_sites > 1:
        sites, fields = _swap_sites(machine, bath, stream.fork(0), spins[0, :n_sites], fields)
        spins = jnp.concatenate([jnp.tile(sites, (copies, 1, 1)), spins[:, n_sites:]], axis=1)

    # A site flips in every copy at once, and another node in one copy at a time.
    others = np.arange(n_sites, n_nodes)
    nodes = np.concatenate([np.arange(flipped), *[others] * copies])
    if not len(nodes):
        return spins
    moved = np.repeat([np.ones(copies), *np.eye(copies)], [flipped, *[len(others)] * copies], 0)
    changes = -2 * working_precision(moved)[:, :, None] * spins[:, nodes].swapaxes(0, 1)
    pulls, biases = machine.weights.T[nodes], machine.biases[nodes]
    accepted = _try_moves(bath, stream.fork(1), fields, pulls, biases, changes)[1]
    of_sites = jnp.tile(accepted[:flipped], (copies, 1, 1))
    of_others = accepted[flipped:].reshape(copies, len(others), chains)
    kept = jnp.zeros((copies, n_sites - flipped, chains), bool)
    return jnp.where(jnp.concatenate([of_sites, kept, of_others], axis=1), -spins, spins)


def log_cosh_sums(fields: Float[Array, "copies units *rest"]) -> Float[Array, "*rest"]:
    """Over copies and units."""
    terms = jnp.abs(fields) + jnp.log(0.5 + 0.5 * jnp.exp(-2 * jnp.abs(fields)))
    return column_sums(terms.reshape(-1, *fields.shape[2:]))


def prefetched_moves(values: int) -> int:
    """The moves to decide in one pass, where weighing one outcome takes so many values."""
    if hardware().is_cpu:
        return 1
    overhead = _TILES_PER_PASS * hardware().tile
    return min(range(1, _MOST_PREFETCHED + 1), key=lambda k: (overhead + (2**k - 1) * values) / k)


class _HeatBath(NamedTuple):
    power: float
    beta: Betas


def _swap_sites(
    machine: Collapsed,
    bath: _HeatBath,
    stream: Stream,
    sites: Float[Array, "sites chains"],
    fields: _Fields,
) -> tuple[Float[Array, "sites chains"], _Fields]:
    """All chains share the pairings, so that a move reads one column of the weights."""
    half, shared = len(sites) // 2, stream._replace(chains=np.arange(_PAIRINGS, dtype=np.uint32))
    orders = jnp.argsort(shared.words(len(sites))[0].T, axis=1)

    def swap_pairs(carry: tuple[Array, _Fields], pairing: tuple[Array, ...]) -> tuple[tuple, None]:
        (sites, fields), (number, order, ranks) = carry, pairing
        first, second, left_out = jnp.split(sites[order], [half, 2 * half])
        pulls, biases = (
            part[order[:half]] - part[order[half : 2 * half]]
            for part in (machine.weights.T, machine.biases)
        )
        changes = jnp.repeat((second - first)[:, None], len(fields), axis=1)
        fields, swapped = _try_moves(bath, stream.fork(number), fields, pulls, biases, changes)
        parts = jnp.where(swapped, second, first), jnp.where(swapped, first, second), left_out
        return (jnp.concatenate(parts)[ranks], fields), None

    pairings = np.arange(_PAIRINGS, dtype=np.uint32), orders, jnp.argsort(orders, axis=1)
    return jax.lax.scan(swap_pairs, (sites, fields), pairings)[0]


def _try_moves(
    bath: _HeatBath,
    stream: Stream,
    fields: _Fields,
    pulls: Float[Array, "moves units"],
    biases: Float[Array, " moves"],
    changes: Float[Array, "moves copies chains"],
) -> tuple[_Fields, Bool[Array, "moves chains"]]:
    """Moves of disjoint spins in turn: the fields after them, and which were accepted.

    Move m adds `changes[m]` times its `pulls` to the fields, and times its bias to the log-weight.
    """
    n_moves, _, chains = changes.shape
    size = min(prefetched_moves(fields.size), n_moves)
    passes = -(-n_moves // size)
    size = -(-n_moves // passes)
    numbers, changes = stream.uniform(n_moves), bath.beta[None, None] * changes
    odds = jnp.log(numbers / (1 - numbers)) / bath.power
    thresholds = odds - biases[:, None] * changes.sum(axis=1)
    outcomes = working_precision(bit_table(size)[1:].T)

    def decide(carry: tuple[_Fields, Array], moves: list[jax.Array]) -> tuple[tuple, jax.Array]:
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
            fields = fields + shift * is_made[None, None].astype(shift.dtype)
        return (fields, table[0]), jnp.stack(accepted)

    moves = [
        pad_rows(jnp.asarray(part), passes * size).reshape(passes, size, *part.shape[1:])
        for part in (pulls, changes, thresholds)
    ]
    (fields, _), accepted = jax.lax.scan(decide, (fields, log_cosh_sums(fields)), moves)
    return fields, accepted.reshape(-1, chains)[:n_moves]

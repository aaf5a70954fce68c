"""Totals that stay on the card for many sweeps, with a row for each bin or shot."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Float, Int, Int8

from stoqjax.arrays import Array
from stoqjax.qmc.world_lines.device.rows import pick, search
from stoqjax.qmc.world_lines.device.sweep import State
from stoqjax.qmc.world_lines.estimators import Estimators, Snapshots
from stoqjax.runtime.ops import column, get, put_rows


class Sums(NamedTuple):
    """Of differences from the first draw, and of their squares, each with what rounding added."""

    lacks: Int[Array, " chains"]
    is_begun: Int8[Array, " chains"]
    origin: Float[Array, "quantities chains"]
    sums: Float[Array, "rows 2 2 quantities chains"]

    def moments(self, size: int) -> Float[np.ndarray, "2 rows quantities chains"]:
        """The means and variances of rows of `size` draws."""
        sums = np.asarray(self.sums, float)
        with np.errstate(all="ignore"):  # The caller names what is not finite.
            shift, squares = (sums[:, 0] - sums[:, 1]).swapaxes(0, 1) / size
            return np.stack([self.origin[None] + shift, np.maximum(squares - shift * shift, 0)])


@struct.dataclass
class Binning:
    """Quantities are in `units`, and the energy and the noises are left as the sweep's counts.

    Kinks of `n_groups` are counted between the two `ticks`, which lie a time of `window` apart.
    The `n_moments` of the energy are left as zeros.
    """

    estimators: Estimators
    units: Float[Array, " quantities"]
    ticks: Int[Array, " 2"]
    window: Float[Array, ""]
    n_moments: int = struct.field(pytree_node=False)
    n_groups: int = struct.field(pytree_node=False)
    n_rows: int = struct.field(pytree_node=False)

    def init(self, state: State) -> Sums:
        origin = np.zeros((len(self.units), len(state.lacks)))
        sums = np.zeros((self.n_rows, 2, 2, *origin.shape))
        return Sums(state.lacks, np.zeros(len(state.lacks), np.int8), origin, sums)

    def update(self, totals: Sums, state: State) -> Sums:
        record, units = state.record, self.units[:, None]
        means, variances = self.estimators(self._snapshots(state), self.window, record.turns)
        origin = jnp.where(totals.is_begun[None] == 1, totals.origin, means / units)
        shift = means / units - origin
        # Kahan's summation.
        old, excess = get(totals.sums, record.row[0])
        added = jnp.stack([shift, shift * shift + variances / units / units]) - excess
        new = old + added
        sums = put_rows(totals.sums, record.row[0], jnp.stack([new, new - old - added])[None])
        return Sums(state.lacks, jnp.ones_like(totals.is_begun), origin, sums)

    def _snapshots(self, state: State) -> Snapshots:
        record, times, groups = state.record, state.paths.times.T, state.paths.groups.T
        n_chains, counts = len(times), record.counts.astype(self.units.dtype)
        is_inside = (self.ticks[0] <= times) & (times < self.ticks[1])
        size = n_chains * self.n_groups
        places = jnp.where(is_inside, groups + self.n_groups * column(0, n_chains), size)
        kinks = jax.ops.segment_sum(jnp.ones(places.size, np.int32), places.ravel(), size)
        return Snapshots(
            record.bits.T,
            _labels(record.clusters.T),
            counts[0],
            counts[1:].T,
            kinks.reshape(n_chains, -1),
            np.empty((n_chains, 0)),
            jnp.pad(record.raw, ((self.n_moments, 0), (0, 0))).T,
        )


class Bits(NamedTuple):
    lacks: Int[Array, " chains"]
    bits: Int8[Array, "rows sites chains"]


@struct.dataclass
class Shots:
    """The bits of the first slice."""

    n_rows: int = struct.field(pytree_node=False)

    def init(self, state: State) -> Bits:
        return Bits(state.lacks, np.tile(state.record.bits[:, 0], (self.n_rows, 1, 1)))

    def update(self, totals: Bits, state: State) -> Bits:
        record = state.record
        return Bits(state.lacks, put_rows(totals.bits, record.row[0], record.bits[None, :, 0]))


def _labels(clusters: Int[Array, "chains slices sites"]) -> Int[jax.Array, "chains slices sites"]:
    """A cluster's last place among the sorted ones of its slice, or the number of sites."""
    n_sites, last = clusters.shape[2], clusters.shape[2] - 1
    rows = jnp.reshape(clusters, (-1, n_sites))
    ranked, first = jnp.sort(rows, axis=1, stable=False), jnp.zeros_like(rows)
    places = search(lambda at: pick(ranked, at) <= rows[None], first, first + last, last)
    return jnp.where(rows < 0, n_sites, places).reshape(clusters.shape)

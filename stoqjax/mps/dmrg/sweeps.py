"""Sweeps of two-site updates: which sectors exist, which states are kept, and where they lie."""

from functools import lru_cache
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from stoqjax.arrays import Array
from stoqjax.mps.dmrg import blocks
from stoqjax.mps.dmrg.blocks import Lookup, Side
from stoqjax.mps.operators import MPO
from stoqjax.mps.states import MPS
from stoqjax.mps.symmetries import Symmetry
from stoqjax.runtime.hardware import hardware

# With smaller bonds the host is done before a card's programs are compiled.
FEWEST_CARD_STATES = 192
_CARD_SIZES, _CARD_SECTORS = 32, 2
# The least weights that a density matrix, and singular values, can tell from rounding.
_COARSE, _FINE = 1e-15, 1e-30

Charges = tuple[int, ...]


class Chain(NamedTuple):
    """A left-canonical state, in the order of the sites or `is_mirrored`.

    `charges[k]` lists the sectors of the first k sites. A tensor's sector is that of its columns,
    and its rows are the site's bit and then the states of the sector which that bit leaves.
    """

    charges: list[Charges]
    tensors: list[Float[np.ndarray, "sectors rows columns"]]
    is_mirrored: bool

    @property
    def total(self) -> int:
        return self.charges[-1][0]

    def dense(self, sites: np.ndarray, symmetry: Symmetry) -> MPS:
        tensors, is_before = [], np.ones((1, 1), bool)
        for before, after, tensor in zip(
            self.charges, self.charges[1:], self.tensors, strict=False
        ):
            parents = _lookup(before, after, (0, 1), symmetry.modulus, len(after))
            halves = tensor.reshape(len(after), 2, -1, tensor.shape[2]).swapaxes(0, 1)
            full = np.zeros((*is_before.shape, 2, len(after), tensor.shape[2]))
            where = parents.places, slice(None), np.arange(2)[:, None], np.arange(len(after))
            full[where] = halves * parents.present
            full, is_before = full[is_before], np.abs(tensor).sum(axis=1) > 0
            tensors.append((symmetry.basis @ full[:, :, is_before]).T.copy())
        return MPS(sites if self.is_mirrored else sites[::-1], tensors[::-1])


class Sweep(NamedTuple):
    """The energy after a sweep, and sums over its cuts.

    `loss` is the energy that truncation cost, and `moved` the squared change of the state. `gap` is
    the least that any cut saw. `work` is in node updates.
    """

    energy: float
    discarded: float
    loss: float
    moved: float
    gap: float
    work: float


class _Block(NamedTuple):
    """The first sites of a chain. `tensor` is the last one's, and `shift` a part of the energy."""

    charges: Charges
    tensor: Array
    operators: Array
    shift: float


def update_work(channels: float, sectors: float, size: float) -> float:
    """Node updates that take as long as a two-site update, with blocks of this size and a site."""
    return 3e5 + sectors * size**2 * (100 + 12 * channels + size * (0.4 + 0.15 * channels))


def sweep(operators: tuple[MPO, MPO], chain: Chain, bond: int, floor: float) -> tuple[Chain, Sweep]:
    """Improve a chain from its last site to its first, keeping at most `bond` states at each cut.

    `operators` are the Hamiltonian and its mirror image. Each update is as precise as truncation
    lets it be, but aims at no squared error below `floor`.
    """
    mpo, other = operators[not chain.is_mirrored], operators[chain.is_mirrored]
    frame, total, modulus = _Frame(mpo, chain, bond), chain.total, mpo.symmetry.modulus
    old = _blocks(other, chain, frame)
    new, dropped, rows = old[:1], 0.0, []
    last = _resized(chain.tensors[-1], old[-1].operators.shape[-1], 1).mT
    centre = frame.placed(last, (*old[0].operators.shape[1:3], last.shape[2]))
    for cut in range(1, len(chain.tensors)):
        left, onward, right = new[-1], old.pop(), old[-1]
        charges, opposite = _shared(left.charges, right.charges, total, modulus)
        if not total and mpo.flips_apart(cut):
            charges = opposite = (0,)
        count, precision = frame.sectors(len(charges)), max(0.1 * dropped, floor)
        kets, is_fine = frame.kets(charges, mpo.shifts[cut], count), precision < 10 * _COARSE
        update = blocks.update(
            centre,
            frame.side(left, mpo.tensors[cut - 1], charges, count),
            frame.side(right, other.tensors[len(old) - 1], opposite, count),
            (onward.tensor, _lookup(onward.charges, opposite, None, modulus, count)),
            kets,
            np.float64(precision),
            is_fine,
        )
        report = frame.fetched(update.report)
        is_kept = _largest(np.asarray(report.ranks), bond, _FINE if is_fine else _COARSE)
        dropped, sizes = float(report.weights[~is_kept].sum()), is_kept.sum(axis=1)
        kept = tuple(charge for charge, size in zip(charges, sizes, strict=False) if size)
        chosen = _lookup(charges, kept, None, modulus, frame.sectors(len(kept)))
        mask = is_kept[:, : frame.size(int(sizes.max()))].astype(float)
        made, tensor, centre = blocks.truncated(update.vectors, update, kets, mask, chosen)
        new.append(_Block(kept, tensor, made, left.shift + float(report.shift)))
        energies = (left.shift + right.shift + part for part in (report.before, report.after))
        work = update_work(len(mpo.tensors[cut]), len(charges), 2 * sizes.max())
        rows.append((*energies, dropped, report.moved, abs(report.gap), work))

    before, after, discarded, moved, gaps, works = np.array(rows).T
    energy, loss = mpo.constant + mpo.scale * after[-1], np.sum(before[1:] - after[:-1])
    sums = energy, discarded.sum(), mpo.scale * abs(loss), moved.sum(), gaps.min(), works.sum()
    made_chain = _chain(new, np.asarray(centre), total, modulus, not chain.is_mirrored)
    return made_chain, Sweep(*map(float, sums))


def _blocks(mpo: MPO, chain: Chain, frame: "_Frame") -> list[_Block]:
    """Those of no site, of one, and so on up to all but the last."""
    empty = frame.placed(np.eye(2, 1).reshape(2, 1, 1, 1), frame.shape(2, 1, 1, 1))
    made = [_Block((0,), empty, empty, 0.0)]
    for cut, stored in enumerate(chain.tensors[:-1], 1):
        block, charges = made[-1], chain.charges[cut]
        tensor = frame.tensor(stored, block.operators.shape[-1])
        side = frame.side(block, mpo.tensors[cut - 1], charges, len(tensor))
        kets = frame.kets(charges, mpo.shifts[cut], len(tensor))
        operators, shift = blocks.extended(tensor, side, kets)
        made.append(_Block(charges, tensor, operators, block.shift + float(np.asarray(shift))))
    return made


def _chain(
    made: list[_Block], centre: np.ndarray, total: int, modulus: int, is_mirrored: bool
) -> Chain:
    """On the host, and without a card's padding."""
    ends = _lookup(made[-1].charges, (total,), (0, 1), modulus, 1)
    halves = centre.reshape(*centre.shape[:2], 2, -1)[..., 0]
    last = (halves[ends.places[:, 0], :, np.arange(2)] * ends.present[:, 0, 0]).reshape(1, -1, 1)
    padded = [np.asarray(block.tensor)[: len(block.charges)] for block in made[1:]]
    tensors, rows = [], 1
    for tensor in [*padded, last / np.linalg.norm(last)]:
        columns = int(tensor.any(axis=1).sum(axis=1).max())
        tensors.append(_resized(tensor, rows, columns))
        rows = columns
    return Chain([*(block.charges for block in made), (total,)], tensors, is_mirrored)


class _Frame:
    """Where arrays lie. On a card all sites share one padded shape, and so one program."""

    def __init__(self, mpo: MPO, chain: Chain, bond: int) -> None:
        self._is_on_card = not hardware().is_cpu and bond >= FEWEST_CARD_STATES
        self._channels = max(len(tensor) for tensor in mpo.tensors)
        self._modulus, self._size, self._sectors = mpo.symmetry.modulus, 0, 0
        self.size(max(tensor.shape[2] for tensor in chain.tensors))
        self.sectors(max(map(len, chain.charges)))

    def size(self, size: int) -> int:
        self._size = max(self._size, size + -size % _CARD_SIZES)
        return self._size if self._is_on_card else size

    def sectors(self, count: int) -> int:
        self._sectors = max(self._sectors, count + -count % min(count, _CARD_SECTORS))
        return self._sectors if self._is_on_card else count

    def channels(self, count: int) -> int:
        return self._channels if self._is_on_card else count

    def shape(self, channels: int, sectors: int, rows: int, columns: int) -> tuple[int, ...]:
        return self.channels(channels), self.sectors(sectors), self.size(rows), self.size(columns)

    def side(self, block: _Block, site: np.ndarray, charges: Charges, count: int) -> Side:
        site = _padded(site, (*map(self.channels, site.shape[:2]), 2, 2))
        parents = _lookup(block.charges, charges, (0, 1), self._modulus, count)
        return Side(block.operators, site, parents)

    def kets(self, charges: Charges, shifts: Charges, count: int) -> Lookup:
        """The sector that each coupling takes each of these from."""
        padding = (0,) * (self.channels(2 + len(shifts)) - 2 - len(shifts))
        return _lookup(charges, charges, shifts + padding, self._modulus, count)

    def tensor(self, tensor: np.ndarray, rows: int) -> Array:
        if not self._is_on_card:
            return tensor
        tensor = _resized(tensor, rows, self.size(tensor.shape[2]))
        return self.placed(tensor, (self.sectors(len(tensor)), *tensor.shape[1:]))

    def placed(self, array: np.ndarray, shape: tuple[int, ...]) -> Array:
        if not self._is_on_card:
            return array
        with jax.enable_x64(True):
            return jax.device_put(_padded(array, shape))

    def fetched(self, report: blocks.Report) -> blocks.Report:
        return jax.device_get(report) if self._is_on_card else report


def _padded(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Cut, or filled up with zeros, to this shape."""
    if array.shape == shape:
        return array
    made, common = np.zeros(shape), tuple(map(slice, map(min, array.shape, shape)))
    made[common] = array[common]
    return made


def _resized(tensor: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """A chain's tensor, for sectors of these sizes before and after it."""
    halves = tensor.reshape(len(tensor), 2, -1, tensor.shape[2])
    return _padded(halves, (len(tensor), 2, rows, columns)).reshape(len(tensor), -1, columns)


def _largest(ranks: np.ndarray, most: int, floor: float) -> np.ndarray:
    if ranks.size > most:
        floor = max(floor, np.partition(ranks, -most - 1, axis=None)[-most - 1])
    return ranks > min(floor, ranks.max() / 2)


@lru_cache(1 << 12)
def _shared(left: Charges, right: Charges, total: int, modulus: int) -> tuple[Charges, Charges]:
    """The charges that two blocks, each with a further site, can have together."""

    def reduced(charge: int) -> int:
        return charge % modulus if modulus else charge

    first = {reduced(charge + bit) for charge in left for bit in (0, 1)}
    both = sorted(first & {reduced(total - charge - bit) for charge in right for bit in (0, 1)})
    return tuple(both), tuple(reduced(total - charge) for charge in both)


@lru_cache(1 << 12)
def _lookup(
    known: Charges, wanted: Charges, less: Charges | None, modulus: int, count: int
) -> Lookup:
    """Where each wanted charge lies among the known ones; if `less`, after taking each off."""
    table = np.full((1 if less is None else len(less), count), -1)
    where = {charge: index for index, charge in enumerate(known)}
    for row, shift in zip(table, less or (0,), strict=False):
        charges = [(charge - shift) % modulus if modulus else charge - shift for charge in wanted]
        row[: len(wanted)] = [where.get(charge, -1) for charge in charges]
    table = table[0] if less is None else table
    return Lookup(np.maximum(table, 0), (table >= 0).astype(float)[..., None, None])

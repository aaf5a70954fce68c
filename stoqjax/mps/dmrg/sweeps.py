"""Sweeps of two-site updates: which sectors exist, and which states are kept."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from stoqjax.arrays import Array, Scalar
from stoqjax.mps.dmrg import blocks
from stoqjax.mps.dmrg.chains import Chain, resized
from stoqjax.mps.dmrg.frames import Frame
from stoqjax.mps.dmrg.sectors import Charges, Lookup
from stoqjax.mps.operators import MPO
from stoqjax.mps.states import Tensor
from stoqjax.mps.symmetries import FLIP, ONES, PARITY
from stoqjax.runtime.hardware import hardware

# The least weights that a density matrix, and singular values, can tell from rounding.
_COARSE, _FINE = 1e-15, 1e-30
# A block's lowest level has left its basis if it seems to have risen by this factor.
_LOST = 100
# Enlarged blocks are kept for the way back while they take at most this share of the memory.
_KEPT_SHARE = 1 / 16


class Sweep(NamedTuple):
    """The energy after a sweep, and sums over its cuts.

    `loss` is the energy that truncation cost, and `moved` the squared change of the state. `gap` is
    the least that any cut saw, in units of the largest coupling. `work` is in node updates.
    """

    energy: float
    discarded: float
    loss: float
    moved: float
    gap: float
    work: float


@dataclass
class Block:
    """The first sites of a chain. `tensor` is the last one's, and `shift` a part of the energy.

    `overlaps` are those of its states with the same sites of a penalised state.
    """

    charges: Charges
    tensor: Array
    operators: Array
    shift: float
    overlaps: Float[np.ndarray, "sectors size bond"]
    enlarged: tuple[Charges, blocks.Enlarged] | None = None


class Cut(NamedTuple):
    """An update's two sides: a block, its sectors with the next site, and the two enlarged."""

    place: int
    sides: tuple[Block, Block]
    charges: tuple[Charges, Charges]
    enlarged: tuple[blocks.Enlarged, blocks.Enlarged]
    kets: Lookup


def update_work(channels: float, sizes: Float[np.ndarray, " sectors"]) -> float:
    """Node updates that take as long as a two-site update whose sectors have these sizes."""
    padding = len(sizes) * sizes.max() ** 2 * (30 + 10 * channels)
    return (
        2.2e5
        + 1e4 * len(sizes)
        + padding
        + float(np.sum(sizes**2 * (100 + sizes * (0.3 + 0.15 * channels))))
    )


class Sweeper:
    """Improves a chain, keeping at most `bond` states at each cut.

    `operators` are the Hamiltonian and its mirror image. `penalty` holds the tensors of a state,
    in the symmetry's basis, whose projector is added to it.
    """

    def __init__(
        self,
        operators: tuple[MPO, MPO],
        chain: Chain,
        bond: int,
        penalty: list[Tensor] | None = None,
        seeks_gap: bool = False,
    ) -> None:
        self._seeks = seeks_gap
        self._operators, self._bond, self._total = operators, bond, chain.total
        self._is_mirrored, self._last = chain.is_mirrored, chain.tensors[-1]
        self._penalties = [penalty, [tensor.T for tensor in penalty[::-1]]] if penalty else []
        mpo = operators[chain.is_mirrored]
        self._frame = frame = Frame(mpo, chain, bond)
        empty = frame.empty()
        overlaps = np.eye(empty.shape[-1], 1)[None]
        self._blocks = [Block((0,), empty, empty, 0.0, overlaps)]
        for cut, stored in enumerate(chain.tensors[:-1], 1):
            block, charges = self._blocks[-1], chain.charges[cut]
            tensor = frame.tensor(stored, block.operators.shape[-1])
            made, shift = blocks.extended(*self._joining(block, mpo, cut, charges), tensor)
            self._blocks.append(self._block(block, cut, charges, tensor, made, shift))

    def chain(self) -> Chain:
        """On the host, and without a card's padding."""
        made = [np.asarray(block.tensor)[: len(block.charges)] for block in self._blocks[1:]]
        tensors, rows = [], 1
        for tensor in [*made, self._last]:
            columns = int(tensor.any(axis=1).sum(axis=1).max())
            tensors.append(resized(tensor, rows, columns))
            rows = columns
        charges = [*(block.charges for block in self._blocks), (self._total,)]
        return Chain(charges, tensors, self._is_mirrored)

    def sweep(self, floor: float) -> Sweep:
        """Go from the last site back to the first.

        Each update is as precise as truncation lets it be, but aims at no error below `floor`.
        """
        self._is_mirrored = is_mirrored = not self._is_mirrored
        mpo, other = self._operators[is_mirrored], self._operators[not is_mirrored]
        frame, total, old, n_sites = self._frame, self._total, self._blocks, len(self._blocks)
        new, dropped, rows = [replace(old[0], enlarged=None)], 0.0, []
        last = resized(self._last, old[-1].operators.shape[-1], 1).mT
        centre = frame.placed(last, (*new[0].operators.shape[1:3], last.shape[2]))
        for cut in range(1, n_sites):
            left, onward, right = new[-1], old.pop(), old[-1]
            charges, opposite = _shared(
                left.charges, right.charges, total, mpo.symmetry.modulus, is_mirrored
            )
            if not total and mpo.flips_apart(cut):
                charges = opposite = (0,)
            first = self._enlarged(left, mpo, cut, charges)
            second = self._enlarged(right, other, n_sites - cut, opposite)
            parents, kets = self._joining(left, mpo, cut, charges)[2:]
            guess = self._advanced(
                centre, parents, onward.tensor, frame.find(onward.charges, opposite)
            )
            at = Cut(cut, (left, right), (charges, opposite), (first, second), kets)
            precision = np.float64(max(0.1 * dropped, floor))
            is_fine = bool(precision < 10 * _COARSE)
            vectors, centre, report = self._update(guess, at, precision, is_fine)
            gaps = blocks.gaps(guess, first, second, kets, report.after) if self._seeks else [1] * 4
            report, gaps, *shifts = frame.fetched((report, gaps, first.shift, second.shift))
            # A flip that the charge leaves out has levels of its own, which are no concern here.
            gap = gaps[0] if mpo.symmetry is ONES or mpo.symmetry is PARITY else min(gaps[:2])
            is_kept = _largest(report.ranks, self._bond, _FINE if is_fine else _COARSE)
            dropped, sizes = float(report.weights[~is_kept].sum()), is_kept.sum(axis=1)
            kept = tuple(charge for charge, size in zip(charges, sizes, strict=False) if size)
            mask = is_kept[:, : frame.size(int(sizes.max()))].astype(float)
            operators, tensor, centre = blocks.truncated(
                vectors, centre, first, kets, mask, frame.find(charges, kept)
            )
            new.append(self._block(left, cut, kept, tensor, operators, shifts[0]))
            shift = left.shift + right.shift + sum(shifts)
            work = update_work(len(mpo.tensors[cut]), 2.0 * sizes)
            figures = shift + report.before, shift + report.after, dropped, report.moved, gap
            rows.append((*figures, work, *gaps[2:]))

        self._blocks, self._last = new, self._last_tensor(np.asarray(centre), new[-1].charges)
        before, after, discarded, moved, seen, works, *splittings = np.array(rows).T
        least = seen.min()
        if self._seeks and mpo.symmetry is FLIP:
            parted = [cut for cut in range(1, n_sites) if mpo.flips_apart(cut)]
            for ends in np.split(np.array(splittings), parted, axis=1):
                least = min(least, _forgotten_gap(ends, seen.min()))
        energy, loss = mpo.constant + mpo.scale * after[-1], np.sum(before[1:] - after[:-1])
        sums = energy, discarded.sum(), mpo.scale * abs(loss), moved.sum(), least, works.sum()
        return Sweep(*map(float, sums))

    def _advanced(self, centre: Array, parents: Lookup, onward: Array, places: Lookup) -> Array:
        return blocks.advanced(centre, parents, onward, places)

    def _update(
        self, guess: Array, at: Cut, precision: np.float64, is_fine: bool
    ) -> tuple[Array, Array, blocks.Report]:
        penalty = None
        if self._penalties:
            ahead, behind = self._both_overlaps(at)
            penalty = ahead @ behind.mT
        return blocks.update(guess, *at.enlarged, at.kets, penalty, precision, is_fine)

    def _both_overlaps(self, at: Cut) -> tuple[np.ndarray, np.ndarray]:
        (left, right), rest = at.sides, len(self._operators[0].tensors) - at.place
        ahead = self._overlaps(left, at.place, at.charges[0], self._is_mirrored)
        return ahead, self._overlaps(right, rest, at.charges[1], not self._is_mirrored)

    def _joining(
        self, block: Block, mpo: MPO, cut: int, charges: Charges
    ) -> tuple[Array, np.ndarray, Lookup, Lookup]:
        """What joins the site before a cut to a block, for these sectors of the two."""
        frame = self._frame
        parents, kets = (
            frame.find(block.charges, charges, (0, 1)),
            frame.kets(charges, mpo.shifts[cut]),
        )
        return block.operators, frame.site(mpo.tensors[cut - 1]), parents, kets

    def _enlarged(self, block: Block, mpo: MPO, cut: int, charges: Charges) -> blocks.Enlarged:
        known, made = block.enlarged or ((), None)
        if made is None or known != charges or len(made.real) != self._frame.sectors(len(charges)):
            made = blocks.enlarged(*self._joining(block, mpo, cut, charges))
            if len(mpo.tensors) * made.couplings.nbytes <= _KEPT_SHARE * hardware().memory:
                block.enlarged = charges, made
        return made

    def _block(
        self,
        block: Block,
        cut: int,
        charges: Charges,
        tensor: Array,
        operators: Array,
        shift: Scalar,
    ) -> Block:
        overlaps = block.overlaps
        if self._penalties:
            overlaps = np.asarray(tensor).mT @ self._overlaps(
                block, cut, charges, self._is_mirrored
            )
        return Block(charges, tensor, operators, block.shift + float(np.asarray(shift)), overlaps)

    def _overlaps(self, block: Block, cut: int, charges: Charges, is_mirrored: bool) -> np.ndarray:
        """Those of the block with the next site."""
        tensor = self._penalties[is_mirrored][cut - 1]
        halves = self._frame.find(block.charges, charges, (0, 1)).of(block.overlaps)
        joined = np.asarray(halves) @ tensor.swapaxes(0, 1)[:, None]
        return np.concatenate(joined, axis=1)

    def _last_tensor(self, centre: np.ndarray, charges: Charges) -> np.ndarray:
        ends = self._frame.find(charges, (self._total,), (0, 1))
        halves = centre.reshape(*centre.shape[:2], 2, -1)[..., 0]
        last = halves[ends.places[:, 0], :, np.arange(2)] * ends.present[:, 0, 0]
        return last.reshape(1, -1, 1) / np.linalg.norm(last)


def _forgotten_gap(splittings: Float[np.ndarray, "2 cuts"], seen: float) -> float:
    """The cost of flipping two clusters too far apart for any cut to see both.

    The cost of flipping a block only falls as the block grows. Where it rises again, above the gaps
    that were `seen`, the basis has lost a cluster that is all but free.
    """
    least = np.array(
        [np.minimum.accumulate(splittings[0]), np.minimum.accumulate(splittings[1, ::-1])[::-1]]
    )
    is_lost = (splittings > np.maximum(_LOST * least, seen / 3)) & np.isfinite(splittings)
    return float(least.sum(axis=0)[is_lost.any(axis=0)].min(initial=np.inf))


def _largest(ranks: Array, most: int, floor: float) -> np.ndarray:
    ranks = np.asarray(ranks)
    if ranks.size > most:
        floor = max(floor, np.partition(ranks, -most - 1, axis=None)[-most - 1])
    return ranks > min(floor, ranks.max() / 2)


@lru_cache(1 << 12)
def _shared(
    left: Charges, right: Charges, total: int, modulus: int, is_mirrored: bool
) -> tuple[Charges, Charges]:
    """The charges that two blocks, each with a further site, can have together.

    Their order is the same from either end.
    """

    def reduced(charge: int) -> int:
        return charge % modulus if modulus else charge

    first = {reduced(charge + bit) for charge in left for bit in (0, 1)}
    both = first & {reduced(total - charge - bit) for charge in right for bit in (0, 1)}
    pairs = sorted(((q, reduced(total - q)) for q in both), key=lambda pair: pair[is_mirrored])
    return tuple(pair[0] for pair in pairs), tuple(pair[1] for pair in pairs)

"""States to start from: |+>, and a lowest state of the diagonal terms, within a sector."""

import itertools

import numpy as np
from jaxtyping import Float, Int

from stoqjax.mps.dmrg.chains import Chain
from stoqjax.mps.dmrg.sectors import look_up
from stoqjax.mps.model import Model
from stoqjax.mps.operators import COUPLINGS, IDENTITY, MPO, OWN
from stoqjax.mps.states import Tensor
from stoqjax.mps.symmetries import ONES

# How far the count of ones up to a cut may stray from its mean.
_STRAY = 2
_BEAM = 64
# Far above rounding, and far below any coupling that sweeps could feel.
_TIE = 1e-9
# The amplitude of the other bit in an ordered start, where it might else miss the ground state.
_TILT = 0.05
_BLUR, _NEGLIGIBLE = 0.3, 1e-12


def disordered(mpo: MPO, total: int) -> Chain:
    """|+> within a sector."""
    return _projected(mpo, _product(np.ones((len(mpo.tensors), 2))), total, None)


def ordered(model: Model, total: int, bits: Int[np.ndarray, " places"]) -> Chain:
    """These bits within a sector: with `FLIP` they join their opposite."""
    amplitudes = np.where(bits[:, None] == np.arange(2), 1, 0 if model.is_irreducible else _TILT)
    return _projected(model.operators[0], _product(amplitudes), total, np.append(0, bits.cumsum()))


def uneven(
    model: Model, total: int, sizes: Float[np.ndarray, " places"], is_mirrored: bool
) -> Chain:
    """Near |+> but with no symmetry of the lattice, so that it overlaps the excited states."""
    amplitudes = np.stack([1 + sizes, 1 - sizes], axis=1)
    chain = _projected(model.operators[is_mirrored], _product(amplitudes), total, None)
    return chain._replace(is_mirrored=is_mirrored)


def scouted(mpo: MPO, total: int, scout: list[Tensor], counts: Float[np.ndarray, " cuts"]) -> Chain:
    """A state of no definite count, within a sector.

    Sweeps at a fixed count cannot carry a one far. So each site is given a small chance to flip,
    which offers every place at once to the ones that must be added or removed.
    """
    if abs(total - counts[-1]) > _STRAY + 0.5:
        return disordered(mpo, total)
    blur = np.eye(2) + _BLUR / np.sqrt(len(scout)) * np.eye(2)[::-1]
    return _projected(mpo, [blur @ tensor for tensor in scout], total, counts)


def _product(amplitudes: Float[np.ndarray, "places 2"]) -> list[Tensor]:
    return list(amplitudes[:, None, :, None])


def _projected(mpo: MPO, state: list[Tensor], total: int, counts: np.ndarray | None) -> Chain:
    """The part of a state that lies in a sector."""
    symmetry, rests = mpo.symmetry, np.ones((1, 1, 1))
    charges, tensors = list[tuple[int, ...]]([(0,)]), []
    for cut, tensor in enumerate(state, 1):
        allowed = tuple(_allowed(mpo, cut, total, counts))
        parents = look_up(charges[-1], allowed, (0, 1), symmetry.modulus, len(allowed))
        halves = parents.of(rests) @ (symmetry.basis.T @ tensor).swapaxes(0, 1)[:, None]
        left, values, right = np.linalg.svd(np.concatenate(halves, axis=1), full_matrices=False)
        is_kept = values > _NEGLIGIBLE * values.max()
        kept = is_kept[:, 0]
        charges.append(tuple(itertools.compress(allowed, kept)))
        tensors.append((left * is_kept[:, None])[kept])
        rests = ((values * is_kept / values.max())[:, :, None] * right)[kept]
    return Chain(charges, tensors, False)


def _allowed(mpo: MPO, cut: int, total: int, counts: np.ndarray | None) -> range:
    """The charges that a start may have up to a cut. `counts` are the mean numbers of ones."""
    if cut == (n_sites := len(mpo.tensors)):
        return range(total, total + 1)
    if mpo.symmetry is not ONES:
        return range(1 if not total and mpo.flips_apart(cut) else mpo.symmetry.modulus)
    if counts is None or abs(total - counts[-1]) > _STRAY + 0.5:
        mean = total * cut / n_sites
    else:
        mean = counts[cut] + (total - counts[-1]) / 2
    least, most = max(total - (n_sites - cut), 0), min(total, cut)
    middle = min(max(int(mean + 0.5), least), most)
    return range(max(middle - _STRAY, least), min(middle + _STRAY, most) + 1)


def classical(
    mpo: MPO, unlike: Int[np.ndarray, "samples places"], total: int | None = None
) -> Int[np.ndarray, " places"]:
    """Bits of low diagonal energy, by a beam search along the operator's channels.

    Ties go to the bits that least resemble `unlike`, so a second crystal is found if there is one.
    With `total` they have that charge, and their ones are spread about like those of `unlike`.
    """
    basis, spins = mpo.symmetry.basis, 1.0 - 2 * unlike
    fields = _TIE * spins.mean(axis=0)
    bonds = _TIE * np.append(0, (spins[:, 1:] * spins[:, :-1]).mean(axis=0))
    counts = np.append(0, unlike.mean(axis=0).cumsum())
    beam, last, ones, trail = np.eye(2)[[IDENTITY]], np.zeros(1), np.zeros(1, int), []
    for place, tensor in enumerate(mpo.tensors):
        parents, bits = np.tile(np.arange(len(beam)), 2), np.repeat([0, 1], len(beam))
        diagonal = (basis @ tensor @ basis.T).diagonal(0, 2, 3)
        beam, spin = np.concatenate(beam @ diagonal.transpose(2, 0, 1)), 1.0 - 2 * bits
        beam[:, OWN] += spin * (fields[place] + bonds[place] * last[parents])
        ones = ones[parents] + bits * (total is not None)
        ones = ones % mpo.symmetry.modulus if mpo.symmetry.modulus else ones
        # Of the beginnings that the rest cannot tell apart, only the lowest goes on.
        marks = beam[:, COUPLINGS] @ np.sqrt(np.arange(2, beam.shape[1])) + np.pi * (
            ones + bits / 2
        )
        order = np.argsort(beam[:, OWN], kind="stable")
        order = order[np.sort(np.unique(marks[order].round(11), return_index=True)[1])]
        if total is None:
            order = order[:_BEAM]
        else:
            window = _allowed(mpo, place + 1, total, counts)
            order = np.concatenate([order[ones[order] == count][:_BEAM] for count in window])
        beam, last, ones = beam[order], spin[order], ones[order]
        trail.append((parents[order], bits[order]))
    found, row = [], int(beam[:, OWN].argmin())
    for parents, bits in reversed(trail):
        found.append(bits[row])
        row = parents[row]
    return np.array(found[::-1])

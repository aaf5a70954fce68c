"""States to start from: |+>, and a lowest state of the diagonal terms, within a sector."""

import numpy as np
from jaxtyping import Float, Int

from stoqjax.mps.dmrg.chains import Chain
from stoqjax.mps.model import Model
from stoqjax.mps.operators import COUPLINGS, IDENTITY, MPO, OWN
from stoqjax.mps.symmetries import ONES

# How far the count of ones up to a cut may stray from its mean.
_STRAY = 2
_BEAM = 64
# Far above rounding, and far below any coupling that sweeps could feel.
_TIE = 1e-9
# The amplitude of the other bit in an ordered start, where it might else miss the ground state.
_TILT = 0.05


def disordered(mpo: MPO, total: int, counts: Float[np.ndarray, " cuts"] | None = None) -> Chain:
    """|+> within a sector. `counts` are the mean numbers of ones among the first k sites."""
    return _projected(mpo, np.ones((len(mpo.tensors), 2)), total, counts)


def ordered(model: Model, total: int, bits: Int[np.ndarray, " places"]) -> Chain:
    """These bits within a sector: with `FLIP` they join their opposite."""
    amplitudes = np.where(bits[:, None] == np.arange(2), 1, 0 if model.is_irreducible else _TILT)
    return _projected(model.operators[0], amplitudes, total, np.append(0, bits.cumsum()))


def uneven(
    model: Model, total: int, sizes: Float[np.ndarray, " places"], is_mirrored: bool
) -> Chain:
    """Near |+> but with no symmetry of the lattice, so that it overlaps the excited states."""
    amplitudes = np.stack([1 + sizes, 1 - sizes], axis=1)
    chain = _projected(model.operators[is_mirrored], amplitudes, total, None)
    return chain._replace(is_mirrored=is_mirrored)


def _projected(mpo: MPO, amplitudes: np.ndarray, total: int, counts: np.ndarray | None) -> Chain:
    """A product state's part in a sector has one state for each charge of a bond."""
    symmetry = mpo.symmetry
    charges, tensors, norms = list[tuple[int, ...]]([(0,)]), [], {0: 1.0}
    for cut, pair in enumerate(amplitudes @ symmetry.basis, 1):
        allowed = _allowed(mpo, cut, total, counts)
        parts = [[pair[b] * norms.get(symmetry.reduced(q - b), 0) for b in (0, 1)] for q in allowed]
        sizes = np.linalg.norm(parts, axis=1)
        (kept,) = np.nonzero(sizes > 1e-12 * sizes.max())
        charges.append(tuple(allowed[index] for index in kept.tolist()))
        tensors.append((np.array(parts)[kept] / sizes[kept, None])[:, :, None])
        norms = dict(zip(charges[-1], sizes[kept] / sizes.max(), strict=True))
    return Chain(charges, tensors, False)


def _allowed(mpo: MPO, cut: int, total: int, counts: np.ndarray | None) -> range:
    """The charges that a start may have up to a cut."""
    if cut == (n_sites := len(mpo.tensors)):
        return range(total, total + 1)
    if mpo.symmetry is not ONES:
        return range(1 if not total and mpo.flips_apart(cut) else mpo.symmetry.modulus)
    if counts is None or abs(total - counts[-1]) > _STRAY:
        mean = total * cut / n_sites
    else:
        mean = counts[cut]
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

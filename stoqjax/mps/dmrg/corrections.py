"""Correction vectors `(H - E + pole)**-1 A |psi>`, by sweeps within one sector.

The vectors of all poles share one basis with `A |psi>` and `|psi>` (Kühner and White, 1999). The
levels of H within their span are a Gauss quadrature of the transitions that A causes.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from stoqjax.arrays import Array
from stoqjax.mps.dmrg import blocks, sectors
from stoqjax.mps.dmrg.chains import Chain
from stoqjax.mps.dmrg.sectors import Charges, Lookup, Site
from stoqjax.mps.dmrg.sweeps import Block, Cut, Sweeper
from stoqjax.mps.operators import IDENTITY, MPO, OWN
from stoqjax.mps.states import Tensor

_MOST_STEPS = 6
# In units of the largest coupling, a gap that keeps divisions finite.
_RESOLUTION = 1e-15
# The squared size of a direction that is only rounding.
_NOISE = 1e-26
# The amplitude with which the state and its image count beside the solutions.
_SUPPORT = 0.3

_Rows = Float[np.ndarray, "vectors entries"]


class Lines(NamedTuple):
    """Transitions: the gap of each, and its squared amplitude."""

    gaps: Float[np.ndarray, " lines"]
    weights: Float[np.ndarray, " lines"]


class Equation(NamedTuple):
    """`(H - energy + pole + penalty |state><state|) x = source |state>`, for each of the `poles`.

    The tensors are in the symmetry's basis, and `source` leads from `IDENTITY` to `OWN`. An image
    shorter than `least` is rounding.
    """

    state: list[Tensor]
    energy: float
    source: list[Site]
    poles: Float[np.ndarray, " poles"]
    penalty: float
    least: float


class Corrector(Sweeper):
    """After a sweep, `chain()` times `norm` solves for the first pole. It runs on the host.

    `lines` are from the middle cut, where the local space is largest.
    """

    def __init__(self, operators: tuple[MPO, MPO], chain: Chain, bond: int, equation: Equation):
        forward = [equation.source[0][[IDENTITY]], *equation.source[1:]]
        backward = [site.swapaxes(0, 1) for site in equation.source[::-1]]
        self._sources, self._equation = [forward, [backward[0][[OWN]], *backward[1:]]], equation
        self.lines, self.norm = Lines(np.zeros(0), np.zeros(0)), 0.0
        # A source of another symmetry may flip separate parts together.
        whole = [mpo._replace(has_parts=False) for mpo in operators]
        super().__init__((whole[0], whole[1]), chain, 0, equation.state)
        self._bond = bond

    def _overlaps(self, block: Block, cut: int, charges: Charges, is_mirrored: bool) -> np.ndarray:
        """With the state under each of the source's channels."""
        ket, site = self._penalties[is_mirrored][cut - 1], self._sources[is_mirrored][cut - 1]
        halves = np.asarray(self._frame.find(block.charges, charges, (0, 1)).of(block.overlaps))
        carried = halves.reshape(-1, len(ket)) @ ket.reshape(len(ket), -1)
        carried = carried.reshape(2, -1, 2 * len(site), ket.shape[2])
        mixed = site.transpose(2, 1, 0, 3).reshape(2, 1, site.shape[1], -1) @ carried
        return np.concatenate(mixed.reshape(*halves.shape[:3], -1), axis=1)

    def _advanced(self, centre: Array, parents: Lookup, onward: Array, places: Lookup) -> Array:
        """The columns of `centre` go by the site's bit, then by pole, then by the block's state."""
        parts = centre.reshape(*centre.shape[:2], 2, -1, onward.shape[2]).transpose(3, 0, 1, 2, 4)
        flat = parts.reshape(*parts.shape[:3], -1)
        return np.stack([blocks.advanced(part, parents, onward, places) for part in flat])

    def _update(
        self, guess: Array, at: Cut, precision: np.float64, is_fine: bool
    ) -> tuple[Array, Array, blocks.Report]:
        (left, right), equation, mpo = at.enlarged, self._equation, self._operators[0]
        energies = np.asarray(blocks.product_energies(left, right, at.kets))
        is_real = np.isfinite(energies)
        image, state = (part[is_real] for part in self._image_and_state(at))
        guesses = np.stack([(left.rotation.mT @ one @ right.rotation)[is_real] for one in guess])
        shifts = at.sides[0].shift + at.sides[1].shift + float(left.shift + right.shift)
        offset = shifts + (mpo.constant - equation.energy) / mpo.scale
        own = (left.levels[:, :, None] + right.levels[:, None])[is_real] + offset
        coupled = sectors.coupled(left.couplings, right.couplings, at.kets)
        pushed, padded = np.sqrt(equation.penalty / mpo.scale) * state, np.zeros(is_real.shape)

        def apply(vectors: _Rows) -> _Rows:
            images = own[None] * vectors + np.outer(vectors @ pushed, pushed)
            for vector, made in zip(vectors, images, strict=True):
                padded[is_real] = vector
                made += coupled(padded)[is_real]
            return np.asarray(images)

        known = _normalised(np.stack([image, state]))
        solutions, lines, self.norm = guesses, Lines(np.zeros(0), np.zeros(0)), 0.0
        if np.linalg.norm(image) > equation.least:
            diagonal, poles = energies[is_real] + offset + pushed**2, equation.poles / mpo.scale
            basis = _directions(known, known[:0], _NOISE)
            basis = np.concatenate([basis, _directions(_normalised(guesses), basis, _NOISE)])
            solutions, lines = _davidson(apply, diagonal, image, basis, poles, float(precision))
            self.norm = float(np.linalg.norm(solutions[0])) / mpo.scale
        else:
            known[0] = 0
        if at.place == len(mpo.tensors) // 2:
            self.lines = Lines(mpo.scale * lines.gaps, lines.weights)

        solutions, guesses = _normalised(solutions), _normalised(guesses)
        moved = 0.0
        if len(solutions) == len(guesses):
            moved = np.sum((solutions - np.sum(solutions * guesses, 1)[:, None] * guesses) ** 2)
        targets = np.zeros((len(solutions) + 2, *is_real.shape))
        targets[:, is_real] = np.concatenate([solutions, _SUPPORT * known])
        together = np.concatenate(targets, axis=2)
        vectors, ranks = blocks.weightiest(together, left, at.kets, precision, is_fine)
        turned = np.asarray(vectors.mT @ together).reshape(*is_real.shape[:2], len(targets), -1)
        centre = turned[:, :, :-2] @ np.asarray(right.rotation.mT)[:, None]
        centre = centre.reshape(*centre.shape[:3], 2, -1).swapaxes(2, 3)
        report = blocks.Report(ranks, np.sum(turned**2, axis=(2, 3)), 0.0, 0.0, moved)
        return vectors, centre.reshape(*is_real.shape[:2], -1), report

    def _image_and_state(self, at: Cut) -> tuple[np.ndarray, np.ndarray]:
        """In the eigenbases of the two blocks."""
        ahead, behind = (
            np.asarray(side.rotation.mT @ overlaps)
            for side, overlaps in zip(at.enlarged, self._both_overlaps(at), strict=True)
        )
        bond = self._penalties[self._is_mirrored][at.place - 1].shape[2]
        first, second = (OWN, IDENTITY) if self._is_mirrored else (IDENTITY, OWN)
        bare = ahead[..., first * bond :][..., :bond], behind[..., second * bond :][..., :bond]
        return ahead @ behind.mT, bare[0] @ bare[1].mT


def _davidson(
    apply: Callable[[_Rows], _Rows],
    diagonal: Float[np.ndarray, " entries"],
    image: Float[np.ndarray, " entries"],
    basis: _Rows,
    poles: Float[np.ndarray, " poles"],
    precision: float,
) -> tuple[_Rows, Lines]:
    """Solve for all poles in one growing basis, which holds the `image` from the start."""
    images = apply(basis)
    for step in range(_MOST_STEPS + 1):
        levels, vectors = np.linalg.eigh(basis @ images.T)
        amplitudes = basis @ image @ vectors
        # The state's own error can put a level below it.
        mixes = amplitudes[None] / (np.add.outer(poles, np.abs(levels)) + _RESOLUTION) @ vectors.T
        if step == _MOST_STEPS:
            break
        residuals = _normalised(mixes) @ images
        residuals -= residuals @ basis.T @ basis
        blur = np.linalg.norm(residuals, axis=1, keepdims=True) + _RESOLUTION
        steps = residuals / (np.abs(np.add.outer(poles, diagonal)) + blur)
        if not len(new := _directions(steps, basis, max(precision * bool(step), _NOISE))):
            break
        basis, images = np.concatenate([basis, new]), np.concatenate([images, apply(new)])
    return mixes @ basis, Lines(levels, amplitudes**2)


def _directions(vectors: _Rows, basis: _Rows, least: float) -> _Rows:
    """Orthonormal ones outside the basis, along which the vectors have more weight than `least`."""
    for floor in (least, 0.25):  # The second pass removes what rounding left of the basis.
        vectors = vectors - vectors @ basis.T @ basis
        weights, mixes = np.linalg.eigh(vectors @ vectors.T)
        is_new = weights > max(floor, 1e-14 * weights.max(initial=0))
        vectors = (mixes[:, is_new] / np.sqrt(weights[is_new])[None]).T @ vectors
    return vectors


def _normalised(vectors: _Rows) -> _Rows:
    return vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-300)

"""The arithmetic of one two-site update. It runs where its first argument lies."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from stoqjax.arrays import Array, Scalar
from stoqjax.mps.dmrg import sectors
from stoqjax.mps.dmrg.sectors import Lookup, Matrices, Operators, Site, namespace
from stoqjax.quantum.statevector import VectorProgram

# Davidson's steps. The host stops sooner if it can, and a card, which would have to wait, does not.
_MOST_STEPS, _CARD_STEPS = 10, 5
# Energy differences below this share of the largest coupling are rounding.
_RESOLUTION = 1e-13
# The amplitude with which states that the couplings could reach are offered for keeping.
_OFFER = 1e-6


class Enlarged(NamedTuple):
    """A block and one more site, in the eigenbasis `rotation` of their own Hamiltonian.

    Its `levels` have been lowered by `shift`, and `real` marks those that are not padding.
    """

    rotation: Matrices
    real: Float[Array, "sectors size"]
    levels: Float[Array, "sectors size"]
    couplings: Operators | sectors.Ragged
    shift: Scalar


class Report(NamedTuple):
    """Of an update. Energies count from the lowest levels of the two enlarged blocks.

    `ranks` says which of the new states to keep, and `weights` what dropping them costs. `moved` is
    the squared change of the state.
    """

    ranks: Float[Array, "sectors size"]
    weights: Float[Array, "sectors size"]
    before: Scalar
    after: Scalar
    moved: Scalar


@VectorProgram
def enlarged(operators: Operators, site: Site, parents: Lookup, kets: Lookup) -> Enlarged:
    joined = sectors.Joined(operators, site, parents)
    levels, rotation, real = sectors.eigh(joined.own, joined.real)
    shift = levels.min()
    return Enlarged(rotation, real, levels - shift, joined.couplings(rotation, kets), shift)


@VectorProgram
def extended(
    operators: Operators, site: Site, parents: Lookup, kets: Lookup, tensor: Matrices
) -> tuple[Operators, Scalar]:
    """The operators of a block that `tensor` makes a site longer, and how far it was lowered."""
    joined = sectors.Joined(operators, site, parents)
    identity = sectors.diagonal((tensor * tensor).sum(axis=1).round())
    own = tensor.mT @ joined.own @ tensor
    shift = own[0, 0, 0]
    couplings = sectors.filled(joined.couplings(tensor, kets))
    parts = [identity[None], (own - shift * identity)[None], couplings]
    return namespace(tensor).concatenate(parts), shift


@VectorProgram
def advanced(centre: Matrices, parents: Lookup, onward: Matrices, places: Lookup) -> Matrices:
    """The state, with a site moved from its columns to its rows and the tensor `onward` joined."""
    halves = centre.reshape(*centre.shape[:2], 2, -1)
    rows = halves[parents.places.T, :, np.arange(2)[None]] * parents.present.swapaxes(0, 1)
    return rows.reshape(len(rows), -1, rows.shape[-1]) @ places.of(onward).mT


def _update(
    guess: Matrices,
    left: Enlarged,
    right: Enlarged,
    kets: Lookup,
    penalty: Matrices | None,
    precision: Scalar,
    is_fine: bool,
) -> tuple[Matrices, Matrices, Report]:
    """Optimise the state to a squared error of `precision`, with `|penalty><penalty|` added.

    The results are the left side's new states, the weightiest first, and the state in them.
    """
    guess = left.rotation.mT @ guess @ right.rotation
    if penalty is not None:
        penalty = left.rotation.mT @ penalty @ right.rotation
    state, *figures = _davidson(guess, left, right, kets, penalty, precision)
    vectors, ranks = weightiest(state, left, kets, precision, is_fine)
    centre = vectors.mT @ state @ right.rotation.mT
    return vectors, centre, Report(ranks, (centre * centre).sum(axis=2), *figures)


update = VectorProgram(_update, static=(6,))


def weightiest(
    state: Matrices, left: Enlarged, kets: Lookup, precision: Scalar, is_fine: bool
) -> tuple[Matrices, Float[Array, "sectors size"]]:
    """The left side's states in the order of their ranks. Several states may lie side by side."""
    xp = namespace(state)
    if is_fine:  # A density matrix would lose the weights below 1e-16, on which tunnelling rests.
        offered = xp.concatenate(
            [state, *(_OFFER * _responses(left, kets) @ state[kets.places])], 2
        )
        vectors, values, _ = xp.linalg.svd(
            offered, full_matrices=offered.shape[1] > offered.shape[2]
        )
        ranks = xp.pad(values**2, ((0, 0), (0, vectors.shape[2] - values.shape[1])))
        vectors = vectors * left.real[:, :, None]
    else:
        # White's correction offers the states that couplings to distant sites will need.
        density = state @ state.mT
        extra = sectors.coupled(left.couplings, left.couplings, kets)(density)
        extra = extra * (precision / (extra.trace(axis1=1, axis2=2).sum() + 1e-300))
        lowered, vectors, _ = sectors.eigh(-density - extra, left.real)
        ranks = -lowered
    return vectors, ranks


def _responses(block: Enlarged, kets: Lookup) -> Operators:
    """How far each coupling would mix the block's levels, to first order but at most fully.

    A distant cluster that flips at almost no cost then stays in the basis, though the state has no
    weight there yet, until the sweep reaches whatever it is weakly tied to.
    """
    xp, couplings = namespace(block.levels), sectors.filled(block.couplings)
    costs = block.levels[None, :, :, None] - block.levels[kets.places][:, :, None]
    return couplings / (xp.abs(costs) + xp.abs(couplings) + _RESOLUTION)


def _davidson(
    guess: Matrices,
    left: Enlarged,
    right: Enlarged,
    kets: Lookup,
    penalty: Matrices | None,
    precision: Scalar,
) -> tuple[Matrices, Scalar, Scalar, Scalar]:
    """The lowest state, its energy before and after, and its squared change.

    In the blocks' eigenbases the diagonal is nearly the whole Hamiltonian wherever the cut is weak.
    So dividing by it finds, in a step or two, rearrangements whose energies are far too small for
    Lanczos iteration to see.
    """
    xp, shape = namespace(guess), guess.shape
    coupled = sectors.coupled(left.couplings, right.couplings, kets)
    own = left.levels[:, :, None] + right.levels[:, None]
    diagonal = product_energies(left, right, kets).ravel()

    def apply(vector: Array) -> Array:
        state = vector.reshape(shape)
        image = own * state + coupled(state)
        if penalty is not None:
            image = image + xp.vdot(penalty, state) * penalty
        return image.reshape(1, -1)

    basis = guess.reshape(1, -1) / xp.sqrt(xp.vdot(guess, guess))
    images = apply(basis)
    before = xp.vdot(basis, images)
    # A slight pull towards the guess keeps rounding from moving it between degenerate states.
    images = images - (before + _RESOLUTION) * basis
    mix, drop, unused = xp.ones(1), -_RESOLUTION, xp.zeros(1)
    for step in range(_MOST_STEPS if xp is np else _CARD_STEPS):
        residual = mix @ images - drop * (mix @ basis)
        # Gaps below the residual are left for later steps, when the rest no longer blurs them.
        blur = xp.sqrt(residual @ residual) + _RESOLUTION
        new = residual / (abs(diagonal - (before + drop)) + blur)
        new = new - (basis @ new) @ basis
        size = new @ new
        if xp is np and size < (precision if step else 1e-30):
            break
        new = new / xp.sqrt(size + 1e-300)
        new = new - (basis @ new) @ basis
        size = new @ new
        # Where the space is exhausted only rounding is left, which must not count as a direction.
        is_new = (size > 0.25).astype(float)
        new = (new * (is_new / xp.sqrt(size + 1e-300)))[None]
        basis = xp.concatenate([basis, new])
        images = xp.concatenate([images, apply(new) - before * new])
        unused = xp.concatenate([unused, 1 - is_new[None]])
        levels, vectors = xp.linalg.eigh(basis @ images.T + xp.diag(unused))
        mix, drop = vectors[:, 0], levels[0]
    after = before + drop + _RESOLUTION * mix[0] ** 2
    return (mix @ basis).reshape(shape), before, after, mix[1:] @ mix[1:]


def product_energies(left: Enlarged, right: Enlarged, kets: Lookup) -> Matrices:
    """The energies of the products of the two blocks' eigenstates, infinite in the padding."""
    ends = sectors.diagonals(left.couplings, kets), sectors.diagonals(right.couplings, kets)
    coupled = ends[0].transpose(1, 2, 0) @ ends[1].transpose(1, 0, 2)
    energies = left.levels[:, :, None] + right.levels[:, None] + coupled
    is_real = left.real[:, :, None] * right.real[:, None] > 0
    return namespace(energies).where(is_real, energies, np.inf)


@VectorProgram
def gaps(
    state: Matrices, left: Enlarged, right: Enlarged, kets: Lookup, energy: Scalar
) -> tuple[Scalar, Scalar, Scalar, Scalar]:
    """Two estimates of the least cost of a rearrangement that only this cut holds in place.

    They are the height of the second product of eigenstates above `energy`, and its splitting from
    the first. The latter also sees a weak link that is spread over many sites. Then follow the
    splittings between the first two sectors of each block.
    """
    xp, diagonal = namespace(state), product_energies(left, right, kets)
    if diagonal.size < 2:
        return np.inf, np.inf, np.inf, np.inf
    lowest = xp.argpartition(diagonal.ravel(), 1)[:2]
    first, second = diagonal.ravel()[lowest]
    (bra, ket), rows, columns = xp.unravel_index(lowest, diagonal.shape)
    ends = sectors.filled(left.couplings), sectors.filled(right.couplings)
    products = ends[0][:, bra, *rows] * ends[1][:, bra, *columns]
    between = xp.where(kets.places[:, bra] == ket, products, 0).sum()
    splitting = xp.hypot(second - first, 2 * between)
    return abs(second - energy), splitting, _splitting(left), _splitting(right)


def _splitting(block: Enlarged) -> Scalar:
    levels, count = block.levels[:2, 0], block.real[:2, 0].sum()
    return namespace(levels).where(count == 2, abs(levels[0] - levels[-1]), np.inf)


@VectorProgram
def truncated(
    vectors: Matrices,
    centre: Matrices,
    left: Enlarged,
    kets: Lookup,
    kept: Float[np.ndarray, "sectors kept"],
    chosen: Lookup,
) -> tuple[Operators, Matrices, Matrices]:
    """The new block's operators and tensor, and the state in it, for the `chosen` sectors."""
    vectors = vectors[:, :, : kept.shape[1]] * kept[:, None]
    own = vectors.mT @ (left.levels[:, :, None] * vectors)
    parts = [
        sectors.diagonal(kept)[None],
        own[None],
        sectors.rotated(left.couplings, vectors, kets),
    ]
    return (
        namespace(vectors).concatenate(parts)[:, chosen.places] * chosen.present[None],
        chosen.of(left.rotation @ vectors),
        chosen.of(centre[:, : kept.shape[1]] * kept[:, :, None]),
    )

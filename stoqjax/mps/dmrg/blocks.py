"""The arithmetic of one two-site update, for NumPy and JAX arrays alike.

A bond's states are grouped in sectors by their charge. Sectors lie along one axis and are padded
with zeros to one size, so that an update takes the same few batched products whatever the charge.
An operator is stored by the sector of its bra.
"""

from types import ModuleType
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from stoqjax.arrays import Array, Scalar
from stoqjax.mps.operators import COUPLINGS, IDENTITY, OWN
from stoqjax.quantum.statevector import VectorProgram

Operators = Float[Array, "channels sectors size size"]
Matrices = Float[Array, "sectors rows columns"]

# Davidson's steps. The host stops sooner if it can, and a card, which would have to wait, does not.
_MOST_STEPS, _CARD_STEPS = 10, 5
# Energy differences below this share of the largest coupling are rounding.
_RESOLUTION = 1e-13


class Lookup(NamedTuple):
    """Where some sectors lie. `present` is 0 for those that do not exist, and otherwise 1."""

    places: Int[np.ndarray, "*wanted"]
    present: Float[np.ndarray, "*wanted 1 1"]

    def of(self, array: Array) -> Array:
        return array[self.places] * self.present


class Side(NamedTuple):
    """A block, and the site that joins it.

    `parents` are the block's sectors for each bit of the site and each sector of the two.
    """

    operators: Operators
    site: Float[np.ndarray, "before after bra ket"]
    parents: Lookup


class Update(NamedTuple):
    """All candidates for a bond's states, the weightiest first, before any is dropped.

    `operators`, `vectors` and the rows of `centre` are in the eigenbasis `rotation` of the enlarged
    block, whose Hamiltonian has been lowered by `shift`. `centre` is the state in the candidates.
    """

    operators: Operators
    rotation: Matrices
    vectors: Matrices
    centre: Matrices
    report: "Report"


class Report(NamedTuple):
    """Energies `before` and `after` leave out what the two blocks were lowered by earlier.

    `moved` is the squared change of the state, and `gap` about the least cost of a rearrangement
    that only this cut holds in place.
    """

    ranks: Float[Array, "sectors size"]
    weights: Float[Array, "sectors size"]
    shift: Scalar
    before: Scalar
    after: Scalar
    moved: Scalar
    gap: Scalar


def _namespace(array: Array) -> ModuleType:
    return np if isinstance(array, np.ndarray) else jnp


def _enlarged(side: Side) -> Operators:
    """The operators of the block and the site, with the site's bit as the slower index."""
    operators, site, parents = side
    before, after = site.shape[:2]
    count, size = parents.places.shape[1], operators.shape[-1]
    parts = (operators[:, parents.places] * parents.present[None]).swapaxes(0, 1)
    joined = site.transpose(2, 1, 3, 0).reshape(2, -1, before) @ parts.reshape(2, before, -1)
    joined = joined.reshape(2, after, 2, count, size, size).transpose(1, 3, 0, 4, 2, 5)
    return joined.reshape(after, count, 2 * size, 2 * size)


class _Eigenbasis(NamedTuple):
    rotation: Matrices
    is_real: Float[Array, "sectors size"]
    levels: Float[Array, "sectors size"]
    couplings: Operators
    shift: Scalar


def _diagonalised(side: Side, kets: Lookup) -> _Eigenbasis:
    """The enlarged block in the eigenbasis of its own Hamiltonian, with the padding last."""
    xp, operators = _namespace(side.operators), _enlarged(side)
    identity, own = operators[IDENTITY], operators[OWN]
    ceiling = 1 + abs(own).sum(axis=2).max()
    levels, rotation = xp.linalg.eigh(own + ceiling * (xp.eye(own.shape[1])[None] - identity))
    is_real = (levels < ceiling - 0.5).astype(float)
    rotation = rotation * identity.diagonal(0, 1, 2)[:, :, None] * is_real[:, None]
    couplings = rotation.mT[None] @ operators[COUPLINGS] @ kets.of(rotation)
    return _Eigenbasis(rotation, is_real, levels - (shift := levels.min()), couplings, shift)


def _update(
    centre: Matrices,
    left: Side,
    right: Side,
    onward: tuple[Matrices, Lookup],
    kets: Lookup,
    precision: Scalar,
    is_fine: bool,
) -> Update:
    """Optimise two sites, to a squared error of `precision`, and factorise their state.

    `centre` has the left block's states as rows, and `onward` is the tensor after it.
    """
    xp = _namespace(centre)
    first, second = _diagonalised(left, kets), _diagonalised(right, kets)
    # The state as it was, with the first site moved from its columns to its rows.
    halves = centre.reshape(*centre.shape[:2], 2, -1)
    rows = halves[left.parents.places.T, :, np.arange(2)[None]] * left.parents.present.swapaxes(
        0, 1
    )
    guess = rows.reshape(len(rows), -1, rows.shape[-1]) @ onward[1].of(onward[0]).mT
    guess = first.rotation.mT @ guess @ second.rotation
    state, before, after, moved, gap = _davidson(first, second, kets, guess, precision)

    if is_fine:  # A density matrix would lose the weights below 1e-16, on which tunnelling rests.
        vectors, values, _ = xp.linalg.svd(state, full_matrices=state.shape[1] > state.shape[2])
        ranks = xp.pad(values**2, ((0, 0), (0, vectors.shape[2] - values.shape[1])))
    else:
        # White's correction offers the states that couplings to distant sites will need.
        pushed = first.couplings @ state[kets.places]
        extra = (pushed @ pushed.mT).sum(axis=0)
        extra = extra * (precision / (extra.trace(axis1=1, axis2=2).sum() + 1e-300))
        ranks, vectors = xp.linalg.eigh(state @ state.mT + extra)
        ranks, vectors = ranks[:, ::-1], vectors[:, :, ::-1]
    vectors = vectors * first.is_real[:, :, None]
    centre = vectors.mT @ state @ second.rotation.mT
    own = first.levels[:, :, None] * xp.eye(state.shape[1])[None]
    shifts = first.shift + second.shift
    weights = (centre * centre).sum(axis=2)
    report = Report(ranks, weights, first.shift, shifts + before, shifts + after, moved, gap)
    operators = xp.concatenate([own[None], first.couplings])
    return Update(operators, first.rotation, vectors, centre, report)


def _davidson(
    left: _Eigenbasis, right: _Eigenbasis, kets: Lookup, guess: Matrices, precision: Scalar
) -> tuple[Matrices, Scalar, Scalar, Scalar, Scalar]:
    """The lowest state, its energy before and after, its squared change, and a gap.

    In the blocks' eigenbases the diagonal is nearly the whole Hamiltonian wherever the cut is weak.
    So dividing by it finds, in a step or two, rearrangements whose energies are far too small for
    Lanczos iteration to see.
    """
    xp, shape = _namespace(guess), guess.shape
    own = left.levels[:, :, None] + right.levels[:, None]
    stays = (kets.places == np.arange(len(guess))[None]).astype(float)[:, :, None]
    ends = (left.couplings.diagonal(0, 2, 3) * stays), right.couplings.diagonal(0, 2, 3)
    diagonal = own + ends[0].transpose(1, 2, 0) @ ends[1].transpose(1, 0, 2)
    is_real = (left.is_real[:, :, None] * right.is_real[:, None]).ravel()
    diagonal = xp.where(is_real > 0, diagonal.ravel(), xp.inf)

    def apply(vector: Array) -> Array:
        state = vector.reshape(shape)
        coupled = left.couplings @ state[kets.places] @ right.couplings.mT
        return (own * state + coupled.sum(axis=0)).reshape(1, -1)

    basis = guess.reshape(1, -1) / xp.sqrt(xp.vdot(guess, guess))
    images = apply(basis)
    before = xp.vdot(basis, images)
    images = images - before * basis
    mix, drop = xp.ones(1), 0.0
    for step in range(_MOST_STEPS if xp is np else _CARD_STEPS):
        residual = mix @ images - drop * (mix @ basis)
        new = residual / (abs(diagonal - (before + drop)) + _RESOLUTION)
        new = new - (basis @ new) @ basis
        size = new @ new
        if xp is np and (size < precision if step else size < 1e-30):
            break
        new = new / xp.sqrt(size + 1e-300)
        new = new - (basis @ new) @ basis
        size = new @ new
        # Where the space is exhausted only rounding is left, which must not count as a direction.
        new = (new * ((size > 0.25).astype(float) / xp.sqrt(size + 1e-300)))[None]
        basis = xp.concatenate([basis, new])
        images = xp.concatenate([images, apply(new) - before * new])
        small = basis @ images.T
        levels, vectors = xp.linalg.eigh(small + xp.diag(1 - (basis * basis).sum(axis=1).round()))
        mix, drop = vectors[:, 0], levels[0]
    lowest = xp.partition(xp.append(diagonal, xp.inf), 1)[1]
    moved = mix[1:] @ mix[1:]
    return (mix @ basis).reshape(shape), before, before + drop, moved, lowest - before - drop


def _truncated(
    vectors: Matrices,
    update: Update,
    kets: Lookup,
    is_kept: Float[np.ndarray, "sectors kept"],
    chosen: Lookup,
) -> tuple[Operators, Matrices, Matrices]:
    """The new block's operators and tensor, and the state in it, for the `chosen` sectors."""
    xp, size = _namespace(vectors), is_kept.shape[1]
    vectors = vectors[:, :, :size] * is_kept[:, None]
    operators = update.operators
    acted = xp.concatenate([(operators[0] @ vectors)[None], operators[1:] @ vectors[kets.places]])
    identity = is_kept[:, :, None] * xp.eye(size)[None]
    operators = xp.concatenate([identity[None], vectors.mT[None] @ acted])
    return (
        operators[:, chosen.places] * chosen.present[None],
        chosen.of(update.rotation @ vectors),
        chosen.of(update.centre[:, :size] * is_kept[:, :, None]),
    )


def _extended(tensor: Matrices, side: Side, kets: Lookup) -> tuple[Operators, Scalar]:
    """The operators of a block that `tensor` makes a site longer, and how far it was lowered."""
    xp, operators = _namespace(tensor), _enlarged(side)
    identity = (tensor * tensor).sum(axis=1).round()[:, :, None] * xp.eye(tensor.shape[2])[None]
    own = tensor.mT @ operators[OWN] @ tensor
    couplings = tensor.mT[None] @ operators[COUPLINGS] @ kets.of(tensor)
    shift = own[0, 0, 0]
    return xp.concatenate([identity[None], (own - shift * identity)[None], couplings]), shift


update = VectorProgram(_update, static=(6,))
truncated = VectorProgram(_truncated)
extended = VectorProgram(_extended)

"""Pairs of atoms and their distances, in open space or to the nearest periodic image."""

from collections.abc import Sequence
from functools import reduce
from itertools import permutations, product

import numpy as np
from jaxtyping import Float, Int

from stoqjax.arrays import Array, namespace, positive_number, unique_rows
from stoqjax.quantum.terms import check_size


def pair_distances(
    points: Float[Array, "atoms dimensions"],
    periods: Sequence[Sequence[float]],
    cutoff: float | None,
) -> tuple[Int[np.ndarray, "pairs 2"], Float[Array, " pairs"]]:
    """The pairs within `cutoff`, and their squared distances.

    `periods` are translations: at most two, or any number at right angles.
    """
    basis = _reduced(np.array(periods, float).reshape(len(periods), points.shape[1]))
    if len(basis):
        points = points - np.floor(points @ np.linalg.pinv(basis)) @ basis
    shifts = _shifts(basis)
    if cutoff is None:
        check_size(len(points) * (len(points) - 1) // 2, 2, "a pair")
        pairs = np.stack(np.triu_indices(len(points), 1), axis=1)
    else:
        # The margin keeps pairs that lie at the cutoff but for rounding.
        pairs = _within(np.asarray(points), shifts, positive_number(cutoff, "cutoff") * (1 + 1e-9))
    steps = points[pairs[:, 0]] - points[pairs[:, 1]]
    squares = (((steps + shift[None]) ** 2).sum(axis=1) for shift in shifts)
    return pairs, reduce(namespace(points).minimum, squares)


def nearest_images(
    steps: Float[np.ndarray, "... dimensions"], periods: Float[np.ndarray, "periods dimensions"]
) -> Float[np.ndarray, "... dimensions"]:
    """The shortest translates. Of two as short, a step and its opposite get the same one."""
    basis = _reduced(periods.copy())
    inside = steps - np.floor(steps @ np.linalg.pinv(basis) + 1e-9) @ basis
    images = inside[..., None, :] + _shifts(basis)
    lengths = np.linalg.norm(images, axis=-1)
    first = np.argmax(lengths <= (1 + 1e-9) * lengths.min(axis=-1, keepdims=True), axis=-1)
    return np.take_along_axis(images, first[..., None, None], axis=-2)[..., 0, :]


def _shifts(basis: np.ndarray) -> np.ndarray:
    """From within one reduced cell, the nearest image is in that cell or one that touches it."""
    return np.array(list(product((0, -1, 1), repeat=len(basis)))) @ basis


def _reduced(basis: np.ndarray) -> np.ndarray:
    """Lagrange's reduction: the same translations, from vectors as short as they can be."""
    for i, j in permutations(range(len(basis)), 2):
        if abs(overlap := basis[i] @ basis[j] / (basis[j] @ basis[j])) > 0.5 + 1e-9:
            basis[i] -= round(overlap) * basis[j]
            return _reduced(basis)
    return basis


def _within(points: np.ndarray, shifts: np.ndarray, radius: float) -> Int[np.ndarray, "pairs 2"]:
    from scipy.spatial import KDTree

    tree = KDTree(points)
    # Users list one c6 for each pair, so an open array's pairs keep this order.
    found = [tree.query_pairs(radius, output_type="ndarray")]
    for shift in shifts[1:]:
        near = tree.sparse_distance_matrix(KDTree(points + shift), radius, output_type="ndarray")
        found.append(np.stack([near["i"], near["j"]], axis=1)[near["i"] < near["j"]])
    return unique_rows(np.concatenate(found))[0] if len(found) > 1 else found[0]

"""Making every term stoquastic: merge what flips the same sites, then conjugate sites by Z."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from stoqjax.arrays import Array, bit_table, check_fixed, is_traced, namespace
from stoqjax.errors import InvalidInput, NotStoquastic
from stoqjax.quantum.hamiltonian import Hamiltonian
from stoqjax.quantum.terms import MIXED, NEGATIVE, POSITIVE, Terms, check_size


class _Part(NamedTuple):
    """The entries (x, x ^ mask) of one term."""

    batch: int
    row: int
    mask: int
    sign: int


def stoquastic_form(hamiltonian: Hamiltonian, caller: str = "") -> tuple[Hamiltonian, np.ndarray]:
    """An equivalent Hamiltonian with no positive off-diagonal entry, and the sites conjugated.

    Conjugation changes signs only, so the result holds minus the absolute values. Traced matrices
    are assumed to be curable, and no sites are reported for them. A named `caller` refuses them.
    """
    if not isinstance(hamiltonian, Hamiltonian):
        raise InvalidInput(f"expected a Hamiltonian, not {type(hamiltonian).__name__}")
    if caller:
        check_fixed(caller, hamiltonian)
    batches = hamiltonian.batches()
    conjugated: list[int] = []
    if any(np.any(batch.signs[:, 1:] & POSITIVE) for batch in batches):
        parts = _parts_by_flipped_sites(batches)
        clashing = {
            flipped: group
            for flipped, group in parts.items()
            if len(group) > 1 and _joint_sign(group) == MIXED
        }
        if clashing:
            hamiltonian = Hamiltonian.from_batches(_regroup(batches, clashing), hamiltonian.n_sites)
            batches = hamiltonian.batches()
            parts = _parts_by_flipped_sites(batches)
        if not is_traced(hamiltonian):
            conjugated = _solve_signs(parts, batches)
    xp = namespace(hamiltonian)
    matrices = [
        xp.where(np.eye(b.matrices.shape[1], dtype=bool)[None], b.matrices, -xp.abs(b.matrices))
        for b in batches
    ]
    return Hamiltonian(hamiltonian.layout, tuple(matrices)), np.array(sorted(conjugated), dtype=int)


def conjugate(sites: np.ndarray, matrices: np.ndarray, conjugated: np.ndarray) -> np.ndarray:
    """`Z matrix Z` for the matrix on each row of `sites`, with one Z on each `conjugated` site."""
    signs = 1 - 2 * (np.isin(sites, conjugated) @ bit_table(sites.shape[1]).T % 2)
    return matrices * signs[:, :, None] * signs[:, None, :]


def _parts_by_flipped_sites(batches: list[Terms]) -> dict[tuple[int, ...], list[_Part]]:
    parts = defaultdict(list)
    for index, batch in enumerate(batches):
        flips = bit_table(batch.sites.shape[1]).astype(bool)
        for mask in (np.flatnonzero(batch.signs[:, 1:].any(axis=0)) + 1).tolist():
            rows = np.flatnonzero(batch.signs[:, mask])
            flipped, signs = batch.sites[rows][:, flips[mask]], batch.signs[rows, mask]
            for row, sites, sign in zip(
                rows.tolist(), flipped.tolist(), signs.tolist(), strict=True
            ):
                parts[tuple(sites)].append(_Part(index, row, mask, sign))
    return parts


def _joint_sign(group: list[_Part]) -> int:
    signs = {part.sign for part in group}
    return signs.pop() if len(signs) == 1 else MIXED


def _regroup(batches: list[Terms], clashing: dict[tuple[int, ...], list[_Part]]) -> list[Terms]:
    """Move each group of clashing parts into one term on all the sites that they touch."""
    kept: list[Array] = [np.ones(batch.signs.shape, bool) for batch in batches]
    moved = []
    for flipped, group in clashing.items():
        supports = [batches[part.batch].sites[part.row] for part in group]
        union: np.ndarray = np.unique(np.concatenate(supports))
        check_size(1, len(union), f"the sum of the terms that flip sites {flipped}")
        bits, states = bit_table(len(union)), np.arange(1 << len(union))
        mask = int(np.sum(1 << (len(union) - 1 - np.searchsorted(union, flipped))))
        placement: np.ndarray = (states[:, None] ^ states == mask)[None]
        signs = NEGATIVE * (states == mask)[None]
        for part, support in zip(group, supports, strict=True):
            local = bits[:, np.searchsorted(union, support)] @ (1 << np.arange(len(support))[::-1])
            values: Array = batches[part.batch].matrices[part.row, local, local ^ part.mask]
            moved.append(Terms(union[None], values[None, :, None] * placement.astype(float), signs))
            kept[part.batch][part.row, part.mask] = False
    rest = []
    for batch, keep in zip(batches, kept, strict=True):
        states = np.arange(keep.shape[1])
        matrices = batch.matrices * keep[:, states[:, None] ^ states].astype(float)
        rest.append(Terms(batch.sites, matrices, batch.signs * keep))
    return rest + moved


def _solve_signs(parts: dict[tuple[int, ...], list[_Part]], batches: list[Terms]) -> list[int]:
    """Sparse elimination over GF(2): a part changes sign if it flips an odd number of them."""
    equations: dict[int, tuple[frozenset[int], bool]] = {}
    for flipped, group in parts.items():
        sign = _joint_sign(group)
        unknowns, odd = frozenset(flipped), sign == POSITIVE
        while unknowns and (pivot := max(unknowns)) in equations:
            others, others_odd = equations[pivot]
            # Keeping the row with the lower sites as the pivot's shortens later reductions.
            if len(unknowns) <= len(others) and min(unknowns) < min(others):
                equations[pivot] = unknowns, odd
            unknowns, odd = unknowns ^ others, odd ^ others_odd
        if sign == MIXED or (odd and not unknowns):
            term = batches[group[0].batch].describe(group[0].row)
            cause = (
                "are of both signs"
                if sign == MIXED
                else "have a sign that clashes with other terms around a loop (frustration)"
            )
            raise NotStoquastic(
                f"{term} has a sign problem: its entries that flip sites {flipped} {cause}, "
                "and no conjugation by Z cures that; change the basis or the model"
            )
        if unknowns:
            equations[max(unknowns)] = unknowns, odd
    conjugated: set[int] = set()
    for pivot in sorted(equations):
        unknowns, odd = equations[pivot]
        if odd != len(unknowns & conjugated) % 2:
            conjugated.add(pivot)
    return list(conjugated)

"""Groups of permutations of the sites that leave a Hamiltonian unchanged."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import TypeAlias

import numpy as np
from jaxtyping import Int

from stoqjax.arrays import Array
from stoqjax.errors import InvalidInput, TooLarge
from stoqjax.quantum import Hamiltonian
from stoqjax.runtime.random import generator

MAX_ORDER = 4096

# "translation", or one permutation of the sites, or several.
Symmetry: TypeAlias = str | Array | Sequence[int] | Sequence[Sequence[int] | Array] | None


def symmetry_group(hamiltonian: Hamiltonian, symmetry: Symmetry) -> Int[np.ndarray, "order sites"]:
    """All elements as rows, the identity first, from None, "translation" or some permutations."""
    identity, is_kept = np.arange(hamiltonian.n_sites), _Invariance(hamiltonian)
    if symmetry is None:
        return identity[None]
    if isinstance(symmetry, str):
        if symmetry != "translation":
            raise InvalidInput(f"symmetry must be 'translation' or permutations, not {symmetry!r}")
        group = _generated(identity, _translations(len(identity), is_kept))
        if len(group) == 1:
            raise InvalidInput(
                "no translation of a periodic lattice leaves the Hamiltonian unchanged; give "
                "symmetry as permutations of the sites, or leave it unset"
            )
        return group
    try:
        generators = np.atleast_2d(np.asarray(symmetry))
    except ValueError:
        generators = np.zeros((1, 0))
    if generators.shape[1:] != identity.shape or np.any(np.sort(generators) != identity[None]):
        raise InvalidInput(f"symmetry must list permutations of the {len(identity)} sites")
    for number, permutation in enumerate(generators := generators.astype(int)):
        if not is_kept(permutation):
            raise InvalidInput(f"permutation {number} of symmetry changes the Hamiltonian")
    return _generated(identity, list(generators))


def _translations(n_sites: int, is_kept: Callable[[np.ndarray], bool]) -> list[np.ndarray]:
    """Steps along the periodic axes, in the array of the sites whose periodic axes are largest."""

    @cache
    def best(size: int) -> tuple[int, list[np.ndarray]]:
        """For the last axes, which hold `size` sites: how many translations, and their steps."""
        options: list[tuple[int, list[np.ndarray]]] = [(1, [])]
        for side in (side for side in range(size, 1, -1) if size % side == 0):
            order, steps = best(size // side)
            step = np.roll(np.arange(n_sites).reshape(-1, side, size // side), 1, axis=1).ravel()
            options.append((order * side, [step, *steps]) if is_kept(step) else (order, steps))
        return max(options, key=lambda option: (option[0], -len(option[1])))

    return best(n_sites)[1]


class _Invariance:
    """Compares the expectation values of a random product state and of its permuted copy."""

    def __init__(self, hamiltonian: Hamiltonian) -> None:
        self.batches = hamiltonian.batches()
        angles = generator(np.zeros(2, np.uint32)).uniform(0, np.pi, hamiltonian.n_sites)
        self.qubits = np.stack([np.cos(angles), np.sin(angles)], axis=1)
        self.terms = self._terms(self.qubits)

    def __call__(self, permutation: np.ndarray) -> bool:
        change = self._terms(self.qubits[permutation]).sum() - self.terms.sum()
        return bool(abs(change) <= 1e-12 * np.abs(self.terms).sum())

    def _terms(self, qubits: np.ndarray) -> np.ndarray:
        values = [np.zeros(0)]
        for batch in self.batches:
            states = np.ones((len(batch.sites), 1))
            for sites in batch.sites.T:
                states = (states[:, :, None] * qubits[sites][:, None]).reshape(len(sites), -1)
            values.append(np.einsum("ti,tij,tj->t", states, batch.matrices, states))
        return np.concatenate(values)


def _generated(identity: np.ndarray, generators: list[np.ndarray]) -> np.ndarray:
    elements, seen = [identity], {identity.tobytes()}
    for element in elements:  # The list grows as it is read.
        for product in (element[other] for other in generators):
            if product.tobytes() not in seen:
                seen.add(product.tobytes())
                elements.append(product)
        if len(elements) > MAX_ORDER:
            raise TooLarge(
                f"the symmetry has over {MAX_ORDER:,} elements; give permutations that generate "
                "a smaller group"
            )
    return np.stack(elements)

"""A Hamiltonian times a vector: by dense gates on a CPU, and by gathers that fuse on a card."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Float, Int

from stoqjax.arrays import Array
from stoqjax.quantum.hamiltonian import Flips, Hamiltonian
from stoqjax.quantum.statevector.local import Gate, diagonal_sum, fuse
from stoqjax.quantum.statevector.vectors import (
    Vector,
    VectorProgram,
    check_sites,
    is_on_card,
    placed,
)
from stoqjax.runtime.ops import take

# The flips that a card applies in one pass over the vector.
_FLIPS_PER_PASS = 32


@struct.dataclass
class Gathers:
    """Each row joins state `x` to `x ^ mask`, by the value that the bits at `shifts` name."""

    masks: Int[Array, " flips"]
    shifts: Int[Array, "flips sites"]
    values: Float[Array, "flips local_states"]

    @classmethod
    def of(cls, flips: Flips, n_sites: int) -> "Gathers":
        shifts = (n_sites - 1 - flips.sites).astype(np.int32)
        masks = (1 << shifts[:, : flips.n_flipped]).sum(axis=1, dtype=np.int32)
        return cls(masks, shifts, flips.values)

    def one(self, vector: Vector) -> jax.Array:
        """The product with a single row, as `scan` hands it over."""
        states = jnp.arange(len(vector), dtype=np.int32)
        local = jnp.zeros_like(states)
        for shift in self.shifts:
            local = 2 * local + (states >> shift & 1)
        return take(self.values, local) * take(vector, states ^ self.masks)

    def __call__(self, vector: Vector) -> Vector:
        def add(total: jax.Array, flip: Gathers) -> tuple[jax.Array, None]:
            return total + flip.one(vector), None

        return jax.lax.scan(add, jnp.zeros_like(vector), self, unroll=_FLIPS_PER_PASS)[0]


@struct.dataclass
class Operator:
    """A Hamiltonian less its mean diagonal `shift`. `norm` bounds what is left."""

    diagonal: Vector
    moves: tuple[Gate | Gathers, ...]
    shift: float
    norm: float

    @classmethod
    def of(cls, hamiltonian: Hamiltonian) -> "Operator":
        n_sites = check_sites(hamiltonian.n_sites)
        terms = sorted(hamiltonian.terms, key=lambda term: term[0])
        shift = sum(float(np.diag(matrix).mean()) for _, matrix in terms)
        tables = [(sites, np.diag(matrix) - np.diag(matrix).mean()) for sites, matrix in terms]
        diagonal = diagonal_sum(tables, n_sites)
        beside = [(sites, matrix - np.diag(np.diag(matrix))) for sites, matrix in terms]
        gates = fuse([term for term in beside if term[1].any()], multiply=False)
        row_sums = (np.abs(gate.matrix).sum(axis=1).max() for gate in gates)
        norm = float(np.abs(diagonal).max() + sum(row_sums))
        if is_on_card(n_sites):
            return cls(*placed((diagonal, _gathers(hamiltonian)), n_sites), shift, norm)
        return cls(diagonal, tuple(gates), shift, norm)

    def shifted(self, vector: Vector) -> Vector:
        total = self.diagonal * vector
        for move in self.moves:
            total += move(vector)
        return total


@VectorProgram
def shifted(vector: Vector, operator: Operator) -> Vector:
    return operator.shifted(vector)


def _gathers(hamiltonian: Hamiltonian) -> tuple[Gathers, ...]:
    by_locality: dict[int, list[Gathers]] = {}
    for flips in hamiltonian.flips():
        if flips.n_flipped:
            gathers = Gathers.of(flips, hamiltonian.n_sites)
            by_locality.setdefault(flips.sites.shape[1], []).append(gathers)
    return tuple(
        jax.tree.map(lambda *rows: np.concatenate(rows), *parts) for parts in by_locality.values()
    )

"""A Hamiltonian times a vector: by dense gates on a CPU, and by gathers that fuse on a card."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Float, Int

from stoqjax.arrays import Array, Scalar
from stoqjax.errors import TooLarge
from stoqjax.quantum.hamiltonian import Hamiltonian
from stoqjax.quantum.statevector.local import Gate, diagonal_sum, fuse
from stoqjax.quantum.statevector.vectors import MAX_SITES, Vector, VectorProgram, is_on_card, placed
from stoqjax.runtime.ops import take

# The flips that a card applies in one pass over the vector.
_FLIPS_PER_PASS = 32


@struct.dataclass
class _Gathers:
    """Each row joins state `x` to `x ^ mask`, by the value that the bits at `shifts` name."""

    masks: Int[Array, " flips"]
    shifts: Int[Array, "flips sites"]
    values: Float[Array, "flips local_states"]

    def __call__(self, vector: Vector) -> Vector:
        def add(total: jax.Array, flip: _Gathers) -> tuple[jax.Array, None]:
            states = jnp.arange(len(vector), dtype=np.int32)
            local = jnp.zeros_like(states)
            for shift in flip.shifts:
                local = 2 * local + (states >> shift & 1)
            return total + take(flip.values, local) * take(vector, states ^ flip.masks), None

        return jax.lax.scan(add, jnp.zeros_like(vector), self, unroll=_FLIPS_PER_PASS)[0]


@struct.dataclass
class Operator:
    """A Hamiltonian less its mean diagonal `shift`. `norm` bounds what is left."""

    diagonal: Vector
    moves: tuple[Gate | _Gathers, ...]
    shift: float
    norm: float

    @classmethod
    def of(cls, hamiltonian: Hamiltonian) -> "Operator":
        if (n_sites := hamiltonian.n_sites) > MAX_SITES:
            raise TooLarge(
                f"a state vector of {n_sites} sites is past the limit of {MAX_SITES}; "
                "use method='chains'"
            )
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

    def expectation(self, vector: Vector) -> float:
        """In a vector that has been `placed`."""
        return self.shift + float(_expectation(vector, self))


@VectorProgram
def _expectation(vector: Vector, operator: Operator) -> Scalar:
    return vector @ operator.shifted(vector)


def _gathers(hamiltonian: Hamiltonian) -> tuple[_Gathers, ...]:
    by_locality: dict[int, list[_Gathers]] = {}
    for sites, n_flipped, values in hamiltonian.flips():
        if n_flipped:
            shifts = (hamiltonian.n_sites - 1 - sites).astype(np.int32)
            masks = (1 << shifts[:, :n_flipped]).sum(axis=1, dtype=np.int32)
            by_locality.setdefault(sites.shape[1], []).append(_Gathers(masks, shifts, values))
    return tuple(
        jax.tree.map(lambda *rows: np.concatenate(rows), *parts) for parts in by_locality.values()
    )

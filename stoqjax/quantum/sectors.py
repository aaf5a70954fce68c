"""States with a fixed number of ones, for Hamiltonians that conserve that number."""

import numpy as np

from stoqjax.arrays import bit_table, whole_number
from stoqjax.errors import InvalidInput
from stoqjax.quantum.hamiltonian import Hamiltonian
from stoqjax.quantum.terms import describe_term


def changes_ones(stoquastic: Hamiltonian) -> str | None:
    """A description of a term that changes the number of ones, if there is one."""
    for sites, n_flipped, values in stoquastic.flips():
        is_unbalanced = 2 * bit_table(sites.shape[1])[:, :n_flipped].sum(axis=1) != n_flipped
        if (is_changed := np.asarray(values)[:, is_unbalanced].any(axis=1)).any():
            return describe_term(np.sort(sites[is_changed.argmax()]))
    return None


def checked_ones(ones: int, stoquastic: Hamiltonian) -> int:
    if isinstance(ones, bool) or whole_number(ones, "ones") > stoquastic.n_sites:
        raise InvalidInput(
            f"ones must be a number of sites, up to {stoquastic.n_sites}, not {ones}"
        )
    if term := changes_ones(stoquastic):
        raise InvalidInput(
            f"ones needs a Hamiltonian that conserves the number of ones, but {term} changes it; "
            "leave ones out, or drop such terms"
        )
    return int(ones)

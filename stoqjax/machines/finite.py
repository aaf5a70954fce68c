"""Tables of energies without infinities, for arithmetic that must never give NaN."""

import numpy as np
from jax import lax
from jaxtyping import Float

from stoqjax.arrays import Array, is_traced, namespace

# Stands for an infinite energy, so that differences and products with zero are never NaN.
FORBIDDEN = 1e30


def finite_tables(tables: Float[Array, "factors states"]) -> Float[Array, "factors states"]:
    """Energies with each table's lowest at 0, and FORBIDDEN in place of infinity."""
    xp = namespace(tables)
    tables = lax.stop_gradient(tables) if is_traced(tables) else np.asarray(tables)
    tables = xp.minimum(tables, FORBIDDEN)
    lowest = tables[:, 0]
    for column in tables.T[1:] if tables.shape[1] <= 8 else [tables.min(axis=1)]:
        lowest = xp.minimum(lowest, column)  # NumPy reduces a short last axis slowly.
    return tables - lowest[:, None]

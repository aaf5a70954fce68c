"""The truncated singular value decomposition, for NumPy and JAX arrays alike."""

from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from stoqjax.arrays import Array, Scalar

_Array = TypeVar("_Array", np.ndarray, jax.Array)


class Split(NamedTuple, Generic[_Array]):
    """`left * values @ right` is the matrix, but for the share `discarded` of its squared norm."""

    left: _Array
    values: _Array
    right: _Array
    discarded: Scalar


def split(matrix: _Array, most: int, cutoff: Scalar = 0.0) -> Split[_Array]:
    """Keep the `most` largest singular values, or fewer if that discards at most `cutoff`.

    A NumPy matrix gives only the vectors that are kept. A JAX one gives `min(most, rows, columns)`
    of them whatever its entries, so that this can be compiled, and the dropped `values` are zero.
    """
    if isinstance(matrix, np.ndarray):
        left, values, right = _svd(matrix)
    else:
        left, values, right = jnp.linalg.svd(matrix, full_matrices=False)
    is_kept, discarded = kept(values**2, most, cutoff)
    bond = int(is_kept.sum()) if isinstance(matrix, np.ndarray) else most
    values = values * is_kept.astype(values.dtype)
    return Split(left[:, :bond], values[:bond], right[:bond], discarded)


def kept(
    weights: Float[Array, " states"], most: int, cutoff: Scalar
) -> tuple[Bool[Array, " states"], Scalar]:
    """Which of these falling weights to keep, the first at least, and the share of the others."""
    xp = np if isinstance(weights, np.ndarray) else jnp
    tails, ranks = weights[::-1].cumsum()[::-1], xp.arange(len(weights))
    is_kept = (ranks == 0) | ((tails > cutoff * tails[0]) & (ranks < most))
    return is_kept, xp.where(is_kept, 0, weights).sum() / xp.where(tails[0] > 0, tails[0], 1)


def _svd(matrix: Float[np.ndarray, "rows columns"]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    try:
        return np.linalg.svd(matrix, full_matrices=False)
    except np.linalg.LinAlgError:  # Divide and conquer now and then fails where QR steps do not.
        from scipy import linalg

        return linalg.svd(matrix, full_matrices=False, lapack_driver="gesvd")

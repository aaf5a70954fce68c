"""Random numbers for sampling. Both executors take them from here, so one key gives one result."""

from functools import partial
from typing import Any

import jax
import numpy as np

from stoqjax.arrays import Array


@partial(jax.jit, static_argnums=2)
def _words(key: Array, stream: Array, n: int) -> Array:
    return jax.random.bits(jax.random.fold_in(key, stream), (n,), np.uint32)


def uniforms(xp: Any, key: Array, stream: Array, n: int) -> Array:
    """Numbers strictly between 0 and 1, so that a state of weight 1e-13 is never drawn by a 0."""
    # Few lengths mean few compilations.
    words = xp.asarray(_words(key, stream, 1 << max(n - 1, 1023).bit_length()))[:n]
    dropped = 0 if xp.result_type(float) == np.float64 else 9
    return ((words >> dropped).astype(float) + 0.5) * 2.0 ** (dropped - 32)

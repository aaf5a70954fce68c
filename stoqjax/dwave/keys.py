"""JAX keys from NumPy's generator and back, without compiling anything."""

import numpy as np

from stoqjax.arrays import Array
from stoqjax.runtime.random import fork, generator, key_of, seed_of


def rng_of(key: Array, purpose: int = 0) -> np.random.Generator:
    return generator(fork(seed_of(key), purpose))


def next_key(rng: np.random.Generator) -> Array:
    return key_of(rng.integers(0, 2**32, 2, np.uint32))

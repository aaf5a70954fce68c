"""Random numbers for training steps.

A step draws a few bits for each weight that it reads, so the generator would dominate small
machines, in both run time and compile time. Each step gets its own seed from the host. Within the
step, numbers come from two keyed rounds of Wellons's 32-bit integer hash.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from stoqjax.arrays import Array

_STRIDES = np.array([0x9E3779B9, 0x85EBCA6B], np.uint32)


class Noise(NamedTuple):
    """`seed` is uint32 (2,). Use each `Noise` for one draw."""

    seed: Array

    def at(self, index: Array) -> "Noise":
        """An independent source for each index."""
        return Noise(_mix(self.seed + (jnp.uint32(index) + 1) * _STRIDES))

    def uniform(self, *shape: int) -> Array:
        """Numbers in (0, 1]."""
        counters = jnp.arange(math.prod(shape), dtype=np.uint32).reshape(shape)
        words = _mix(_mix(counters ^ self.seed[0]) + self.seed[1])
        return ((words >> 1).astype(np.int32).astype(float) + 0.5) * 2.0**-31

    def bits(self, chances: Array) -> Array:
        return (self.uniform(*chances.shape) <= chances).astype(float)

    def bits_with_odds(self, log_odds: Array) -> Array:
        return (self.uniform(*log_odds.shape) * (1 + jnp.exp(-log_odds)) <= 1).astype(float)


def generator(seed: np.ndarray, *purpose: int) -> np.random.Generator:
    """The host's random numbers for one purpose."""
    return np.random.default_rng([*seed.tolist(), *purpose])


def _mix(words: Array) -> Array:
    words = (words ^ (words >> 16)) * np.uint32(0x7FEB352D)
    words = (words ^ (words >> 15)) * np.uint32(0x846CA68B)
    return words ^ (words >> 16)

"""Sums by segment that do not depend on the order of addition, which an accelerator leaves open."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from stoqjax.arrays import Array, is_traced, segment_sum
from stoqjax.runtime.hardware import hardware
from stoqjax.runtime.ops import take

# Binary digits that a sum keeps beyond those of a float.
_GUARD_DIGITS = 9


def repeatable_sums(
    values: Float[Array, "*terms"], segments: Int[Array, "*terms"], count: int, most: int = 0
) -> Float[Array, " count"]:
    """The sum of the finite values in each segment. None has more than `most`, if that is given.

    Values are cut into whole numbers on the scale of their segment's largest, and those are added.
    """
    if hardware().is_cpu or not is_traced(values):
        return segment_sum(values.ravel(), segments.ravel(), count)
    if not most:
        most = int(np.bincount(segments.ravel()).max(initial=1))
    scales = (
        jnp.ones(count, values.dtype).at[segments].max(jnp.abs(values), mode="promise_in_bounds")
    )
    rest, digits = values / take(scales, segments), max(30 - most.bit_length(), 1)
    total = jnp.zeros(count, values.dtype)
    for done in range(0, jnp.finfo(values.dtype).nmant + _GUARD_DIGITS, digits):
        whole = jnp.round(rest * 2.0**digits)
        rest = rest * 2.0**digits - whole
        sums = (
            jnp.zeros(count, np.int32)
            .at[segments]
            .add(whole.astype(np.int32), mode="promise_in_bounds")
        )
        total += sums.astype(values.dtype) * 2.0 ** -(done + digits)
    return scales * total

"""Drawing whole paths in logarithmic depth: forward filtering and backward sampling as scans.

Filtering composes 2x2 matrices, in logarithms (Hassan, Sarkka and Garcia-Fernandez, "Temporal
parallelization of inference in hidden Markov models", 2021). Once its random number is fixed, a
node's bit is a function of the next node's, so sampling composes maps of a bit.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, Int8, Shaped

from stoqjax.arrays import Array
from stoqjax.sampling.kernels.gibbs.factors import pass_on

# Log-weights stay above this, so that a few of them add up without overflow.
_LOWEST = -1e36


def draw_paths(
    thresholds: Float[Array, "nodes chains"],
    fields: Float[Array, "nodes chains"],
    links: Float[Array, "4 nodes chains"],
    positions: Int[Array, " nodes"],
    longest: int,
) -> Int8[Array, "nodes chains"]:
    """The bits of paths that lie end to end, from the logistic noise in `thresholds`.

    `fields` are log-odds. `links` are log-weights, at most 0, of (previous node, node) = 00, 01, 10
    and 11; they are 0 where `positions` is, at the start of a path.
    """
    levels = (longest - 1).bit_length()
    # With no positive term, a forbidden state never cancels another and leaves only rounding.
    is_one = (jnp.arange(4) % 2 == 1)[:, None, None]
    own = jnp.minimum(jnp.where(is_one, fields[None], -fields[None]), 0)
    matrices = jnp.maximum(links + own, _LOWEST)

    def multiply(first: Array, second: Array, level: int) -> Array:
        a, b = first.reshape(2, 2, 1, *first.shape[1:]), second.reshape(1, 2, 2, *first.shape[1:])
        product = jnp.logaddexp(a[:, 0] + b[:, 0], a[:, 1] + b[:, 1]).reshape(first.shape)
        # Less the log-weight of the likeliest three bits, the largest entry stays near 0.
        halves = [
            jnp.maximum(first[k], first[2 + k]) + jnp.maximum(*second[2 * k : 2 * k + 2])
            for k in (0, 1)
        ]
        product = jnp.maximum(product - jnp.maximum(*halves)[None], _LOWEST)
        # A path that starts within the second part owes nothing to the first, not even rounding.
        size = 1 << level
        ends = jnp.pad(positions, (0, -len(positions) % (1 << levels)))[2 * size - 1 :: 2 * size]
        return jnp.where((ends < size)[None, :, None], second, product)

    filtered = _scan(multiply, lambda matrix, odds: pass_on(odds, matrix), matrices, levels)

    following = jnp.maximum(jnp.pad(links[:, 1:], ((0, 0), (0, 1), (0, 0))), _LOWEST)
    maps = jnp.zeros(fields.shape, np.int8)
    for bit in (0, 1):
        log_odds = filtered + (following[2 + bit] - following[bit])
        maps |= (log_odds > thresholds).astype(np.int8) << bit
    return _scan(_chained, _image, maps[::-1], levels)[::-1]


def _image(maps: Array, bits: Array) -> Array:
    """A map holds the image of 0 in its lower bit, and that of 1 in the next."""
    return maps >> bits & 1


def _chained(first: Array, second: Array, level: int) -> Array:
    return _image(second, first & 1) | _image(second, first >> 1) << 1


def _scan(
    compose: Callable[[Array, Array, int], Array],
    apply: Callable[[Array, Array], Array],
    maps: Shaped[Array, "... nodes chains"],
    levels: int,
) -> Shaped[Array, "nodes chains"]:
    """The value after each of a row of maps, of which any `2**levels` in turn forget their input.

    As in Blelloch's scan, maps are composed in pairs on the way up. Only values come down.
    """

    def values(maps: Array, level: int) -> Array:
        if level == levels:
            return apply(maps, jnp.zeros(maps.shape[-2:], maps.dtype))
        first, second = maps[..., ::2, :], maps[..., 1::2, :]
        after_second = values(compose(first, second, level), level + 1)
        after_first = apply(first, jnp.pad(after_second[:-1], ((1, 0), (0, 0))))
        return jnp.stack([after_first, after_second], axis=1).reshape(maps.shape[-2:])

    count = maps.shape[-2]
    widths = [(0, 0)] * (maps.ndim - 2) + [(0, -count % (1 << levels)), (0, 0)]
    return values(jnp.pad(maps, widths), 0)[:count]

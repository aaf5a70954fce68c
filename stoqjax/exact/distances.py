"""Distances between visible distributions. Each argument is a machine or a probability vector.

Two machines with labels are matched by them.
"""

from typing import Any

import jax
import numpy as np

from stoqjax.arrays import Array, is_traced, namespace, real_array
from stoqjax.errors import InvalidInput
from stoqjax.exact.derivatives import as_result
from stoqjax.exact.engine import is_staging
from stoqjax.exact.queries import clamped_nodes, visible_table
from stoqjax.machines.labelled_rows import Unmatched
from stoqjax.machines.labels import matched_nodes

# A vector may have been normalised in float32, or printed with few digits.
SUM_TOLERANCE = 1e-3


def total_variation(p: Any, q: Any, **options: Any) -> jax.Array:
    """`sum |p - q| / 2`. The options are those of `probabilities`."""
    xp, p, q = _vectors(p, q, options)
    return as_result(xp.abs(p - q).sum() / 2)


def kl_divergence(p: Any, q: Any, **options: Any) -> jax.Array:
    """`sum p log(p / q)` in nats, which is +inf if q forbids a state that p allows."""
    xp, p, log_q = _vectors(p, q, options, second_in_logs=True)
    allowed = p > 0
    log_ratios = xp.log(xp.where(allowed, p, 1.0)) - xp.where(allowed, log_q, 0.0)
    return as_result((p * log_ratios).sum())


def fidelity(p: Any, q: Any, **options: Any) -> jax.Array:
    """`(sum sqrt(p q))**2`: the squared overlap of the states with amplitudes sqrt(p), sqrt(q)."""
    xp, p, q = _vectors(p, q, options)
    both = (p > 0) & (q > 0)
    roots = xp.sqrt(xp.where(both, p, 1.0)) * xp.sqrt(xp.where(both, q, 1.0))
    return as_result(xp.where(both, roots, 0.0).sum() ** 2)


def _vectors(
    p: Any, q: Any, options: dict[str, Any], second_in_logs: bool = False
) -> tuple[Any, Array, Array]:
    order = matched_nodes(p, q)
    if order and (clamp := options.get("clamp")):
        for ours, theirs in zip(clamped_nodes(p, clamp), clamped_nodes(q, clamp), strict=True):
            if ours < len(order) and order[ours] != theirs:
                raise Unmatched(
                    f"position {ours} in clamp is another node in each machine", "name it by label"
                )
    p, q = _vector(p, False, options), _vector(q, second_in_logs, options)
    if order:
        q = q.reshape((2,) * len(order)).transpose(order).reshape(-1)
    if p.shape != q.shape:
        raise InvalidInput(f"the distributions have {len(p)} and {len(q)} states, which must agree")
    return namespace(p, q), p, q


def _vector(source: Any, in_logs: bool, options: dict[str, Any]) -> Array:
    if hasattr(source, "to_hbm"):
        if is_traced(source, options) or is_staging():
            return visible_table(source, in_logs, **options)
        # Nearly equal distributions differ in digits that float32 does not have.
        with jax.enable_x64(True):
            return np.asarray(visible_table(source, in_logs, **options))
    vector = real_array(source, "a probability vector")
    if vector.ndim != 1:
        raise InvalidInput(f"a probability vector must have one axis, not shape {vector.shape}")
    if not is_traced(vector) and not (
        np.all(vector >= 0) and abs(vector.sum() - 1) < SUM_TOLERANCE
    ):
        raise InvalidInput(
            "a probability vector must be non-negative and sum to 1; square amplitudes, and "
            "divide counts by their total"
        )
    xp, vector = namespace(vector), vector / vector.sum()
    if not in_logs:
        return vector
    return xp.where(vector > 0, xp.log(xp.where(vector > 0, vector, 1.0)), -np.inf)

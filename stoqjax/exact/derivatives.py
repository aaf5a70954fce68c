"""Differentiable contractions of the energy vector.

The kernels' loops are not transposed by JAX. Each derivative is another contraction instead, which
recomputes what does not fit in memory.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from stoqjax.arrays import Array, is_traced, namespace
from stoqjax.errors import InvalidInput
from stoqjax.exact.engine import Mixture, Task, contract, row_group
from stoqjax.exact.multilinear import Smooth, directional
from stoqjax.exact.plan import PLANS_KEPT, Request, scheduled_plan


def as_result(array: Array) -> jax.Array:
    """A JAX array in the default precision, made without compiling anything."""
    return array if isinstance(array, jax.core.Tracer) else jax.device_put(array)


def possible(request: Request, task: Task, *inputs: Array) -> tuple[Array, Array]:
    """`contract`, for a machine that must allow some state. Traced, it gives NaN or -1 if not."""
    log_z, value = contract(request, task, *inputs)
    if is_traced(log_z):
        missing = -1 if value.dtype == np.int8 else np.nan
        return log_z, jnp.where(jnp.all(log_z > -np.inf), value, missing)
    if np.isnan(log_z).any() or np.any(log_z == np.inf):
        raise InvalidInput("the machine has an energy that is NaN or -inf")
    if np.any(log_z == -np.inf):
        clamps = " that agrees with the clamped nodes" * bool(len(request.problem.clamped))
        raise InvalidInput(f"the factors contradict each other: every state{clamps} is forbidden")
    return log_z, value


def apply(function: jax.custom_jvp, *arguments: Any) -> Any:
    """Concrete weights go past the rule for derivatives, which would round them to float32."""
    return (function if is_traced(arguments) else function.fun)(*arguments)


def _allowed(vector: Array, tangent: Array) -> Array:
    """A forbidden entry has no derivative, and what a caller computes for it is often NaN."""
    return jnp.where(vector < np.inf, tangent, 0.0)


def _guarded(vector: Array) -> Array:
    """`vector`, with tangents of every order as `_allowed` leaves them."""
    return jnp.where(vector == np.inf, np.inf, vector) if is_traced(vector) else vector


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def log_z(request: Request, vector: Array, values: Array) -> jax.Array:
    return as_result(contract(request, Task("table"), vector, values)[0])


@log_z.defjvp
def _log_z_jvp(request: Request, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    value, gradient = log_z_and_beliefs(request, *primals)
    return value, -(gradient * _allowed(primals[0], tangents[0])).sum()


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def log_z_and_beliefs(
    request: Request, vector: Array, values: Array
) -> tuple[jax.Array, jax.Array]:
    """log Z, and the probability of each entry of the energy vector."""
    value, beliefs = possible(request, Task("beliefs"), vector, values)
    return as_result(value), as_result(beliefs)


@log_z_and_beliefs.defjvp
def _beliefs_jvp(request: Request, primals: Any, tangents: Any) -> tuple[Any, Any]:
    value, beliefs = log_z_and_beliefs(request, *primals)
    tangent = _allowed(primals[0], tangents[0])
    size, group = len(beliefs), row_group(scheduled_plan(request, backwards=True))
    function = Smooth(*_beliefs_functions(request), (size,), group)
    change = directional(function, primals[0], primals[1], tangent)
    return (value, beliefs), (-(beliefs * tangent).sum(), change)


@lru_cache(PLANS_KEPT)
def _beliefs_functions(request: Request) -> tuple[Callable[..., Array], Callable[..., Array]]:
    def beliefs(vector: Array, values: Array) -> Array:
        return contract(request, Task("beliefs"), _guarded(vector), values)[1]

    def gradient(vector: Array, values: Array, weights: Array) -> Array:
        # The Jacobian is a covariance matrix, so a forward derivative serves as its transpose.
        vector, along = jnp.asarray(vector, float), jnp.asarray(weights, float)
        return jax.jvp(lambda vector: beliefs(vector, values), (vector,), (along,))[1]

    return beliefs, gradient


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def table(request: Request, in_logs: bool, vector: Array, values: Array) -> jax.Array:
    """The distribution of the kept nodes, or its logarithm, which does not underflow."""
    logs = possible(request, Task("table"), vector, values)[1]
    return as_result(logs if in_logs else namespace(logs).exp(logs))


@table.defjvp
def _table_jvp(
    request: Request, in_logs: bool, primals: Any, tangents: Any
) -> tuple[jax.Array, jax.Array]:
    value = table(request, in_logs, *primals)
    group = row_group(scheduled_plan(request, backwards=True))
    function = Smooth(*_table_functions(request), value.shape, group)
    change = directional(function, primals[0], primals[1], _allowed(primals[0], tangents[0]))
    if in_logs:
        return value, jnp.where(value > -np.inf, change, 0.0)
    return value, jnp.where(value >= np.finfo(value.dtype).tiny, value * change, 0.0)


@lru_cache(PLANS_KEPT)
def _table_functions(request: Request) -> tuple[Callable[..., Array], Callable[..., Array]]:
    def logs(vector: Array, values: Array) -> Array:
        return contract(request, Task("table"), _guarded(vector), values)[1]

    def gradient(vector: Array, values: Array, weights: Array) -> Array:
        vector, mixture = _guarded(vector), Mixture(weights)
        if scheduled_plan(request, backwards=True).plan.sliced:
            mixture = Mixture(weights, contract(request, Task("table"), vector, values))
        return contract(request, Task("given"), vector, values, mixture)[1]

    return logs, gradient

"""Differentiable contractions of the energy vector.

The kernels' loops are not transposed by JAX. Each derivative is another contraction instead, which
recomputes what does not fit in memory.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from stoqjax.arrays import Array, is_traced, namespace
from stoqjax.errors import InvalidInput
from stoqjax.exact.engine import Mixture, Task, contract
from stoqjax.exact.plan import Request, program


def as_result(array: Array) -> jax.Array:
    """A JAX array in the default precision, made without compiling anything."""
    return array if is_traced(array) else jax.device_put(array)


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


def _allowed(vector: Array, tangent: Array) -> Array:
    """A forbidden entry has no derivative, and what a caller computes for it is often NaN."""
    return jnp.where(vector < np.inf, tangent, 0.0)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def log_z(request: Request, vector: Array, values: Array) -> jax.Array:
    return as_result(contract(request, Task("table"), vector, values)[0])


@log_z.defjvp
def _log_z_jvp(request: Request, primals: Any, tangents: Any) -> tuple[Array, Array]:
    value, gradient = log_z_and_beliefs(request, *primals)
    return value, -(gradient * _allowed(primals[0], tangents[0])).sum()


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def log_z_and_beliefs(request: Request, vector: Array, values: Array) -> tuple[Array, Array]:
    """log Z, and the probability of each entry of the energy vector."""
    value, beliefs = possible(request, Task("beliefs"), vector, values)
    return as_result(value), as_result(beliefs)


def _beliefs_forwards(request: Request, vector: Array, values: Array) -> tuple[Any, Any]:
    return log_z_and_beliefs(request, vector, values), (vector, values)


def _beliefs_backwards(request: Request, inputs: Any, cotangents: Any) -> tuple[Array, None]:
    # The Jacobian is a covariance matrix, so a forward derivative serves as its transpose.
    vector, values = jnp.asarray(inputs[0]), inputs[1]
    (_, beliefs), (_, change) = jax.jvp(
        lambda vector: contract(request, Task("beliefs"), vector, values),
        (vector,),
        (_allowed(vector, cotangents[1]),),
    )
    return change - cotangents[0] * beliefs, None


log_z_and_beliefs.defvjp(_beliefs_forwards, _beliefs_backwards)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def table(request: Request, in_logs: bool, vector: Array, values: Array) -> jax.Array:
    """The distribution of the kept nodes, or its logarithm, which does not underflow."""
    return _table_forwards(request, in_logs, vector, values)[0]


def _table_forwards(request: Request, in_logs: bool, *inputs: Array) -> tuple[Array, Any]:
    log_z, logs = possible(request, Task("table"), *inputs)
    return as_result(logs if in_logs else namespace(logs).exp(logs)), (inputs, log_z, logs)


def _table_backwards(request: Request, in_logs: bool, saved: Any, cotangent: Array) -> Any:
    (vector, values), log_z, logs = saved
    if not is_traced(vector, values) and program(request, backwards=True).plan.sliced:
        # JAX may have rounded what was saved to float32, which is too coarse to weigh slices.
        log_z, logs = contract(request, Task("table"), vector, values)
    xp = namespace(logs, cotangent)
    cotangent, probabilities = xp.asarray(cotangent), xp.exp(logs)
    if in_logs:
        cotangent = xp.where(logs > -np.inf, cotangent, 0.0)
    else:
        is_shown = probabilities >= np.finfo(cotangent.dtype).tiny
        cotangent = probabilities * xp.where(is_shown, cotangent, 0.0)
    mixture = Mixture(probabilities * cotangent.sum() - cotangent, log_z, logs)
    return as_result(contract(request, Task("given"), vector, values, mixture)[1]), None


table.defvjp(_table_forwards, _table_backwards)

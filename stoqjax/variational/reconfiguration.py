"""Stochastic reconfiguration: imaginary time, projected on the parameters of an ansatz.

The step solves `O d = -E` by damped least squares, over the centred derivatives O and energies E of
the rows. The damping pulls towards a share of the last step rather than towards zero (SPRING, by
Goldshlager, Abrahamsen and Lin).
"""

from functools import partial
from itertools import pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_factor, cho_solve

from stoqjax.arrays import Array
from stoqjax.quantum.local_energy import LocalEnergy
from stoqjax.runtime.loops import loop
from stoqjax.runtime.random import Stream
from stoqjax.runtime.sharding import ShareProgram
from stoqjax.variational.ansatz import Ansatz
from stoqjax.variational.rows import Rows, all_rows, sampled_rows, sweep

CHUNK_STEPS = 16
# The most that one step may move the normalised state, and the field on a unit.
_TRUST, _SWING = 0.2, 0.03
_MOMENTUM = 0.9


class Task(NamedTuple):
    """Up to `CHUNK_STEPS` steps. With a `rate` of 0 they only measure."""

    ansatz: Ansatz
    local: LocalEnergy
    seed: Array
    count: Array
    rate: Array
    damping: Array


class State(NamedTuple):
    """`spins` is None when all states are summed."""

    parameters: Array
    direction: Array
    spins: Array | None


@ShareProgram
@jax.default_matmul_precision("highest")
def descend(task: Task, state: State) -> tuple[State, Array, Array]:
    """The state after the steps, their mean parameters, and the energies (steps, chains)."""
    ansatz = task.ansatz

    def step(turn: Array, carry: tuple[State, Array, Array]) -> tuple[State, Array, Array]:
        (parameters, direction, spins), total, record = carry
        layers = ansatz.layers(parameters)
        if spins is None:
            rows = all_rows(ansatz, layers, task.local)
            energies = (rows.shares @ rows.energies)[None]
        else:
            stream = Stream.of(task.seed, jnp.arange(spins.shape[2], dtype=jnp.uint32)).at(turn)
            spins = sweep(layers, stream, spins, ansatz.ones is not None)
            rows = sampled_rows(layers, task.local, spins)
            energies = rows.energies

        def update(_: Array, values: tuple[Array, Array]) -> tuple[Array, Array]:
            new, length = _direction(ansatz, rows, _MOMENTUM * values[1], task.damping)
            # A unit's effect grows as its weights squared, which the first limit does not see.
            swing = jnp.sqrt(jnp.maximum(ansatz.sizes[0] * jnp.mean(new**2), jnp.max(new**2)))
            new /= jnp.maximum(1, task.rate * jnp.maximum(length / _TRUST, swing / _SWING))
            return values[0] + task.rate * new, new

        moved = loop((task.rate > 0).astype(np.int32), update, (parameters, direction))
        record = jax.lax.dynamic_update_index_in_dim(record, energies, turn, 0)
        return State(moved[0], moved[1], spins), total + parameters, record

    record = jnp.zeros((CHUNK_STEPS, 1 if state.spins is None else state.spins.shape[2]))
    state, total, record = loop(task.count, step, (state, 0 * state.parameters, record))
    return state, total / task.count, record


def _direction(ansatz: Ansatz, rows: Rows, prior: Array, damping: Array) -> tuple[Array, Array]:
    """The step per unit of time, and how far that moves the state."""
    roots, n_rows = jnp.sqrt(rows.shares), len(rows.shares)
    weigh = partial(_weigh, rows.shares)
    target = -weigh(rows.energies)
    if rows.means is not None and ansatz.order == 1 and n_rows < len(prior):
        means = rows.means

        def outputs(parameters: Array) -> Array:
            weights, biases = ansatz.layers(parameters)
            pairs = zip(means, weights, means[1:], strict=False)
            total = sum(((lower @ matrix) * upper).sum(axis=1) for lower, matrix, upper in pairs)
            return weigh(total + sum(m @ bias for m, bias in zip(means, biases, strict=True)))

        # Derivatives are outer products, so their overlaps need no Jacobian.
        overlaps = [mean @ mean.T for mean in means]
        gram = sum(a * b for a, b in pairwise(overlaps))
        gram = weigh(weigh(gram + sum(overlaps) * ansatz.has_biases).T)
        residual = target - outputs(prior)
        dual = _solve(gram, residual, damping, roots)
        (change,) = jax.linear_transpose(outputs, prior)(dual)
        return prior + change, jnp.linalg.norm(target - residual + gram @ dual)

    jacobian = weigh(rows.jacobian if rows.means is None else ansatz.jacobian(rows.means))
    residual = target - jacobian @ prior
    if n_rows < len(prior):
        direction = prior + _solve(jacobian @ jacobian.T, residual, damping, roots) @ jacobian
    else:
        direction = prior + _solve(jacobian.T @ jacobian, residual @ jacobian, damping, 0 * prior)
    return direction, jnp.linalg.norm(jacobian @ direction)


def _weigh(shares: Array, values: Array) -> Array:
    """Centres the rows of `values`, and scales each by the root of its share."""
    roots = jnp.sqrt(shares).reshape(-1, *[1] * (values.ndim - 1))
    return roots * (values - (shares @ values)[None])


def _solve(gram: Array, vector: Array, damping: Array, null: Array) -> Array:
    """`null` is a known null vector, which is lifted. Rounding sets a floor to the damping."""
    shift = damping + 4 * jnp.finfo(gram.dtype).eps * jnp.trace(gram)
    lifted = gram + jnp.outer(null, null) + shift * jnp.eye(len(gram))
    return cho_solve(cho_factor(lifted, lower=True), vector)

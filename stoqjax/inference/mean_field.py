"""Mean-field inference in a DBM (Salakhutdinov and Hinton, 2009)."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp

from stoqjax.arrays import Array
from stoqjax.machines import DBM, RBM

Means = tuple[jax.Array, ...]


@partial(jax.jit, static_argnames="sweeps")
def mean_field(
    dbm: DBM | RBM,
    visible: Array,
    sweeps: int = 10,
    *,
    start: Sequence[Array] | None = None,
    tolerance: float | None = None,
) -> Means:
    """The means, shape (..., size), of each hidden layer given `visible`, shape (..., n_visible).

    A sweep sets each layer in turn, from the bottom up, to `sigmoid(bias + neighbours' pull)`,
    which never lowers the variational bound. `start` holds first means for the hidden layers, a
    vector or one row per input each; by default they are 1/2. With a `tolerance`, sweeps end early
    once no mean moves by more, and the result is no longer differentiable in reverse mode.
    With one hidden layer the means are exact. The input is not checked.
    """
    dbm = dbm.as_dbm() if isinstance(dbm, RBM) else dbm
    if not dbm.weights:
        return ()
    shapes = [(*visible.shape[:-1], size) for size in dbm.sizes[1:]]
    drives = [jnp.broadcast_to(*pair) for pair in zip(dbm.biases[1:], shapes, strict=True)]
    drives[0] = drives[0] + visible.astype(float) @ dbm.weights[0]
    if len(drives) == 1:
        return (jax.nn.sigmoid(drives[0]),)
    upward = dbm.weights[1:]
    downward = [matrix.T for matrix in upward]

    def sweep(old: Means) -> Means:
        means = list(old)
        for layer, field in enumerate(drives):
            if layer:
                field = field + means[layer - 1] @ upward[layer - 1]
            if layer < len(upward):
                field = field + means[layer + 1] @ downward[layer]
            means[layer] = jax.nn.sigmoid(field)
        return tuple(means)

    first = tuple(
        jnp.broadcast_to(jnp.asarray(means, drives[0].dtype), shape)
        for means, shape in zip(start or [0.5] * len(shapes), shapes, strict=True)
    )
    if tolerance is None:
        return jax.lax.fori_loop(0, sweeps, lambda _, means: sweep(means), first)

    def checked_sweep(carry: tuple[Array, Array, Means]) -> tuple[Array, Array, Means]:
        done, _, old = carry
        new = sweep(old)
        moves = [jnp.abs(a - b).max(initial=0) for a, b in zip(new, old, strict=True)]
        return done + 1, jnp.stack(moves).max() > tolerance, new

    return jax.lax.while_loop(
        lambda carry: (carry[0] < sweeps) & carry[1], checked_sweep, (0, jnp.array(True), first)
    )[2]

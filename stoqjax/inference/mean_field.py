"""Mean-field inference in a DBM (Salakhutdinov and Hinton, 2009), and on any graph."""

from collections.abc import Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int8, Shaped

from stoqjax import graphs
from stoqjax.arrays import Array
from stoqjax.inference.blocks import entries_at_once
from stoqjax.inference.checks import decoded
from stoqjax.machines import DBM, RBM, BoltzmannMachine, Ising
from stoqjax.machines.labels import in_node_order
from stoqjax.machines.spins import to_bits
from stoqjax.runtime.hardware import hardware
from stoqjax.runtime.loops import loop
from stoqjax.runtime.ops import working_precision
from stoqjax.runtime.programs import program

Means: TypeAlias = tuple[Float[jax.Array, "*rows nodes"], ...]

# An accelerator waits for the host at each test of whether all rows have settled.
_SWEEPS_PER_WAIT = 8


def mean_field(
    dbm: DBM | RBM,
    visible: Shaped[Array, "*rows visible"],
    sweeps: int = 10,
    *,
    start: Sequence[Array] | None = None,
    tolerance: float | None = None,
) -> Means:
    """The means of each hidden layer given the `visible` one.

    A sweep sets each layer in turn, from the bottom up, to `sigmoid(bias + neighbours' pull)`,
    which never lowers the variational bound. `start` holds first means for the hidden layers, a
    vector or one row per input each; by default they are 1/2. With a `tolerance`, a row's sweeps
    end once none of its means moves by more, and reverse mode cannot differentiate the result.
    With one hidden layer the means are exact. Rows of spins or of the levels 0/255 are read as
    bits, and other rows as means.
    """
    return _of_any_coding(dbm, in_node_order(dbm, visible), sweeps, start, tolerance)


@program(static=(2,))
@jax.default_matmul_precision("highest")
def _of_any_coding(
    dbm: DBM | RBM,
    visible: Array,
    sweeps: int,
    start: Sequence[Array] | None,
    tolerance: float | None,
) -> Means:
    return layer_means(dbm, decoded(visible)[0], sweeps, start, tolerance)


def layer_means(
    dbm: DBM | RBM,
    visible: Shaped[Array, "*rows visible"],
    sweeps: int,
    start: Sequence[Array] | None = None,
    tolerance: float | None = None,
) -> Means:
    """`mean_field` of bits, for use inside a compiled program and at its precision."""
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
        for means, shape in zip(start or [np.array(0.5)] * len(shapes), shapes, strict=True)
    )
    if tolerance is None:
        return loop(sweeps, lambda _, means: sweep(means), first)

    def checked_sweep(
        carry: tuple[jax.Array, jax.Array, Means],
    ) -> tuple[jax.Array, jax.Array, Means]:
        done, is_moving, old = carry
        new = tuple(jnp.where(is_moving[..., None], *p) for p in zip(sweep(old), old, strict=True))
        moves = [jnp.abs(a - b).max(axis=-1, initial=0) for a, b in zip(new, old, strict=True)]
        return done + 1, (jnp.stack(moves).max(axis=0) > tolerance) & (done + 1 < sweeps), new

    count = 1 if hardware().is_cpu else _SWEEPS_PER_WAIT
    return jax.lax.while_loop(
        lambda carry: carry[1].any(),
        lambda carry: loop(count, lambda _, carry: checked_sweep(carry), carry),
        (jnp.int32(0), jnp.full(visible.shape[:-1], sweeps > 0), first),
    )[2]


def graph_mean_field(
    machine: BoltzmannMachine | Ising,
    rows: Int8[np.ndarray, "rows visible"],
    sweeps: int,
    tolerance: float,
) -> Float[np.ndarray, "rows hidden"]:
    """One colour of hidden nodes at a time, on the host: a graph may have hundreds of colours."""
    from scipy import sparse
    from scipy.special import expit

    graph, n_visible = to_bits(machine) if isinstance(machine, Ising) else machine, rows.shape[1]
    biases, shape = np.asarray(graph.biases)[n_visible:, None], (graph.n_nodes, graph.n_nodes)
    weights = sparse.csr_array((np.asarray(graph.weights), graph.edges.T), shape)
    weights = (weights + weights.T)[n_visible:]
    among = weights[:, n_visible:]
    colours = graphs.colour(graph.n_hidden, np.transpose(among.nonzero()))
    classes = [(colours == colour, among[colours == colour]) for colour in np.unique(colours)]
    result = working_precision(np.zeros((len(rows), graph.n_hidden)))
    for start in range(0, len(rows), step := 1 + entries_at_once() // 16 // graph.n_nodes):
        drive = biases + weights[:, :n_visible] @ rows[start : start + step].T
        means, moving = np.full(drive.shape, 0.5), start + np.arange(drive.shape[1])
        for _ in range(sweeps):
            before = means.copy()
            for members, matrix in classes:
                means[members] = expit(drive[members] + matrix @ means)
            result[moving], goes_on = means.T, (np.abs(means - before) > tolerance).any(axis=0)
            means, drive, moving = means[:, goes_on], drive[:, goes_on], moving[goes_on]
            if not len(moving):
                break
    return result

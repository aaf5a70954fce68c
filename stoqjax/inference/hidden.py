"""What the hidden nodes make of each row: features, and the variational bound."""

import math
import os
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np

from stoqjax import exact, graphs
from stoqjax.arrays import Array
from stoqjax.errors import InvalidInput, NotConverged
from stoqjax.exact.derivatives import possible
from stoqjax.exact.engine import Task
from stoqjax.exact.queries import checked_query
from stoqjax.inference.blocks import as_layers, padded_blocks, row_width, rowwise
from stoqjax.inference.checks import n_visible_of
from stoqjax.inference.mean_field import mean_field
from stoqjax.machines import DBM, BoltzmannMachine, Ising, Machine
from stoqjax.runtime.ops import working_precision
from stoqjax.sampling.log_z import estimate_log_z, visible_rows
from stoqjax.stats import Estimate

METHODS = (None, "exact", "mean_field")
_SWEEPS, _TOLERANCE = 200, 1e-3
# The contraction of one row that is still preferred to mean field: about a millisecond.
_CHEAP_WORK, _CHEAP_WIDTH = 3e6, 16
_ENTRIES_AT_ONCE = 1 << 22


def features(machine: Machine, data: Array, *, method: str | None = None) -> np.ndarray:
    """P(hidden node = 1 | row), shape (..., n_hidden), for rows of shape (..., n_visible).

    They are exact for an RBM, for an HBM, and wherever the hidden nodes are cheap to contract.
    Otherwise they are the mean-field means. The machine alone decides this, so training and test
    rows are treated alike; `method`, "exact" or "mean_field", overrides the choice.
    """
    if method not in METHODS:
        raise InvalidInput(f"method must be one of {METHODS}, not {method!r}")
    rows, shape = visible_rows(data, n_visible_of(machine))
    dbm, is_pairwise = as_layers(machine), isinstance(machine, BoltzmannMachine | Ising)
    if method == "mean_field" and not (dbm or is_pairwise):
        raise InvalidInput("mean field needs an RBM, a DBM, a BoltzmannMachine or an Ising")
    if dbm and len(dbm.weights) == 1:
        means = _layer_means(dbm, rows, row_width(dbm))
    elif method == "exact" or not (dbm or is_pairwise) or (not method and _is_cheap(machine)):
        means = _exact_means(machine, rows)
    elif dbm:
        means = _layer_means(dbm, rows, row_width(dbm))
    else:
        means = _graph_means(machine, rows)
    return means.reshape(*shape, means.shape[1])


def lower_bound(
    key: Array,
    dbm: Machine,
    data: Array,
    atol: float = 0.1,
    *,
    method: str | None = None,
    max_updates: float | None = None,
    checkpoint: str | os.PathLike | None = None,
    progress: bool | None = None,
) -> Estimate:
    """The mean over rows of `entropy(q) - E_q[energy] - log Z`, with q from mean field.

    It lies below the log-likelihood of a DBM (Salakhutdinov and Hinton, 2009), and equals that of
    an RBM. The error and the options are those of `estimate_log_z`.
    """
    rows = visible_rows(data, n_visible_of(dbm))[0]
    if not (layers := as_layers(dbm)):
        raise InvalidInput(
            f"lower_bound needs a DBM with hidden layers or an RBM, not {dbm!r:.60}; "
            "log_likelihood takes any machine"
        )
    bounds = _log_weight_bounds(layers, rows, row_width(layers))
    weight = bounds.sum(dtype=float) / max(len(rows), 1) - float(layers.offset)
    try:
        log_z = estimate_log_z(
            key,
            dbm,
            atol,
            data=rows,
            method=method,
            max_updates=max_updates,
            checkpoint=checkpoint,
            progress=progress,
        )
    except NotConverged as error:
        partial = error.partial and Estimate(weight - error.partial.value, error.partial.error)
        raise NotConverged(f"log Z: {error}", partial) from None
    return Estimate(float(weight - log_z.value), log_z.error)


def _settled(dbm: DBM, bits: Array) -> tuple[Array, ...]:
    return mean_field(dbm, bits, _SWEEPS, tolerance=_TOLERANCE)


@rowwise
def _layer_means(dbm: DBM, bits: Array) -> Array:
    return jnp.concatenate(_settled(dbm, bits), axis=1)


@rowwise
def _log_weight_bounds(dbm: DBM, bits: Array) -> Array:
    """Without the machine's offset, which would cost precision."""
    layers, entropy = (bits, *_settled(dbm, bits)), jax.scipy.special.entr
    total = sum(means @ bias for means, bias in zip(layers, dbm.biases, strict=True))
    for (lower, upper), matrix in zip(pairwise(layers), dbm.weights, strict=True):
        total += (lower @ matrix * upper + entropy(upper) + entropy(1 - upper)).sum(axis=1)
    return total


def _all_visible(machine: Machine) -> dict[int, int]:
    return dict.fromkeys(range(n_visible_of(machine)), 0)


def _is_cheap(machine: Machine) -> bool:
    cost = exact.cost(machine, clamp=_all_visible(machine), max_width=_CHEAP_WIDTH)
    return cost.work <= _CHEAP_WORK


def _exact_means(machine: Machine, rows: np.ndarray) -> np.ndarray:
    query = checked_query(machine, _all_visible(machine))
    vector, n_hidden = query.inputs[0], query.hbm.n_hidden
    parts = [np.zeros((0 if n_hidden else len(rows), n_hidden))]
    for block in padded_blocks(rows, _ENTRIES_AT_ONCE // len(vector)) if n_hidden else ():
        beliefs = possible(query.request, Task("beliefs"), vector, block)[1]
        # The vector ends with the two entries of each node.
        parts.append(beliefs[:, 1 - 2 * n_hidden :: 2].copy())
    return working_precision(np.concatenate(parts)[: len(rows)])


def _graph_means(machine: Machine, rows: np.ndarray) -> np.ndarray:
    """Mean field on any graph, one colour of hidden nodes at a time."""
    from scipy import sparse
    from scipy.special import expit

    hbm, n_visible = machine.to_hbm(), rows.shape[1]
    biases, weights = np.zeros(hbm.n_nodes), sparse.csr_array((hbm.n_nodes, hbm.n_nodes))
    for nodes, tables in hbm.groups:
        for place, column in enumerate(nodes.T[::-1]):
            biases += np.bincount(column, tables[:, 0] - tables[:, 1 << place], hbm.n_nodes)
        if nodes.shape[1] == 2:
            weights = sparse.csr_array((tables @ [-1, 1, 1, -1], nodes.T), weights.shape)
    weights = (weights + weights.T)[n_visible:]
    among = weights[:, n_visible:]
    colours = graphs.colour(hbm.n_hidden, np.transpose(among.nonzero()))
    classes = [(colours == colour, among[colours == colour]) for colour in np.unique(colours)]
    result = working_precision(np.zeros((len(rows), hbm.n_hidden)))
    for start in range(0, len(rows), step := math.ceil(_ENTRIES_AT_ONCE / 16 / hbm.n_nodes)):
        drive = biases[n_visible:, None] + weights[:, :n_visible] @ rows[start : start + step].T
        means = np.full(drive.shape, 0.5)
        for _ in range(_SWEEPS):
            before = means.copy()
            for members, matrix in classes:
                means[members] = expit(drive[members] + matrix @ means)
            if np.abs(means - before).max(initial=0) <= _TOLERANCE:
                break
        result[start : start + step] = means.T
    return result

"""Exact conditional draws from a dense RBM, by listing its hidden states or a row's missing bits.

Work is counted in node updates, like that of chains.
"""

import numpy as np

from stoqjax.arrays import bit_table
from stoqjax.machines import RBM

_MOST_HIDDEN, _MOST_MISSING = 24, 14
_SOFTPLUS_WORK, _PRODUCT_WORK, _STATE_WORK = 20.0, 0.05, 20.0
_STATES_AT_ONCE, _ENTRIES_AT_ONCE = 1 << 10, 1 << 21


def draw_cheap_rows(
    rng: np.random.Generator, rbm: RBM, bits: np.ndarray, missing: np.ndarray, work: float
) -> np.ndarray:
    """Fill in, in place, the rows that take at most `work` each, and return the mask of those."""
    weights = np.asarray(rbm.weights, float)
    arrays = weights, np.asarray(rbm.visible_bias, float), np.asarray(rbm.hidden_bias, float)
    counts, columns = missing.sum(axis=1), missing.any(axis=0).sum()
    by_hidden = np.inf
    if rbm.n_hidden <= _MOST_HIDDEN:
        per_state = _STATE_WORK + columns * (_PRODUCT_WORK + _SOFTPLUS_WORK / len(bits))
        by_hidden = 2.0**rbm.n_hidden * per_state
    by_missing = 2.0 ** counts.clip(max=99) * (1 + rbm.n_hidden) * _SOFTPLUS_WORK
    is_short = (counts <= _MOST_MISSING) & (by_missing <= min(work, by_hidden))
    for count in np.unique(counts[is_short]).tolist():
        rows = np.flatnonzero(counts == count)
        step = max(1, (_ENTRIES_AT_ONCE >> count) // (1 + rbm.n_hidden))
        for part in np.split(rows, range(step, len(rows), step)):
            bits[part] = _over_missing(rng, *arrays, bits[part], missing[part])
    if by_hidden > work or is_short.all():
        return is_short
    bits[~is_short] = _over_hidden(rng, *arrays, bits[~is_short], missing[~is_short])
    return np.ones(len(bits), bool)


def _over_missing(
    rng: np.random.Generator,
    weights: np.ndarray,
    visible_bias: np.ndarray,
    hidden_bias: np.ndarray,
    bits: np.ndarray,
    missing: np.ndarray,
) -> np.ndarray:
    """For rows that all miss equally many bits."""
    columns = np.nonzero(missing)[1].reshape(len(bits), -1)
    states = bit_table(columns.shape[1]).astype(float)
    fields = ((bits * ~missing) @ weights + hidden_bias)[:, None] + states @ weights[columns]
    chosen = _choose(rng, visible_bias[columns] @ states.T + _softplus(fields).sum(axis=2))[0]
    np.put_along_axis(bits, columns, states[chosen], axis=1)
    return bits


def _over_hidden(
    rng: np.random.Generator,
    weights: np.ndarray,
    visible_bias: np.ndarray,
    hidden_bias: np.ndarray,
    bits: np.ndarray,
    missing: np.ndarray,
) -> np.ndarray:
    """Draw the hidden layer with the missing bits summed out, and then those."""
    columns, n_states = missing.any(axis=0), 1 << len(hidden_bias)
    # Each row's log-weights are these numbers times those of a state.
    of_rows = np.hstack([(bits * ~missing) @ weights + hidden_bias, missing[:, columns]])
    hidden, total = np.zeros((len(bits), len(hidden_bias))), np.full(len(bits), -np.inf)
    for start in range(0, n_states, _STATES_AT_ONCE):
        numbers = np.arange(start, min(start + _STATES_AT_ONCE, n_states))
        states = (numbers[:, None] >> np.arange(len(hidden_bias)) & 1).astype(float)
        summed = _softplus(states @ weights[columns].T + visible_bias[columns])
        chosen, mass = _choose(rng, of_rows @ np.hstack([states, summed]).T)
        total = np.logaddexp(total, mass)
        is_taken = rng.random(len(bits)) < np.exp(mass - total)
        hidden[is_taken] = states[chosen[is_taken]]
    return np.where(
        missing, rng.logistic(size=bits.shape) < hidden @ weights.T + visible_bias, bits
    )


def _choose(rng: np.random.Generator, logs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A column for each row of log-weights, which are overwritten, and the row's log-sum."""
    top = logs.max(axis=1, keepdims=True)
    # The floor spares the slow arithmetic of subnormal numbers.
    np.maximum(np.subtract(logs, top, out=logs), -100, out=logs)
    sums = np.cumsum(np.exp(logs, out=logs), axis=1, out=logs)
    chosen = (sums > rng.random(top.shape) * sums[:, -1:]).argmax(axis=1)
    return chosen, top[:, 0] + np.log(sums[:, -1])


def _softplus(x: np.ndarray) -> np.ndarray:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))

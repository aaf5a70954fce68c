"""Turning whatever `fit` is given as its target into rows, and perhaps a stream of further rows."""

import numbers
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from stoqjax import exact, sampling
from stoqjax.arrays import Key, as_bits, real_array
from stoqjax.errors import InvalidInput, TooLarge
from stoqjax.machines.labels import in_node_order, matched_nodes, named_after
from stoqjax.training.data.rows import Rows
from stoqjax.training.data.streams import Reader
from stoqjax.training.networks.parametrisation import Model

# A machine with so few visible nodes is tabulated if that is cheap. Any other is sampled.
_WIDEST_TABLE = 20
_TABLE_WORK = 1e9
MACHINE_SAMPLES = 200_000


class Target(NamedTuple):
    """The rows to hold in memory, and the stream that continues them, if any.

    `model` has its own labels, or else those of the data, and the columns are in its order.
    """

    rows: Rows
    stream: Reader | None
    model: Model


def read_target(key: Key, data: Any, weights: Any, model: Model, name: str = "data") -> Target:
    def ordered(batch: Any) -> Any:
        nonlocal model
        model = named_after(model, batch)
        return in_node_order(model, batch, name)

    width, weights = model.n_visible, _in_row_order(weights, data)
    data = getattr(data, "distribution", data) if not _is_array(data) else data
    data = ordered(data.visible if isinstance(data, sampling.Samples) else data)
    stream = None
    if hasattr(data, "to_hbm") or _is_batches(data):
        if weights is not None:
            raise InvalidInput("weights go with an array of rows, not with batches or a machine")
        if hasattr(data, "to_hbm"):
            return Target(_machine_rows(key, data, model), None, model)
        stream = Reader(data, lambda batch: _batch_rows(batch, width, ordered), width)
        data, stream = stream.head, None if stream.has_ended else stream
    elif _is_vector(data) and len(data) != width and weights is None:
        return Target(_table_rows(np.asarray(real_array(data, name)), width), None, model)
    bits = as_rows(data, width, name)
    rows = Rows(bits, np.ones(len(bits))) if weights is None else _weighted(bits, weights)
    return Target(rows if stream else rows.merged(), stream, model)


def _in_row_order(weights: Any, data: Any) -> Any:
    """A Series is matched to a frame's rows by its index."""
    index, rows = (getattr(part, "index", None) for part in (weights, data))
    if not (index is not None and all(hasattr(one, "get_indexer") for one in (index, rows))):
        return weights
    if index.equals(rows):
        return weights
    remedy = "give both one index, or pass np.asarray of the weights to take them as they stand"
    if not index.is_unique:
        raise InvalidInput(
            f"the index of weights has repeats, and differs from the data's; {remedy}"
        )
    places = index.get_indexer(rows)
    if (places < 0).any():
        raise InvalidInput(
            f"weights has no entry for the row {data.index[places.argmin()]}; {remedy}"
        )
    return np.asarray(weights)[places]


def as_rows(data: Any, width: int, name: str) -> np.ndarray:
    """Bits (rows, width), from rows or from images with that many pixels."""
    if isinstance(data, str | bytes) or hasattr(data, "__fspath__"):
        raise InvalidInput(f"{name} must be bits, not a path; read it with io.read_samples")
    bits = as_bits(data, name)
    if not bits.size:
        raise InvalidInput(f"{name} must have at least one row")
    if bits.ndim < 2 or (bits.shape[-1] != width and bits[0].size != width):
        raise InvalidInput(
            f"{name} must have shape (rows, {width}), one column for each visible node, "
            f"not {bits.shape}"
        )
    return bits.reshape(-1, width)


def _is_array(data: Any) -> bool:
    return hasattr(data, "shape") or hasattr(data, "__array__")


def _is_vector(data: Any) -> bool:
    if isinstance(data, list | tuple):
        return bool(data) and isinstance(data[0], numbers.Number)
    return len(getattr(data, "shape", ())) == 1


def _is_batches(data: Any) -> bool:
    if isinstance(data, list | tuple):
        return _holds_matrices(data) or (bool(data) and _holds_matrices(data[0]))
    if isinstance(data, dict):
        raise InvalidInput("data cannot be a dict; pass its rows as data and its counts as weights")
    return isinstance(data, Iterable) and not _is_array(data) and not isinstance(data, str | bytes)


def _holds_matrices(items: Any) -> bool:
    is_filled = isinstance(items, list | tuple) and bool(items)
    return is_filled and len(getattr(items[0], "shape", ())) > 1


def _batch_rows(batch: Any, width: int, ordered: Callable[[Any], Any]) -> np.ndarray:
    if _holds_matrices(batch):
        if len(batch) > 1:
            raise InvalidInput("each batch must be one array of bits; drop the labels beside it")
        batch = batch[0]
    bits = as_bits(ordered(batch), "a batch of data")
    if not bits.size or bits.size == width:
        return bits.reshape(-1, width)
    return as_rows(bits, width, "a batch of data")


def _weighted(bits: np.ndarray, weights: Any) -> Rows:
    counts = _masses(np.asarray(real_array(weights, "weights")), "weights")
    if counts.shape != (len(bits),):
        raise InvalidInput(f"weights must have shape ({len(bits)},), one a row, not {counts.shape}")
    if np.all(counts == np.rint(counts)):
        return Rows(bits, counts)
    rows = Rows(bits, counts, is_exact=True).merged()
    is_table = bits.shape[1] <= _WIDEST_TABLE and len(rows) == np.count_nonzero(counts)
    if is_table and abs(counts.sum() - 1) < 1e-3:
        return rows
    # Unequal weights leave fewer observations than rows (Kish's effective sample size).
    counts = counts / counts.max()
    return Rows(bits, counts * counts.sum() / (counts @ counts))


def _masses(values: np.ndarray, name: str) -> np.ndarray:
    if not (np.isfinite(values).all() and np.all(values >= 0) and values.any()):
        raise InvalidInput(f"{name} must be finite, not negative and not all zero")
    return values


def _table_rows(table: np.ndarray, width: int) -> Rows:
    if width > 62 or len(table) != 1 << width:
        raise InvalidInput(
            f"data must be rows of shape (rows, {width}) or 2**{width} probabilities, "
            f"not a vector of length {len(table)}"
        )
    _masses(table, "probabilities")
    is_counts = table.sum() > 1 and np.all(table == np.rint(table))
    if not is_counts and abs(table.sum() - 1) > 1e-3:
        raise InvalidInput(
            f"probabilities must sum to 1, not {table.sum():.4g}; normalise them, or square them "
            "if they are amplitudes"
        )
    states = np.flatnonzero(table)
    bits = np.empty((len(states), width), np.int8)
    for column in range(width):
        bits[:, column] = (states >> (width - 1 - column)) & 1
    return Rows(bits, table[states], is_exact=not is_counts)


def _machine_rows(key: Key, machine: Any, model: Model) -> Rows:
    width, order = model.n_visible, matched_nodes(model, machine)
    if machine.n_visible != width:
        raise InvalidInput(
            f"the target has {machine.n_visible} visible nodes, but the model has {width}"
        )
    if width <= _WIDEST_TABLE:
        try:
            with jax.enable_x64(True):
                table = np.asarray(exact.probabilities(machine, max_work=_TABLE_WORK))
            if order:
                table = table.reshape((2,) * width).transpose(order).ravel()
            return _table_rows(table, width)
        except TooLarge:
            pass
    bits = np.asarray(sampling.sample(key, machine, MACHINE_SAMPLES).visible)
    return Rows(bits.take(order, axis=1) if order else bits, np.ones(len(bits))).merged()

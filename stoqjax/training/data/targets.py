"""Turning whatever `fit` is given as its target into rows, and perhaps a stream of further rows."""

import numbers
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import jax
import numpy as np

from stoqjax import exact, sampling
from stoqjax.arrays import Key, as_bits, real_array
from stoqjax.errors import InvalidInput, TooLarge
from stoqjax.machines.labels import in_node_order
from stoqjax.training.data.rows import Rows
from stoqjax.training.data.streams import Reader
from stoqjax.training.networks.parametrisation import Model

# A machine with so few visible nodes is tabulated if that is cheap. Any other is sampled.
_WIDEST_TABLE = 20
_TABLE_WORK = 1e9
MACHINE_SAMPLES = 200_000


def read_target(
    key: Key, data: Any, weights: Any, model: Model, name: str = "data", like: object = None
) -> tuple[Rows, Reader | None]:
    """The rows to hold in memory, and the stream that continues them, if any.

    Labelled columns are matched to the model's nodes or, failing that, to those of the data `like`.
    """
    ordered, width = partial(in_node_order, model, name=name, like=like), model.n_visible
    data = ordered(data)
    data = getattr(data, "distribution", data) if not _is_array(data) else data
    data = data.visible if isinstance(data, sampling.Samples) else data
    stream = None
    if hasattr(data, "to_hbm") or _is_batches(data):
        if weights is not None:
            raise InvalidInput("weights go with an array of rows, not with batches or a machine")
        if hasattr(data, "to_hbm"):
            return _machine_rows(key, data, width), None
        stream = Reader(data, lambda batch: _batch_rows(batch, width, ordered), width)
        data, stream = stream.head, None if stream.has_ended else stream
    elif _is_vector(data) and len(data) != width and weights is None:
        return _table_rows(np.asarray(real_array(data, name)), width), None
    bits = as_rows(data, width, name)
    rows = Rows(bits, np.ones(len(bits))) if weights is None else _weighted(bits, weights)
    return (rows if stream else rows.merged()), stream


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


def _machine_rows(key: Key, machine: Any, width: int) -> Rows:
    if machine.n_visible != width:
        raise InvalidInput(
            f"the target has {machine.n_visible} visible nodes, but the model has {width}"
        )
    if width <= _WIDEST_TABLE:
        try:
            with jax.enable_x64(True):
                table = np.asarray(exact.probabilities(machine, max_work=_TABLE_WORK))
            return _table_rows(table, width)
        except TooLarge:
            pass
    bits = np.asarray(sampling.sample(key, machine, MACHINE_SAMPLES).visible)
    return Rows(bits, np.ones(len(bits))).merged()

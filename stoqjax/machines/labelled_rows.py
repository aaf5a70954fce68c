"""An array of rows that keeps the labels of its columns."""

import numbers
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Shaped
from numpy.typing import ArrayLike

from stoqjax.errors import InvalidInput
from stoqjax.storage import storable

Labels = Sequence[Hashable]


class Unmatched(InvalidInput):
    """Labels do not fit, or fit in two ways. The arguments are the cause and the remedy."""

    def __str__(self) -> str:
        return "; ".join(self.args)


@storable
class LabelledRows(np.ndarray):
    """An array whose last axis has `labels`. A `range` stands for columns that are only numbered.

    Indexing, copying, joining and elementwise arithmetic keep the labels. `np.asarray` drops them,
    and so does JAX: as a pytree, the rows could not be the carry of a loop.

    >>> LabelledRows([[0, 1, 1]], "abc")[:, ::-1].labels
    ('c', 'b', 'a')
    """

    _fields = ("rows", "labels")
    labels: Labels | None = None

    def __new__(cls, rows: ArrayLike, labels: Iterable[Hashable] | None) -> "LabelledRows":
        array = np.asarray(rows).view(cls)
        if labels is not None:
            array.labels = labels if isinstance(labels, range) else tuple(labels)
            if array.shape[-1:] != (len(array.labels),):
                raise InvalidInput(f"{len(array.labels)} labels do not fit shape {array.shape}")
        return array

    @property
    def rows(self) -> Shaped[np.ndarray, "*rows columns"]:
        return np.asarray(self)

    def __getitem__(self, index: Any) -> Any:
        part = self.rows[index]
        if self.labels is None or not np.ndim(part) or not part.size:
            return part
        if self.ndim > 1 and not isinstance(index, tuple) and np.ndim(index) < 2:
            return LabelledRows(part, self.labels)
        columns = np.broadcast_to(np.arange(len(self.labels), dtype=np.int32), self.shape)[index]
        first = columns[(0,) * (columns.ndim - 1)].tolist()
        if first == list(range(len(self.labels))):
            labels = self.labels
        elif isinstance(self.labels, range) or len(set(first)) < len(first):
            return part
        else:
            labels = [self.labels[column] for column in first]
        is_aligned = not any(columns.strides[:-1]) or (columns == first).all()
        return LabelledRows(part, labels) if is_aligned else part

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        if context and context[0].signature is None and array.shape == self.shape:
            return LabelledRows(array, self.labels if len(_orders(context[1])) < 2 else None)
        return np.asarray(array)[()] if return_scalar else np.asarray(array)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        result = super().__array_function__(function, types, args, options)
        if function is np.where and len(args) == 3:
            return _labelled_as(result, args)
        if function not in _ALONG_AN_AXIS or not args:
            return result
        place, default = _ALONG_AN_AXIS[function]
        axis = args[place] if len(args) > place else options.get("axis", default)
        parts = args[0] if function is np.concatenate else args[:1]
        if not isinstance(axis, numbers.Integral) or axis in (-1, np.ndim(parts[0]) - 1):
            return result
        if isinstance(result, list):
            return [_labelled_as(piece, parts) for piece in result]
        if isinstance(result, tuple):
            return _labelled_as(result[0], parts), *result[1:]
        return _labelled_as(result, parts)

    def reshape(self, *shape: Any, **options: Any) -> Any:
        rows = self.rows.reshape(*shape, **options)
        return _labelled_as(rows, [self]) if options.get("order", "C") == "C" else rows

    def astype(self, *args: Any, **options: Any) -> Any:
        return LabelledRows(self.rows.astype(*args, **options), self.labels)

    def copy(self, order: Any = "C") -> "LabelledRows":
        return LabelledRows(self.rows.copy(order), self.labels)

    def __copy__(self) -> "LabelledRows":
        return self.copy()

    def __deepcopy__(self, memo: object) -> "LabelledRows":
        return self.copy()

    def __reduce__(self) -> tuple[type, tuple[np.ndarray, Labels | None]]:
        return LabelledRows, (self.rows, self.labels)


# The place of `axis` among the arguments, and its default. `vstack` and `stack` concatenate.
_ALONG_AN_AXIS: dict[Any, tuple[int, int | None]] = {
    np.concatenate: (1, 0),
    np.array_split: (2, 0),
    np.split: (2, 0),
    np.delete: (2, None),
    np.repeat: (2, None),
    np.roll: (2, None),
    np.take: (2, None),
    np.unique: (4, None),
}


def _orders(arrays: Iterable[object]) -> list[Labels]:
    """The distinct labels among them, but for those of single columns, which broadcast."""
    found = [array.labels for array in arrays if isinstance(array, LabelledRows) and array.labels]
    width = max(map(len, found), default=0)
    return list({tuple(labels): labels for labels in found if len(labels) == width}.values())


def _labelled_as(result: np.ndarray, sources: Iterable[object]) -> np.ndarray:
    orders = _orders(sources)
    if len(orders) > 1:
        raise Unmatched(
            f"these arrays have different columns: {listed(orders[0])}, and {listed(orders[1])}",
            "put them in one order, or pass np.asarray of each to combine them as they stand",
        )
    fits = orders and result.shape[-1:] == (len(orders[0]),)
    return LabelledRows(result, orders[0]) if fits else result


def listed(labels: Labels) -> str:
    shown = ", ".join(f"{label!r:.30}" for label in labels[:5])
    return shown + f" and {len(labels) - 5:,} more" * (len(labels) > 5)

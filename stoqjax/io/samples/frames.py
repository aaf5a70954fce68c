"""Data frames in JSON, in each of the orientations that pandas writes."""

import warnings
from typing import Any

import numpy as np
from jaxtyping import Int8

from stoqjax.errors import InvalidInput
from stoqjax.io.samples import cells
from stoqjax.io.samples.columns import Options, find_columns
from stoqjax.io.samples.rows import Rows

_HEAD_ROWS = 100

# The names of the columns, and the rows.
Frame = tuple[list[str], list[list[Any]]]


def as_frame(document: Any, orient: str | None) -> Frame | None:
    """None if the document is no frame."""
    if isinstance(document, list):
        return _of_records(document) if document and isinstance(document[0], dict) else None
    if "schema" in document and "data" in document:
        return _of_records(document["data"], document["schema"].get("primaryKey", []))
    if isinstance(document.get("columns"), list) and "data" in document:
        return list(map(str, document["columns"])), document["data"]
    parts = list(document.values())
    if parts and all(isinstance(part, list) for part in parts):
        return list(document), [list(row) for row in zip(*parts, strict=True)]
    if not parts or not all(isinstance(part, dict) for part in parts):
        return None
    inner, rows = _of_records(parts)
    if (orient or _orientation(list(document), inner)) == "index":
        return inner, rows
    return list(document), [list(row) for row in zip(*rows, strict=True)]


def bits_of_frame(frame: Frame, options: Options) -> Int8[np.ndarray, "samples bits"]:
    names, records = frame
    if not records or len(records[0]) != len(names):
        raise InvalidInput("it holds no rows with one value for each column")
    head = [list(map(str, row)) for row in records[:_HEAD_ROWS] if len(row) == len(names)]
    rows = Rows(find_columns(names, head, options), "row", 1)
    for start in range(0, len(records), _HEAD_ROWS):
        block = enumerate(records[start : start + _HEAD_ROWS], start + 1)
        rows.add_cells({number: list(map(str, row)) for number, row in block})
    return rows.samples(options, may_be_title=False)


def _of_records(records: list[dict[str, Any]], index: list[str] | None = None) -> Frame:
    first = records[0] if records else {}
    for number, record in enumerate(records, 1):
        if odd := first.keys() ^ record.keys():
            raise InvalidInput(f"only one of its records 1 and {number} has {min(odd)!r:.40}")
    names = [name for name in first if name not in (index or [])]
    return names, [[record[name] for name in names] for record in records]


def _orientation(outer: list[str], inner: list[str]) -> str:
    """Rows are numbered and columns named. Failing that, pandas' default must give a tall table."""
    outer_numbered, inner_numbered = (
        all(isinstance(cells.label(key), int) for key in keys) for keys in (outer, inner)
    )
    if outer_numbered != inner_numbered:
        return "index" if outer_numbered else "columns"
    if len(inner) > len(outer):
        warnings.warn(
            f"this JSON is read in pandas' default orientation, as {len(inner):,} samples of "
            f"{len(outer):,} columns; pass orient='columns' to accept that, or orient='index' for "
            f"{len(outer):,} samples of {len(inner):,}",
            stacklevel=5,
        )
        return "columns"
    raise InvalidInput(
        f"its {len(outer):,} outer keys may be columns or rows; pass orient='columns' for pandas' "
        "default, or orient='index'"
    )

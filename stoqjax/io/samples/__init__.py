"""`read_samples`: the front door to every file of samples."""

import numbers
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, TypeVar

import numpy as np
from jaxtyping import Int8

from stoqjax import storage
from stoqjax.arrays import whole_number
from stoqjax.errors import InvalidInput
from stoqjax.io.samples.binary import read_npy, read_npz, rows_of
from stoqjax.io.samples.columns import Options
from stoqjax.io.samples.documents import parse_samples
from stoqjax.io.samples.table import read_table
from stoqjax.io.text import (
    BitOrder,
    File,
    check_bit_order,
    is_json,
    is_zip,
    parsing,
    read_text,
    reading,
)
from stoqjax.machines.labelled_rows import LabelledRows
from stoqjax.sampling import Samples

_Column = TypeVar("_Column")


def read_samples(
    path: File,
    *,
    header: bool | None = None,
    columns: int | str | Iterable[int | str] | slice | None = None,
    counts: int | str | None = None,
    name: str | None = None,
    packed: bool | int = False,
    bit_order: BitOrder = None,
    orient: Literal["columns", "index"] | None = None,
) -> Int8[np.ndarray, "samples bits"]:
    """An int8 array of bits, one row per sample, from text, .npy, .npz, JSON or a saved `Samples`.

    A spin of +1 is bit 1, and a row with a count is repeated. If the file names its columns, the
    array is `LabelledRows`. A file that has two readings raises `InvalidInput`, and a keyword then
    settles it.

    `bit_order` says whether bit 0 is written first ("plain") or last ("qiskit"). Bit strings with
    counts need it. For tables: `header` says whether a first row of numbers names the columns,
    `columns` lists those that hold bits, `counts` is the one that holds counts, by name or
    position, and `orient` is that of pandas' `to_json`.
    For arrays: `name` chooses one in a .npz file, and `packed` undoes `numpy.packbits` (True, or
    the number of bits in a row).
    """
    if not isinstance(columns, slice | None):
        columns = list(map(_plain, [columns] if isinstance(columns, str | int) else columns))
    check_bit_order(bit_order)
    if orient not in (None, "columns", "index"):
        raise InvalidInput(f"orient must be 'columns' or 'index', not {orient!r}; others need none")
    named_csv = Path(path).suffix.lower() in (".csv", ".tsv")
    options = Options(header, columns, _plain(counts), bit_order, named_csv)
    packed = packed if isinstance(packed, bool) else whole_number(packed, "packed")
    with reading(path) as file:
        start = file.peek()
        is_npy, is_archive = start.startswith(b"\x93NUMPY"), is_zip(start)
        is_array, is_document = is_npy or is_archive, is_json(start)
        if (is_array and options.chooses) or ((is_array or is_document) and header is not None):
            raise InvalidInput("header, columns and counts apply only to tables in text")
        if orient and not is_document:
            raise InvalidInput("orient applies only to JSON")
        if (name is not None and not is_archive) or (packed and not is_array):
            raise InvalidInput("name applies only to .npz files, and packed to .npy and .npz")
        if is_npy:
            bits = read_npy(file, packed)
        elif is_archive:
            with parsing("a .npz or .stoq file"), zipfile.ZipFile(file) as archive:
                is_saved = "manifest.json" in archive.namelist()
                bits = _saved(path) if is_saved else read_npz(archive, name, packed, bit_order)
        elif is_document:
            bits = parse_samples(read_text(file), options, orient, bit_order)
        else:
            bits = read_table(file, options)
        if not bits.size:
            raise InvalidInput("it holds no samples")
        return bits[:, ::-1].copy() if bit_order == "qiskit" else bits


def _plain(column: _Column) -> _Column | int:
    if isinstance(column, numbers.Integral) and not isinstance(column, bool):
        return int(column)
    return column


def _saved(path: File) -> np.ndarray:
    found = storage.load(path)
    if isinstance(found, Samples):
        found = np.hstack([part for part in (found.visible, found.hidden) if part is not None])
    if not isinstance(found, np.ndarray):
        raise InvalidInput(f"it holds a {type(found).__name__}, not samples")
    return (
        LabelledRows(rows_of(found), found.labels)
        if isinstance(found, LabelledRows)
        else rows_of(found)
    )

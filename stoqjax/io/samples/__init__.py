"""`read_samples`: the front door to every file of samples."""

import numbers
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from stoqjax import storage
from stoqjax.arrays import whole_number
from stoqjax.errors import InvalidInput
from stoqjax.io.samples.binary import read_npy, read_npz, rows_of
from stoqjax.io.samples.columns import Options
from stoqjax.io.samples.documents import parse_samples
from stoqjax.io.samples.table import read_table
from stoqjax.io.text import File, is_json, is_zip, parsing, read_text, reading
from stoqjax.sampling import Samples


def read_samples(
    path: File,
    *,
    header: bool | None = None,
    columns: Iterable[int | str] | slice | None = None,
    counts: int | str | None = None,
    name: str | None = None,
    packed: bool | int = False,
) -> np.ndarray:
    """An int8 array of bits, one row per sample, from text, .npy, .npz, JSON or a saved `Samples`.

    A spin of +1 is bit 1, a string's first character is column 0, and a row with a count is
    repeated. A file that has two readings raises `InvalidInput`, and a keyword then settles it.

    For tables in text: `header` says whether a first row of numbers names the columns, `columns`
    lists those that hold bits, and `counts` is the one that holds counts, by name or position.
    For arrays: `name` chooses one in a .npz file, and `packed` undoes `numpy.packbits` (True, or
    the number of bits in a row).
    """
    if not isinstance(columns, slice | None):
        columns = list(map(_plain, [columns] if isinstance(columns, str | int) else columns))
    named_csv = Path(path).suffix.lower() in (".csv", ".tsv")
    options = Options(header, columns, _plain(counts), named_csv)
    packed = packed if isinstance(packed, bool) else whole_number(packed, "packed")
    with reading(path) as file:
        start = file.peek()
        is_npy, is_archive = start.startswith(b"\x93NUMPY"), is_zip(start)
        if (is_npy or is_archive or is_json(start)) and options[:3] != (None, None, None):
            raise InvalidInput("header, columns and counts apply only to tables in text")
        if (name is not None and not is_archive) or (packed and not (is_npy or is_archive)):
            raise InvalidInput("name applies only to .npz files, and packed to .npy and .npz")
        if is_npy:
            bits = read_npy(file, packed)
        elif is_archive:
            with parsing("a .npz or .stoq file"), zipfile.ZipFile(file) as archive:
                is_saved = "manifest.json" in archive.namelist()
                bits = _saved(path) if is_saved else read_npz(archive, name, packed)
        else:
            bits = parse_samples(read_text(file)) if is_json(start) else read_table(file, options)
        if not bits.size:
            raise InvalidInput("it holds no samples")
        return bits


def _plain(column: Any) -> Any:
    is_integer = isinstance(column, numbers.Integral) and not isinstance(column, bool)
    return int(column) if is_integer else column


def _saved(path: File) -> np.ndarray:
    found = storage.load(path)
    if isinstance(found, Samples):
        found = np.hstack([part for part in (found.visible, found.hidden) if part is not None])
    if not isinstance(found, np.ndarray):
        raise InvalidInput(f"it holds a {type(found).__name__}, not samples")
    return rows_of(found)

"""Reading files of samples, beside `numpy.loadtxt` and pandas, each told the format and type."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.runs import Run
from benchmarks.timing import first_and_warm

# Rows, columns, the spellings of 0 and 1, the separator, and whether rows are numbered.
CASES = {
    "0/1 CSV 20,000x784": (20_000, 784, ("0", "1"), ",", False),
    "0/1 spaces 500,000x10": (500_000, 10, ("0", "1"), " ", False),
    "spins 100,000x100": (100_000, 100, ("-1", "1"), " ", False),
    "booleans 50,000x100": (50_000, 100, ("False", "True"), ",", False),
    "savetxt spins 20,000x100": (20_000, 100, (f"{-1:.18e}", f"{1:.18e}"), " ", False),
    "pandas index 200,000x32": (200_000, 32, ("0", "1"), ",", True),
    "bit strings 200,000x64": (200_000, 64, ("0", "1"), "", False),
    "0/1 CSV 1,000x16": (1000, 16, ("0", "1"), ",", False),
}


def _write(path: Path, case: str) -> np.ndarray:
    rows, columns, words, separator, indexed = CASES[case]
    bits = np.random.default_rng(0).integers(2, size=(rows, columns), dtype=np.uint8)
    lines = np.full((rows, 2 * columns), ord("~"), np.uint8)
    lines[:, ::2], lines[:, -1] = bits + ord("A"), ord("\n")
    text = lines.tobytes().decode().replace("~", separator)
    text = text.replace("A", words[0]).replace("B", words[1])
    if indexed:
        header = "".join(f",{column}" for column in range(columns))
        text = header + "\n" + "".join(f"{i},{line}\n" for i, line in enumerate(text.split()))
    path.write_text(text)
    return bits


def _readers(case: str) -> dict[str, Callable[[Path], Any]]:
    import pandas as pd

    import stoqjax as sx

    _, columns, words, separator, indexed = CASES[case]
    kind = {"1": np.int8, "True": bool}.get(words[1], np.float32)
    kept = range(1, columns + 1) if indexed else None

    def of_strings(strings: np.ndarray) -> np.ndarray:
        return strings.astype(f"S{columns}", copy=False).view(np.uint8).reshape(-1, columns) & 1

    def loadtxt(path: Path) -> np.ndarray:
        if not separator:
            return of_strings(np.loadtxt(path, f"S{columns}"))
        if kind is bool:
            return np.loadtxt(path, "S1", delimiter=separator) == b"T"
        return np.loadtxt(path, kind, delimiter=separator, skiprows=int(indexed), usecols=kept)

    def pandas(path: Path) -> np.ndarray:
        options = {"header": None, "skiprows": int(indexed), "usecols": kept, "na_filter": False}
        if not separator:
            return of_strings(pd.read_csv(path, dtype=object, **options)[0].to_numpy())
        return pd.read_csv(path, sep=separator, dtype=kind, **options).to_numpy()

    return {"stoqjax": sx.io.read_samples, "loadtxt": loadtxt, "pandas": pandas}


def compare(case: str) -> dict[str, float]:
    figures = {}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "shots.txt")
        bits = _write(path, case)
        for name, read in _readers(case).items():
            first, figures[f"{name} s"], found = first_and_warm(lambda read=read: read(path))
            np.testing.assert_array_equal(found > 0, bits)
            figures.setdefault("first s", first)
    fastest = min(figures["loadtxt s"], figures["pandas s"])
    return figures | {"speed-up": fastest / figures["stoqjax s"]}


RUNS = [
    Run(case, "stoqjax, loadtxt, pandas", f"{__name__}:compare", {"case": case}) for case in CASES
]

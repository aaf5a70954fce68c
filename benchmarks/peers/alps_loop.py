"""The loop-cluster code of ALPS (Todo and Kato), on Heisenberg and Ising tori."""

import os
import resource
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import pyalps

from benchmarks.binning import Binned, plateau, scaled
from benchmarks.qmc import CRITICAL_FIELD, RTOL

# ALPS has S = sigma / 2. These couplings give Pauli energies, and m^2 is four times its own.
COUPLINGS = {"Heisenberg": {"J": 4}, "Ising": {"Jz": -4, "Jxy": 0, "Gamma": 2 * CRITICAL_FIELD}}
ORDER = {"Heisenberg": "Staggered Magnetization Density^2", "Ising": "Magnetization Density^2"}
WARM_UP = 100


# Our name, ALPS's, and the factor to Pauli units.
RESPONSES = [
    ("stiffness", "Stiffness", 1),
    ("susceptibility", "Susceptibility", 4),
    ("staggered susceptibility", "Staggered Susceptibility", 4),
    ("specific heat", "Specific Heat", 1),
]


def time_to_error(
    model: str, side: int, beta: float, algorithm: str, sweeps: int, seed: int = 1
) -> dict[str, float]:
    """One run gives both observables."""
    with _results(model, side, beta, algorithm, sweeps, seed) as (results, seconds):
        found = {"energy": _read(results["Energy"], 1), "m2": _read(results[ORDER[model]], 4)}
    figures = {"CPU s run": seconds}
    for name, estimate in found.items():
        figures |= scaled(name, estimate, RTOL[name], seconds, WARM_UP, sweeps)
    return figures


def responses(side: int, beta: float, sweeps: int) -> dict[str, float]:
    """Of the Heisenberg torus, with ALPS's own error bars."""
    with _results("Heisenberg", side, beta, "sse", sweeps, 1) as (results, seconds):
        figures = {"CPU s": seconds * sweeps / (sweeps + WARM_UP)}
        for name, theirs, factor in RESPONSES:
            figures[name] = factor * float(results[theirs]["mean/value"][()])
            figures[f"{name} error"] = factor * float(results[theirs]["mean/error"][()])
    return figures


@contextmanager
def _results(
    model: str, side: int, beta: float, algorithm: str, sweeps: int, seed: int
) -> Iterator[tuple[h5py.Group, float]]:
    """With the CPU seconds. The time to start the program and save is not charged."""
    job = {"LATTICE": "square lattice", "L": side, "MODEL": "spin", "local_S": 0.5}
    job |= COUPLINGS[model] | {"ALGORITHM": f"loop; {algorithm}", "T": 1 / beta, "SEED": seed}
    with tempfile.TemporaryDirectory() as folder:
        idle = _run(Path(folder, "idle"), job | {"THERMALIZATION": 0, "SWEEPS": 1})
        seconds = _run(Path(folder, "job"), job | {"THERMALIZATION": WARM_UP, "SWEEPS": sweeps})
        with h5py.File(Path(folder, "job.task1.out.h5")) as file:
            yield file["simulation/results"], seconds - idle


def _run(stem: Path, job: dict[str, Any]) -> float:
    package = Path(pyalps.__file__).parent
    words = [package / "bin" / "loop", pyalps.writeInputFiles(str(stem), [job])]
    environment = os.environ | {"ALPS_XML_PATH": str(package / "xml"), "OMP_NUM_THREADS": "1"}
    start = _children_seconds()
    subprocess.run(words, env=environment, cwd=stem.parent, check=True, stdout=subprocess.DEVNULL)
    return _children_seconds() - start


def _children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _read(observable: h5py.Group, factor: float) -> Binned:
    series, mean = observable["timeseries"], observable["mean/value"][()]
    counts = series["logbinning_counts"][()].astype(int)
    means = series["logbinning"][()] / [count << level for level, count in enumerate(counts)]
    variances = series["logbinning2"][()] / counts - means**2
    return plateau(factor * mean, factor**2 * variances, counts)

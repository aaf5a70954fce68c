"""Matrix product states beside TeNPy and block2, and on disordered chains against free fermions."""

import math

from benchmarks.free_fermions import DISORDERS
from benchmarks.runs import Run

ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
CRITICAL = 1 - 1 / math.sin(math.pi / 1026)
# The model, its shape and energy, and for each tolerance a bond with which a peer just gets there.
# Free fermions give the first energy and VarBench the second. The others are ours, at a
# hundredth of the tolerance or less, and TeNPy's energies approach them from above.
CASES = {
    "Critical Ising chain of 256": ("tfim", [256], CRITICAL, {1e-4: 8, 1e-7: 16}),
    "Heisenberg chain of 200": ("heisenberg", [200], -353.766222278, {1e-4: 24, 1e-7: 90}),
    "51 Rydberg atoms": ("rydberg", [51], -43.85216294812, {1e-4: 6, 1e-7: 10}),
    "Ising strip, 4x32": ("tfim", [4, 32], -404.4772315889, {1e-4: 14, 1e-7: 36}),
    "Heisenberg strip, 4x16": ("heisenberg", [4, 16], -155.47625, {1e-4: 100}),
}


def _race(name: str, rtol: float) -> list[Run]:
    model, shape, truth, bonds = CASES[name]
    case, goal = f"{name} to {rtol:.0e}", {"truth": truth, "rtol": rtol}
    given, peer = {"model": model, "shape": shape} | goal, {"bond": bonds[rtol]}
    runs = [
        Run(case, "stoqjax", "benchmarks.matrix_products:energy", given, ONE_THREAD),
        Run(case, "TeNPy", "benchmarks.peers.dmrg:tenpy", given | peer, ONE_THREAD),
    ]
    if truth == CRITICAL:
        given = {"n_sites": shape[0]} | goal | peer
        runs.append(Run(case, "block2", "benchmarks.peers.dmrg:block2", given, ONE_THREAD))
    return runs


RUNS = [
    *(run for name, (*_, bonds) in CASES.items() for rtol in bonds for run in _race(name, rtol)),
    Run(
        "100,000 shots of a critical chain of 100",
        "stoqjax",
        "benchmarks.matrix_products:shots",
        {"n_sites": 100, "count": 100_000},
    ),
    *(
        Run(
            f"Random Ising chains, disorder {disorder}",
            "stoqjax",
            "benchmarks.matrix_products:random_chains",
            {"disorder": disorder},
            ONE_THREAD,
        )
        for disorder in DISORDERS
    ),
]

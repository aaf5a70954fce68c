"""CPU seconds for the same error bar, beside ALPS and Ocean: energies to 1e-4 and m^2 to 1%."""

import math
from typing import Any

from benchmarks.runs import Run

OURS = "benchmarks.qmc:time_to_error"
ALPS = "benchmarks.peers.alps_loop:time_to_error"
OCEAN = "benchmarks.peers.ocean_path_integral:time_to_error"
# The model, its side, beta in Pauli units, and enough of the peer's sweeps for its bins.
TASKS = [
    ("Heisenberg", 16, 16.0, 8192),
    ("Heisenberg", 32, 16.0, 4096),
    ("Ising", 16, 24.0, 4096),
    ("Ising", 32, 48.0, 4096),
    ("Rydberg", 8, 20.0, 32768),
]


def _runs(model: str, side: int, beta: float, sweeps: int) -> list[Run]:
    case, task = f"{model} {side}x{side}", {"side": side, "beta": beta}
    if model == "Rydberg":
        peer, observables = Run(case, "Ocean", OCEAN, task | {"sweeps": sweeps}), ["m2"]
    else:
        settings = {"model": model, "sweeps": sweeps, "algorithm": "sse"}
        peer, observables = Run(case, "ALPS", ALPS, task | settings), ["energy", "m2"]
    return [peer] + [
        Run(
            case,
            f"stoqjax {observable} {state}",
            OURS,
            task | {"model": model, "beta": given, "observable": observable, "seconds": 10.0},
        )
        for observable in observables
        for state, given in [("thermal", beta), ("ground", None)]
    ]


RUNS = [run for task in TASKS for run in _runs(*task)]


def summary(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Side by side. A ground state stands beside the peer's run at the given temperature."""
    done = [row for row in rows if "failed" not in row]
    peers = {row["case"]: row for row in done if not row["contender"].startswith("stoqjax")}
    lines = []
    for row in done:
        if (peer := peers.get(row["case"], row)) is not row:
            _, name, state = row["contender"].split()
            ours, theirs = row[f"{name} CPU s"], peer[f"{name} CPU s"]
            spread = math.hypot(row[f"{name} error"], peer[f"{name} error"])
            line = {"task": f"{row['case']}, {name}, {state}", "stoqjax": ours, "peer": theirs}
            line |= {"faster by": theirs / ours, "loosened by": row["loosened by"]}
            lines.append(line | {"errors apart": (row[name] - peer[name]) / spread})
    return lines

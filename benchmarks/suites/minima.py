"""The CPU time to reach an energy, beside Ocean's annealer and tabu search."""

from benchmarks.runs import Run

ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1"}
# The problem and its target. Then the best settings of a scan for each peer: the annealer's sweeps
# and temperatures, and the tabu search's tenure and milliseconds.
CASES = {
    "+-J glass, 10x10x10": ("glass", -1774, (1000, [1.2, 0.45]), (60, 1500)),
    "Max-cut, 1,000 nodes, 5,000 edges": ("sparse", -2326, (1000, [3, 0.4]), (150, 1500)),
    "Max-cut, 800 nodes, density 0.5": ("dense", -8726, (1000, [12, 1.2]), (35, 200)),
    "Max-cut, 2,000 nodes, density 0.5": ("large dense", -34372, (4000, [19, 1.9]), (35, 1500)),
    "+-J on Pegasus P6": ("pegasus", -1800, (2000, [3.3, 0.5]), (35, 200)),
}


def _race(case: str) -> list[Run]:
    name, target, (sweeps, temperatures), (tenure, milliseconds) = CASES[case]
    goal, peers = {"name": name, "target": target}, "benchmarks.peers.ocean_minima"
    is_large = name == "large dense"
    ours, given = (
        goal | {"calls": 24 if is_large else 60},
        goal | {"seconds": 24 if is_large else 6},
    )
    annealer = given | {"sweeps": sweeps, "temperatures": temperatures}
    tabu = given | {"tenure": tenure, "milliseconds": milliseconds}
    return [
        Run(case, "stoqjax", "benchmarks.minima:time_to_target", ours, ONE_THREAD),
        Run(case, "Ocean's annealer", f"{peers}:annealer", annealer, ONE_THREAD),
        Run(case, "Ocean's tabu search", f"{peers}:tabu", tabu, ONE_THREAD),
    ]


RUNS = [run for case in CASES for run in _race(case)]

"""`fit_ground_state` beside NetKet, with the same RBM, on the 6x6 Ising torus."""

from benchmarks import references
from benchmarks.runs import Run
from benchmarks.suites.ground_state import NETKET, TORUS_RBM, rbm

TORUS = {"shape": [6, 6], "field": 3.0, "truth": references.TORUS_6X6_ENERGY}
# The tolerance, and NetKet's best settings, whose `alpha` and `symmetric` fix the ansatz.
RACES = {
    "Translations, 72 hidden, to 1e-4": (1e-4, TORUS_RBM | {"symmetric": True}),
    "No symmetry, 72 hidden, to 5e-4": (
        5e-4,
        rbm(2, 256, 0.005, 1e-2, 19, init_scale=0.02, symmetric=False),
    ),
}

RUNS = [
    Run(case, f"{name}, seed {seed}", function, TORUS | options | {"rtol": rtol, "seed": seed})
    for case, (rtol, netket) in RACES.items()
    for name, function, options in [
        (
            "stoqjax",
            "benchmarks.ground_state:time_to_fit",
            {name: netket[name] for name in ("alpha", "symmetric")},
        ),
        ("NetKet", NETKET, netket | {"periodic": True, "observable": "energy"}),
    ]
    for seed in range(3)
]

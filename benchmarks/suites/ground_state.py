"""Time to a stated accuracy on the transverse-field Ising model, beside NetKet."""

from benchmarks import references
from benchmarks.runs import Run

OURS = "benchmarks.ground_state:time_to_accuracy"
NETKET = "benchmarks.peers.netket_rbm:time_to_accuracy"
SEEDS = range(3)


def task(shape, periodic, field, truth, observable="energy", rtol=1e-3):
    return {
        "shape": shape,
        "periodic": periodic,
        "field": field,
        "observable": observable,
        "truth": truth,
        "rtol": rtol,
    }


# NetKet's settings are the quickest of a search described in docs/benchmarks.md.
RACES = {
    "12x12 energy to 1e-3": (
        task([12, 12], False, 3.0, references.OPEN_12X12_ENERGY),
        {
            "alpha": 2,
            "samples": 128,
            "learning_rate": 0.01,
            "diag_shift": 1e-2,
            "sweep_size": 73,
            "momentum": 0.8,
            "init_scale": 0.003,
        },
    ),
    "ring of 64, magnetisation to 3%": (
        task([64], True, 1.0, references.RING_64_SQUARED_MAGNETISATION, "m2", 0.03),
        {
            "alpha": 4,
            "samples": 128,
            "learning_rate": 0.015,
            "diag_shift": 2e-2,
            "sweep_size": 33,
            "momentum": 0.8,
            "init_scale": 0.003,
            "hidden_bias": True,
        },
    ),
}
SOLO = {
    "chain of 10": task([10], False, 1.0, references.OPEN_10_ENERGY),
    "ring of 64": task([64], True, 1.0, references.ring_energy(64)),
    "ring of 1000": task([1000], True, 1.0, references.ring_energy(1000)),
    "6x6 torus": task([6, 6], True, 3.0, references.TORUS_6X6_ENERGY),
    "12x12 to 1e-4": task([12, 12], False, 3.0, references.OPEN_12X12_ENERGY, rtol=1e-4),
    "32x32": task([32, 32], False, 3.0, None),
}

RUNS = [
    Run(case, f"{name}, seed {seed}", function, arguments | settings | {"seed": seed})
    for case, (arguments, netket) in RACES.items()
    for name, function, settings in [("stoqjax", OURS, {}), ("NetKet", NETKET, netket)]
    for seed in SEEDS
]
RUNS += [Run(case, "stoqjax", OURS, arguments) for case, arguments in SOLO.items()]
RUNS.append(
    Run(
        "compile 100x100, 50 steps",
        "stoqjax",
        "benchmarks.ground_state:compile_machine",
        {"side": 100, "n_steps": 50},
    )
)

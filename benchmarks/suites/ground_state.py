"""Time to a stated accuracy on Ising and Heisenberg models, beside NetKet."""

from benchmarks import references
from benchmarks.runs import Run

OURS = "benchmarks.ground_state:time_to_accuracy"
NETKET = "benchmarks.peers.netket_rbm:time_to_accuracy"


def task(shape, periodic, field, truth, observable="energy", rtol=1e-3):
    """A field of None stands for the Heisenberg model."""
    model = {"shape": shape, "periodic": periodic, "field": field}
    return model | {"observable": observable, "truth": truth, "rtol": rtol}


def rbm(alpha, samples, learning_rate, diag_shift, sweep_size, **others):
    sizes = {"alpha": alpha, "samples": samples, "sweep_size": sweep_size}
    steps = {"learning_rate": learning_rate, "diag_shift": diag_shift}
    return sizes | steps | {"momentum": 0.8, "init_scale": 0.003} | others


TORUS_RBM = rbm(2, 128, 0.01, 1e-2, 19, init_scale=0.01)
# The task, and NetKet's best settings from the search described in docs/benchmarks.md.
RACES = {
    "Ising 12x12": (
        task([12, 12], False, 3.0, references.OPEN_12X12_ENERGY),
        rbm(2, 128, 0.01, 1e-2, 73),
    ),
    "Ising 6x6 to 1e-4": (
        task([6, 6], True, 3.0, references.TORUS_6X6_ENERGY, rtol=1e-4),
        TORUS_RBM,
    ),
    "Ising ring, magnetisation": (
        task([64], True, 1.0, references.RING_64_SQUARED_MAGNETISATION, "m2", 0.03),
        rbm(4, 128, 0.01, 1e-2, 33, hidden_bias=True, limit_seconds=300),
    ),
    "Heisenberg 6x6": (
        task([6, 6], True, None, references.HEISENBERG_6X6_ENERGY),
        rbm(12, 256, 0.005, 1e-2, 18, momentum=0.7, init_scale=0.01, limit_seconds=220),
    ),
    "Heisenberg 10x10": (
        task([10, 10], False, None, references.HEISENBERG_OPEN_10X10_ENERGY),
        rbm(2, 256, 0.003, 1e-1, 50, init_scale=0.03, limit_seconds=300),
    ),
}
SOLO = {
    "Ising chain of 10": task([10], False, 1.0, references.OPEN_10_ENERGY),
    "Ising ring of 64": task([64], True, 1.0, references.ring_energy(64)),
    "Ising ring of 1000": task([1000], True, 1.0, references.ring_energy(1000)),
    "Ising 6x6": task([6, 6], True, 3.0, references.TORUS_6X6_ENERGY),
    "Ising 12x12 to 1e-4": task([12, 12], False, 3.0, references.OPEN_12X12_ENERGY, rtol=1e-4),
    "Ising 32x32": task([32, 32], False, 3.0, None),
    "Heisenberg 4x4": task([4, 4], True, None, None),
}

RUNS = [
    Run(case, f"{name}, seed {seed}", function, arguments | settings | {"seed": seed})
    for case, (arguments, netket) in RACES.items()
    for name, function, settings, seeds in [
        ("stoqjax", OURS, {}, 3),
        ("NetKet", NETKET, netket, 1),
    ]
    for seed in range(seeds)
]
RUNS += [Run(case, "stoqjax", OURS, arguments) for case, arguments in SOLO.items()]
RUNS.append(
    Run(
        "Machine of 100x100 sites, 50 steps",
        "stoqjax",
        "benchmarks.ground_state:compile_machine",
        {"side": 100, "n_steps": 50},
    )
)

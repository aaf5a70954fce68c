"""Gradients with respect to all terms of a 10x10 Ising model, and a fit of its 180 couplings."""

from benchmarks.runs import Run

RUNS = [
    Run(case, "stoqjax", f"benchmarks.gradients:{function}", {"side": 10} | settings)
    for case, function, settings in [
        ("gradient, warm", "cost", {"field": 3.0, "beta": 1.0}),
        ("gradient, ground state", "cost", {"field": 4.0, "beta": None}),
        ("fit, couplings from 0.5 to 1.5", "recovery", {"field": 3.0, "beta": 1.0}),
        ("fit, couplings from -1 to 1", "recovery", {"field": 1.0, "beta": 0.5, "signed": True}),
    ]
]

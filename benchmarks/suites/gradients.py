"""Gradients along all terms of a disordered Ising model, and fits of its couplings."""

from benchmarks.runs import Run

RUNS = [
    Run(case, "stoqjax", f"benchmarks.gradients:{function}", settings)
    for case, function, settings in [
        ("gradient, warm", "cost", {"side": 10, "field": 3.0, "beta": 1.0}),
        ("gradient, ground", "cost", {"side": 10, "field": 4.0, "beta": None, "rtol": 0.2}),
        ("fit, ferromagnet", "recovery", {"side": 10, "field": 3.0, "beta": 1.0}),
        ("fit, both signs", "recovery", {"side": 6, "field": 1.0, "beta": 0.5, "signed": True}),
    ]
]

"""Are the error bars of `measure` honest? 120 seeded runs against independent answers."""

from benchmarks.runs import Run

MODELS = ["critical ring", "ordered chain", "disordered chain", "6x6 torus", "random 3-local"]

RUNS = [
    Run(model, "stoqjax", "benchmarks.ground_state:coverage", {"model": model, "runs": 24})
    for model in MODELS
]

"""Are the error bars of `measure` honest? Seeded runs against independent answers."""

from benchmarks.runs import Run

MODELS = ["critical ring", "ordered chain", "disordered chain", "6x6 torus", "random 3-local"]

CASES = [(model, False) for model in MODELS] + [(m, True) for m in [*MODELS, "Heisenberg 6x6"]]

RUNS = [
    Run(
        model,
        "guided walkers" if guided else "world lines",
        "benchmarks.ground_state:coverage",
        {"model": model, "runs": 24, "guided": guided},
    )
    for model, guided in CASES
]

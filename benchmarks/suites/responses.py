"""Responses of the 16x16 Heisenberg torus beside ALPS, and the honesty of their error bars."""

import math
import time
from typing import Any

import numpy as np

from benchmarks import qmc
from benchmarks.runs import Run

SIDE, SWEEPS, CALLS = 16, 32768, 3
NAMES = "stiffness", "susceptibility", "staggered susceptibility", "specific heat"
# By beta in Pauli units: about the errors that ALPS reaches in so many sweeps.
ERRORS = {
    0.5: (1e-3, 1.5e-4, 0.02, 0.02),
    1.0: (3e-3, 2.4e-4, 0.12, 0.04),
    4.0: (3e-3, 4e-4, 0.7, 0.2),
}
FAMILIES = "fields", "frustrated", "three_site", "hopping_in_a_field", "fixed_ones", "long_range"


def timed(beta: float) -> dict[str, float]:
    """The mean of a few warm calls of `measure` for each observable, each with its warm-up."""
    import jax

    import stoqjax as sx

    ob, torus, figures = sx.observables, sx.lattice(SIDE, SIDE, periodic=True), {}
    patterns = np.ones(SIDE**2), qmc.pattern("Heisenberg", SIDE)
    wanted = ob.stiffness(torus), *map(ob.susceptibility, patterns), ob.specific_heat()
    for name, observable, error in zip(NAMES, wanted, ERRORS[beta], strict=True):

        def call(seed: int, atol: float, name: str = name, one: Any = observable) -> Any:
            arguments = jax.random.key(seed), sx.xxz(torus), {name: one}, 0.1, beta
            return sx.measure(*arguments, atol={name: atol})[name]

        call(0, 100 * error)
        start = time.process_time()
        found = [call(seed, error * math.sqrt(CALLS)) for seed in range(CALLS)]
        figures[f"{name} CPU s"] = time.process_time() - start
        figures[name] = sum(one.value for one in found) / CALLS
        figures[f"{name} error"] = math.hypot(*(one.error for one in found)) / CALLS
    return figures


def coverage(family: str, beta: float | None, runs: int) -> dict[str, Any]:
    """World lines against diagonalisation. A seed draws the model, the pattern and the key."""
    import jax

    import stoqjax as sx
    from benchmarks import solved_models

    ob, scores, refused = sx.observables, {}, 0
    for seed in range(runs):
        model = getattr(solved_models, family)(rng := np.random.default_rng(seed), beta)
        pattern = rng.normal(size=(n_sites := model.hamiltonian.n_sites))
        wanted = {
            "chi": ob.susceptibility(pattern),
            "C": ob.time_correlation(pattern, 0.4),
            "S": ob.structure_factor(np.arange(n_sites), 2.0),
            "binder": ob.binder(pattern),
            "ratio": ob.derived(lambda values: values["C"] / values["S"]),
        } | ({"heat": ob.specific_heat()} if beta else {})
        arguments = jax.random.key(seed), model.hamiltonian, wanted, 0.1, beta
        true = sx.measure(*arguments, ones=model.ones, method="exact")
        try:
            found = sx.measure(*arguments, ones=model.ones, method="chains", max_updates=3e9)
        except sx.StoqjaxError:
            refused += 1
            continue
        for name in wanted:
            scores[f"{name}, seed {seed}"] = (
                abs(found[name].value - true[name].value) / found[name].error
            )
    sizes = np.array(list(scores.values()))
    figures = {"runs": runs, "refused": refused, "values": len(sizes)}
    figures |= {"within 2": int(np.sum(sizes <= 2)), "worst": float(sizes.max(initial=0))}
    return figures | {"worst at": max(scores, key=scores.__getitem__, default="")}


RUNS = [
    Run(f"beta {beta}", contender, function, {"beta": beta} | more)
    for beta in ERRORS
    for contender, function, more in [
        ("ALPS", "benchmarks.peers.alps_loop:responses", {"side": SIDE, "sweeps": SWEEPS}),
        ("stoqjax", f"{__name__}:timed", {}),
    ]
] + [
    Run(
        f"{family.replace('_', ' ')}, {'thermal' if beta else 'ground'}",
        "coverage",
        f"{__name__}:coverage",
        {"family": family, "beta": beta, "runs": 6},
    )
    for family in FAMILIES
    for beta in (1.5, None)
]


def summary(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """ALPS's time is scaled to our error."""
    by_contender, lines = {(r["case"], r["contender"]): r for r in rows if "failed" not in r}, []
    for (case, contender), ours in by_contender.items():
        peer = by_contender.get((case, "ALPS"))
        for name in NAMES if peer and contender == "stoqjax" else ():
            errors = ours[f"{name} error"], peer[f"{name} error"]
            seconds = ours[f"{name} CPU s"], peer["CPU s"] * (errors[1] / errors[0]) ** 2
            line = {"task": f"{case}, {name}", "value": ours[name], "error": errors[0]}
            line |= {
                "stoqjax": seconds[0],
                "ALPS": seconds[1],
                "faster by": seconds[1] / seconds[0],
            }
            lines.append(line | {"errors apart": (ours[name] - peer[name]) / math.hypot(*errors)})
    return lines

"""Are the error bars of `measure` honest? Seeded runs of the chains against independent answers.

At least 90% of the values should lie within two error bars, and none beyond five.
"""

import time
from typing import Any

import numpy as np

from benchmarks.runs import Run

RTOL = {"energy": 3e-3}
ATOL = {"order": 0.005, "correlation": 0.02, "off-diagonal": 0.02}
# A tenth of the default, so that refusals come soon. That can only raise their share.
MAX_UPDATES = 1e10
# An error bar is allowed to leave out rounding of this size.
_ROUNDING = 1e-6
# The functions of `benchmarks.solved_models`, and their inverse temperatures.
FAMILIES = {
    "fields": (1.5, None),
    "frustrated": (2.0, None),
    "three_site": (1.5, None),
    "hopping_in_a_field": (1.0, None),
    "fixed_ones": (1.0, None),
    "long_range": (1.5, None),
    "rydberg": (4.0, None),
    "disordered_chain": (8.0, None),
    "weak_link": (None,),
    "critical_ring": (None,),
}


def coverage(family: str, beta: float | None, runs: int) -> dict[str, Any]:
    """Each seed draws a model of the family as well as the key."""
    import jax

    import stoqjax as sx
    from benchmarks import solved_models

    scores, refusals, start = {}, [], time.process_time()
    for seed in range(runs):
        model = getattr(solved_models, family)(np.random.default_rng(seed), beta)
        options = {"ones": model.ones, "atol": ATOL, "method": "chains", "max_updates": MAX_UPDATES}
        try:
            found = sx.measure(
                jax.random.key(seed), model.hamiltonian, model.observables, RTOL, beta, **options
            )
        except sx.StoqjaxError as error:
            refusals.append(f"seed {seed}, {type(error).__name__}: {error}")
            continue
        for name, truth in model.truths.items():
            spread = np.hypot(found[name].error, _ROUNDING)
            scores[f"{name}, seed {seed}"] = float(abs(found[name].value - truth) / spread)
    sizes = np.array(list(scores.values()))
    return {
        "runs": runs,
        "refused": len(refusals),
        "values": len(sizes),
        "within 2": int(np.sum(sizes <= 2)),
        "beyond 5": int(np.sum(~(sizes <= 5))),
        "worst": float(sizes.max(initial=0)),
        "worst at": max(scores, key=scores.__getitem__, default=""),
        "CPU s": time.process_time() - start,
        "first refusal": refusals[0][:160] if refusals else "",
    }


RUNS = [
    Run(
        f"{family.replace('_', ' ')}, {'ground' if beta is None else 'thermal'}",
        "stoqjax",
        f"{__name__}:coverage",
        {"family": family, "beta": beta, "runs": 17},
    )
    for family, betas in FAMILIES.items()
    for beta in betas
]


def summary(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Shares by family, and over all of them."""

    def shares(name: str, group: list[dict[str, Any]]) -> dict[str, Any]:
        def total(column: str) -> int:
            return sum(row.get(column, 0) for row in group)

        def percent(part: str, whole: str) -> str:
            return f"{total(part) / total(whole):.1%}" if total(whole) else ""

        return {
            "family": name,
            "runs": total("runs"),
            "refused": percent("refused", "runs"),
            "within 2": percent("within 2", "values"),
            "beyond 5": percent("beyond 5", "values"),
            "crashed families": sum("failed" in row for row in group),
        }

    return [shares(row["case"], [row]) for row in rows] + [shares("all", rows)] * bool(rows)

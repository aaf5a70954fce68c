"""The last run of a fit: its callbacks, and the verdict on which machine to return."""

from collections.abc import Callable
from typing import Any

import numpy as np

from stoqjax.errors import NotConverged
from stoqjax.training.forms import restored
from stoqjax.training.recipe import is_default
from stoqjax.training.result import Fit
from stoqjax.training.run import Figures, Run
from stoqjax.training.schedule import margin


def final_run(
    run: Run,
    model: Any,
    trials: dict[str, np.ndarray],
    checks: int,
    callback: Callable[[Fit], bool | None] | None,
) -> Fit:
    recipe = run.recipe

    def result(machine: Any, step: float) -> Fit:
        settings = {
            "steps": int(step),
            "batch_size": recipe.batch_size,
            "negative": repr(recipe.method.negative),
            "decay": recipe.decay,
            "devices": recipe.n_devices,
        }
        return Fit(restored(model, machine), _columns(run.history), settings, trials)

    def latest() -> Fit:
        return result(run.state.machine, run.step)

    def best() -> Fit:
        return result(run.best, run.history[int(np.nanargmax(run.ranked_scores))]["step"])

    def is_below(factor: float, gap: float) -> bool:
        """Whether the score is far below both the first one and that of independent bits."""
        return (
            not run.scores()[-1] > factor * min(run.scores()[0], run.rows.independent_score) - gap
        )

    def divergence() -> NotConverged:
        first, last = run.scores()[[0, -1]]
        return NotConverged(
            f"training diverged: the {recipe.scorer.name} fell from {first:.4g} to {last:.4g} by "
            f"step {run.step}; lower the learning rate, or use a negative phase that mixes better"
        )

    run.check_now()
    try:
        for _ in run.checks(checks, "training"):
            # Cooling could hide that a user's learning rate wiped out all that was learnt.
            if not is_default(recipe.method.optimizer) and is_below(10, 20):
                raise divergence()
            if callback and isinstance(stop := callback(latest()), bool | np.bool_) and stop:
                return latest()
        if is_below(1.1, 1):
            raise divergence()
    except NotConverged as error:
        run.check_now()
        raise NotConverged(str(error), best() if is_below(1, 0) else latest()) from None
    top = run.ranked_scores.max()
    return best() if run.is_validated and run.ranked_scores[-1] < top - margin(top) else latest()


def _columns(history: list[Figures]) -> dict[str, np.ndarray]:
    """A figure that a check lacks is NaN there."""
    names = dict.fromkeys(name for figures in history for name in figures)
    return {name: np.array([figures.get(name, np.nan) for figures in history]) for name in names}

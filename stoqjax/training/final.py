"""The last run of a fit: its callbacks, and the verdict on which machine to return."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stoqjax.errors import NotConverged
from stoqjax.training.forms import restored
from stoqjax.training.negative import External
from stoqjax.training.recipe import Recipe, is_default
from stoqjax.training.result import Fit
from stoqjax.training.run import Figures, Run
from stoqjax.training.schedule import margin

# If a run at our own learning rate collapses, it starts again this many times, this much slower.
_RETRIES, _SLOWER = 2, 4
# A run has collapsed once it keeps less than this share of its best gain, for so many checks.
_KEPT_SHARE, _COLLAPSED_CHECKS = 0.25, 3
# The pseudo-likelihood hardly sees the nats that cooling gains, so an earlier machine needs more.
_PSEUDO_MARGINS = 15


@dataclass(frozen=True)
class Final:
    """`model` is the user's machine, whose type the results take."""

    model: Any
    trials: dict[str, np.ndarray]
    checks: int
    callback: Callable[[Fit], bool | None] | None

    def train(self, start: Callable[[Recipe], Run], recipe: Recipe) -> Fit:
        method = recipe.method
        if is_default(method.optimizer) and not isinstance(method.negative, External):
            for _ in range(_RETRIES):
                if fit := self._attempt(start(recipe), may_retry=True):
                    return fit
                recipe = replace(recipe, rate=recipe.rate / _SLOWER)
        fit = self._attempt(start(recipe), may_retry=False)
        assert fit is not None
        return fit

    def _attempt(self, run: Run, may_retry: bool) -> Fit | None:
        run.first_check()
        try:
            for is_new in run.checks(self.checks, "training"):
                if may_retry and _has_collapsed(run, _COLLAPSED_CHECKS):
                    return None
                # Cooling could hide that a user's learning rate wiped out all that was learnt.
                if not is_default(run.recipe.method.optimizer) and _is_below(run, 10, 20):
                    raise _divergence(run)
                stop = is_new and self.callback and self.callback(self._latest(run))
                if isinstance(stop, bool | np.bool_) and stop:
                    return self._latest(run)
            if may_retry and (_has_collapsed(run, 1) or _is_below(run, 1.1, 1)):
                return None
            if _is_below(run, 1.1, 1):
                raise _divergence(run)
        except NotConverged as error:
            run.check_now()
            last_good = self._best(run) if _is_below(run, 1, 0) else self._latest(run)
            raise NotConverged(str(error), last_good) from None
        top, last = run.ranked_scores.max(), run.ranked_scores[-1]
        gap = margin(top) * (1 if run.recipe.scorer.total else _PSEUDO_MARGINS)
        return self._best(run) if run.is_validated and last < top - gap else self._latest(run)

    def _latest(self, run: Run) -> Fit:
        return self._fit(run, run.state.machine, run.step)

    def _best(self, run: Run) -> Fit:
        return self._fit(run, run.best, int(run.history[np.nanargmax(run.ranked_scores)]["step"]))

    def _fit(self, run: Run, machine: Any, step: int) -> Fit:
        settings = {
            "steps": step,
            "batch_size": run.recipe.batch_size,
            "negative": repr(run.recipe.method.negative),
            "decay": float(run.recipe.decay),
            "rate": run.recipe.rate,
            "devices": run.recipe.n_devices,
        }
        return Fit(restored(self.model, machine), _columns(run.history), settings, self.trials)


def _is_below(run: Run, factor: float, gap: float) -> bool:
    """Whether the score is this far below both the first one and that of independent bits."""
    return not run.scores()[-1] > factor * min(run.scores()[0], run.independent_score) - gap


def _has_collapsed(run: Run, checks: int) -> bool:
    """Gains count from the score of independent bits, and only large ones can be lost."""
    base = run.independent_score
    gains = run.scores() - base
    # A stream's scores are of changing rows, so they cannot be compared.
    is_large = gains.max() > 1 + 0.1 * abs(base) and not run.is_streamed
    return bool(is_large and np.all(gains[-checks:] < _KEPT_SHARE * gains.max()))


def _divergence(run: Run) -> NotConverged:
    first, last = run.scores()[[0, -1]]
    return NotConverged(
        f"training diverged: the {run.recipe.scorer.name} fell from {first:.4g} to {last:.4g} by "
        f"step {run.step}; lower the learning rate, or use a negative phase that mixes better"
    )


def _columns(history: list[Figures]) -> dict[str, np.ndarray]:
    """A figure that a check lacks is NaN there."""
    names = dict.fromkeys(name for figures in history for name in figures)
    return {name: np.array([figures.get(name, np.nan) for figures in history]) for name in names}

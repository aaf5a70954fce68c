"""Choosing the first weights, the decay and the length of a run, by short trial runs.

The decay climbs to its best score in three or four runs, where a grid of its range would take nine.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import NamedTuple

import jax
import numpy as np
import optax

from stoqjax.errors import NotConverged
from stoqjax.runtime.programs import program
from stoqjax.runtime.random import Seed, fork, generator
from stoqjax.training.data.rows import Rows
from stoqjax.training.networks.network import Parameters
from stoqjax.training.networks.parametrisation import Form, family, with_means
from stoqjax.training.recipe import TRIAL_STEPS, Recipe, is_default
from stoqjax.training.run import Trainer, Training
from stoqjax.training.schedule import margin, update
from stoqjax.training.step import Method

# A trial that sees each row fewer times than this cannot show overfitting.
_FEWEST_EPOCHS = 10
_RATIO, _MOST_MOVES = 3.0, 4
_HELD_SHARE, _MOST_FOLDS = 0.2, 5
# Folds are added until this many observations are held out, or one step of each is this much work.
_ENOUGH_HELD, _FOLD_WORK = 2000, 1.5e6
# So many folds mean few rows, which are learnt in half the steps. The fewest rows always get them.
_MANY_FOLDS, _FEW_ROWS = 3, 100
# Machines this narrow always try a large start, and others if they learn nothing without.
_FEW_BITS = 20
# Above the first decay the search looks downwards first. A large start is tried below the second.
_STRONG_DECAY, _WEAK_DECAY = 0.005, 0.001
# Runs grow by this factor if the last such growth was promising, and the next one gains clearly.
_GROWTH, _PROMISING_GAIN, _CLEAR_GAIN = 4, 0.05, 0.02


class Choice(NamedTuple):
    """`steps` is the least length of the last run. See `large_init` for `is_large`."""

    decay: float
    steps: int = 0
    is_large: bool = False
    table: Mapping[str, np.ndarray] = MappingProxyType({})


def can_try(machine: Parameters, recipe: Recipe, rows: Rows, validation: Rows | None) -> bool:
    if rows.is_exact:
        # Without hidden nodes there is one optimum, and nothing to choose.
        return recipe.is_cheap and machine.n_hidden > 0
    seen = recipe.trial_steps * recipe.batch_size
    is_short = recipe.is_full_batch or seen >= _FEWEST_EPOCHS * rows.size
    return is_short and (validation is not None or rows.size >= _MOST_FOLDS)


def _freezes_weights(method: Method, machine: Parameters) -> bool:
    """Weights that a user's optimiser leaves alone must keep the values that they came with."""
    if is_default(method.optimizer) or method.needs_loss:
        return False
    updates = _first_updates(method.optimizer, jax.tree.map(np.ones_like, machine))
    return not all(np.asarray(part).all() for part in family(machine).parts(updates)[0])


@program(static=(0,))
def _first_updates(optimizer: optax.GradientTransformation, ones: Parameters) -> Parameters:
    return update(optimizer, ones, optimizer.init(ones), ones)[0]


@dataclass
class Trials:
    """Scores by a run's length and its `place`, the power of the ratio that scales its decay.

    `large` is another start than the new `machine`, or None if that one is trained already.
    """

    trainer: Trainer
    seed: Seed
    machine: Parameters
    large: Parameters | None
    form: Form
    recipe: Recipe
    rows: Rows
    validation: Rows | None

    def __post_init__(self) -> None:
        self._scores: dict[tuple[int, int, int, bool], float] = {}
        self._folds, self._is_large = self._split(), False

    def choose(self) -> Choice:
        recipe, steps = self.recipe, self.recipe.trial_steps
        if self.rows.is_exact or len(self._folds) >= _MANY_FOLDS:
            steps = max(steps // 2, min(steps, TRIAL_STEPS // 2))
        first = self._choose_start(steps)
        best = self._climb(steps, first, -1 if recipe.decay > _STRONG_DECAY else 1)
        choice = self._choice(steps, best)
        if not (recipe.may_grow and self._gain(steps, best) > _PROMISING_GAIN):
            return choice
        if not is_default(recipe.method.optimizer):
            # These trials were long already, and ended too soon to show what decay is good for.
            decay = max(choice.decay, recipe.decay)
            return choice._replace(decay=decay, steps=recipe.trial_steps * _GROWTH)
        self._folds, steps = self._folds[: -(-len(self._folds) // 2)], steps * _GROWTH
        if self._gain(steps, best) > _CLEAR_GAIN:
            return self._choice(steps, self._climb(steps, best, -1))._replace(steps=steps * _GROWTH)
        return choice

    def _choose_start(self, steps: int) -> int:
        """Choose between the starts, and return the place at which the better one was tried.

        Small weights feel only correlations of pairs, so they learn a parity by luck or never.
        """
        timid = self._score(steps, 0)
        has_learnt = self._learnt(timid) > margin(timid)
        may_be_large = self.large is not None and self.recipe.is_cheap and self.machine.n_hidden > 0
        if has_learnt and not (may_be_large and self.machine.n_visible <= _FEW_BITS):
            return 0
        # Strong decay takes any start to zero weights, where all decays score alike.
        place = -sum(self.recipe.decay / _RATIO**n > _WEAK_DECAY for n in range(_MOST_MOVES))
        if may_be_large and _freezes_weights(self.recipe.method, self.machine):
            return 0
        is_luck = has_learnt and not self.rows.has_correlated_pair
        self._is_large = may_be_large
        if self._score(steps, place) > timid + margin(timid) * (-1 if is_luck else 1):
            return place
        self._is_large = False
        # Halfway there, few rows are not yet learnt by heart.
        return 0 if has_learnt or self._score(steps, place // 2) <= timid else place // 2

    def _learnt(self, score: float) -> float:
        """The gain over independent bits."""
        return score - float(np.mean([kept.score_of(held) for kept, held in self._folds]))

    def _gain(self, steps: int, place: int) -> float:
        """The share of a run's gain over independent bits that a shorter run lacks."""
        score, shorter = self._score(steps, place), self._score(steps // _GROWTH, place)
        is_better = score > shorter + margin(score) and self._learnt(score) > 0
        return (score - shorter) / self._learnt(score) if is_better else 0.0

    def _climb(self, steps: int, best: int, direction: int) -> int:
        def improves(direction: int) -> bool:
            here, there = self._score(steps, best), self._score(steps, best + direction)
            # Each step down matters less than the last, so a slight gain ends the descent.
            return there - here > (margin(there) / 20 if direction < 0 else 0)

        if self.rows.is_exact:
            return best
        if abs(best + direction) > _MOST_MOVES or not improves(direction):
            direction = -direction
        while abs(best + direction) <= _MOST_MOVES and improves(direction):
            best += direction
        return best

    def _choice(self, steps: int, best: int) -> Choice:
        """The decay at the top of a parabola through the best three trials, and all trials."""
        if self.rows.is_exact:
            return Choice(0.0, is_large=self._is_large)
        wanted = steps, self._is_large
        places = sorted({place for n, place, _, large in self._scores if (n, large) == wanted})
        scores = {place: self._score(steps, place) for place in places}
        below, top, above = (scores.get(best + shift, -np.inf) for shift in (-1, 0, 1))
        curvature = below + above - 2 * top
        is_peak = -np.inf < curvature < 0 and top >= max(below, above)
        shift = (below - above) / (2 * curvature) if is_peak else 0.0
        table = {
            "decay": self.recipe.decay * _RATIO ** np.array(places),
            f"validation_{self.recipe.scorer.name}": np.array(list(scores.values())),
        }
        return Choice(self.recipe.decay * _RATIO ** (best + shift), 0, self._is_large, table)

    def _score(self, steps: int, place: int) -> float:
        trials = [(steps, place, fold, self._is_large) for fold in range(len(self._folds))]
        for trial in trials:
            if trial not in self._scores:
                self._scores[trial] = self._run(*trial)
        return float(np.mean([self._scores[trial] for trial in trials]))

    def _run(self, steps: int, place: int, fold: int, is_large: bool) -> float:
        (kept, held), decay = self._folds[fold], self.recipe.decay * _RATIO**place
        start = self.large if is_large else self.machine
        start = start if self.large is None else with_means(start, kept.means)
        # The same prior weighs more against fewer rows.
        more = self.rows.counts.sum() / kept.counts.sum()
        recipe = replace(self.recipe, steps=steps, decay=float(decay * more))
        run = Training(self.trainer, fork(self.seed, fold), start, self.form, recipe, kept, held)
        try:
            score = float(run.finish(f"trying decay {decay:.1e}").ranked_scores[-1])
        except NotConverged:
            score = -np.inf
        run.close()
        return score

    def _split(self) -> list[tuple[Rows, Rows]]:
        if held := self.rows if self.rows.is_exact else self.validation:
            return [(self.rows, held)]
        wanted = math.ceil(_ENOUGH_HELD / (_HELD_SHARE * self.rows.size))
        fewest = _MANY_FOLDS if self.rows.size < _FEW_ROWS else 1
        count = int(np.clip(min(wanted, _FOLD_WORK // self.recipe.work), fewest, _MOST_FOLDS))
        return self.rows.folds(generator(self.seed), _HELD_SHARE, count)

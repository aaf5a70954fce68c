"""Choosing the weight decay by short runs that hold out some of the rows."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from stoqjax.errors import NotConverged
from stoqjax.sampling.random import fork
from stoqjax.training.forms import count_weights, with_means
from stoqjax.training.noise import generator
from stoqjax.training.recipe import Recipe
from stoqjax.training.rows import Rows
from stoqjax.training.run import Run
from stoqjax.training.session import Session

# A trial that sees each row fewer times than this cannot show overfitting.
_FEWEST_EPOCHS = 10
_RATIO, _MOST_MOVES = 3.0, 4
_HELD_SHARE, _MOST_FOLDS = 0.2, 5
# Folds are added until this many observations are held out, or their steps cost this many weights
# times rows. A node value of an exact sum costs several of those.
_ENOUGH_HELD, _FOLD_WORK, _SUM_PRICE = 2000, 5e5, 8


def can_try(recipe: Recipe, rows: Rows, validation: Rows | None) -> bool:
    seen = recipe.trial_steps * recipe.batch_size
    is_short = recipe.is_full_batch or seen >= _FEWEST_EPOCHS * rows.size
    return is_short and not rows.is_exact and (validation is not None or rows.size >= _MOST_FOLDS)


def best_decay(
    session: Session,
    seed: np.ndarray,
    machine: Any,
    is_new: bool,
    recipe: Recipe,
    rows: Rows,
    validation: Rows | None,
) -> tuple[float, dict[str, np.ndarray]]:
    """The best decay, and the table of trials.

    It moves by a fixed ratio while the score improves, and then takes the top of a parabola.
    """
    folds = [(rows, validation)] if validation else _folds(seed, machine, recipe, rows)
    scores: dict[int, float] = {}

    def one_fold(number: int, decay: float) -> float:
        kept, held = folds[number]
        start = with_means(machine, kept.means) if is_new else machine
        # The same prior weighs more against fewer rows.
        trial = replace(recipe, steps=recipe.trial_steps, decay=decay * rows.size / kept.size)
        run = Run(session, fork(seed, number), start, trial, kept, held)
        try:
            return float(run.finish(f"trying decay {decay:.1e}").ranked_scores[-1])
        except NotConverged:
            return -np.inf

    def score(place: int) -> float:
        if place not in scores:
            decay = recipe.decay * _RATIO**place
            scores[place] = float(np.mean([one_fold(n, decay) for n in range(len(folds))]))
        return scores[place]

    best, direction = 0, 1 if score(0) < score(1) else -1
    while abs(best) < _MOST_MOVES and score(best + direction) > score(best):
        best += direction
    below, top, above = (scores.get(best + shift, -np.inf) for shift in (-1, 0, 1))
    curvature = below + above - 2 * top
    shift = (below - above) / (2 * curvature) if -np.inf < curvature < 0 else 0.0
    places = np.array(sorted(scores))
    table = {
        "decay": recipe.decay * _RATIO**places,
        f"validation_{recipe.scorer.name}": np.array([scores[place] for place in places]),
    }
    return recipe.decay * _RATIO ** (best + shift), table


def _folds(seed: np.ndarray, machine: Any, recipe: Recipe, rows: Rows) -> list[tuple[Rows, Rows]]:
    wanted = math.ceil(_ENOUGH_HELD / (_HELD_SHARE * rows.size))
    total, hidden, size = recipe.method.total, recipe.method.hidden, recipe.batch_size
    sums = (total.work if total else 0) + (size * hidden.work if hidden else 0)
    affordable = _FOLD_WORK // ((count_weights(machine) + 1) * size + _SUM_PRICE * sums)
    count = int(np.clip(min(wanted, affordable), 1, _MOST_FOLDS))
    return rows.folds(generator(seed), _HELD_SHARE, count)

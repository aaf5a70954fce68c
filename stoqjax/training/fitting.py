"""`fit`: the front door of training."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
import optax

from stoqjax.arrays import Array, as_bits, real_array, whole_number
from stoqjax.errors import InvalidInput
from stoqjax.machines import DBM, RBM
from stoqjax.runtime.random import fork, key_of, seed_of
from stoqjax.training import forms, trials
from stoqjax.training.data import read_target
from stoqjax.training.final import Final
from stoqjax.training.negative import External, Strategy
from stoqjax.training.noise import generator
from stoqjax.training.pretraining import pretrained
from stoqjax.training.recipe import (
    Wishes,
    choose,
    for_stacked,
    for_trained,
    shortened,
    strategy,
)
from stoqjax.training.result import Fit
from stoqjax.training.rows import Rows
from stoqjax.training.run import Figures, Run
from stoqjax.training.session import Session

CHECKS = 20
# From this many observations on, the final model can spare some for validation.
_PLENTY, _HELD = 20_000, 1000
# With pre-training, the upper RBMs and the joint run take this many times fewer steps.
_UPPER_LAYER_SAVING, _JOINT_SAVING = 10, 3


def fit(
    key: Array,
    machine: Any,
    data: Any,
    optimizer: optax.GradientTransformation | None = None,
    *,
    weights: Any = None,
    negative: str | Strategy | Callable[[Array, Any, int], Any] | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    decay: float | None = None,
    validation: Any = None,
    schedule: bool = True,
    centre: bool = True,
    pretrain: bool | None = None,
    parallel: bool | None = None,
    checks: int = CHECKS,
    callback: Callable[[Fit], bool | None] | None = None,
    checkpoint: str | os.PathLike | None = None,
    save_seconds: float = 10.0,
    progress: bool | None = None,
) -> Fit:
    """Train an RBM, DBM, BoltzmannMachine or Ising to give `data` a high likelihood.

    `data` is rows of bits (with `weights`, if any), an iterable of batches of rows, another machine
    or a vector of probabilities. `optimizer` is any optax transformation; unless `schedule` is off,
    its updates are multiplied by a warm-up and a cosine. `negative` is "exact", "persistent",
    "contrastive", "tempering", a strategy object or a function `(key, machine, n) -> bits`.
    `validation` is rows to validate on, or False for none; by default some of `data` are held out.
    `callback` gets the `Fit` so far at each of the `checks`, and ends the run by returning True.
    A call that is stopped resumes from `checkpoint`. Divergence raises `NotConverged`, whose
    `partial` is the last good `Fit`. Whatever is left as None is chosen; see docs/training.md.
    """
    seed, model, machine = seed_of(key), machine, forms.trainable(machine)
    wishes = Wishes(
        _checked_optimizer(optimizer),
        strategy(negative),
        None if steps is None else whole_number(steps, "steps", 1),
        None if batch_size is None else whole_number(batch_size, "batch_size", 1),
        bool(schedule),
        bool(centre),
        parallel,
    )
    checks = whole_number(checks, "checks", 1)
    decay = None if decay is None else _not_negative(decay, "decay")
    if not (callback is None or callable(callback)):
        raise InvalidInput(f"callback must be a function of a Fit, not {callback!r:.60}")
    rows, stream = read_target(key_of(fork(seed, 0)), data, weights, machine.n_visible)
    held = None
    if not isinstance(validation, bool | None):
        held = read_target(key_of(fork(seed, 1)), validation, None, machine.n_visible)[0]
    length = stream.length if stream else None
    recipe, is_new = choose(machine, rows, length, wishes), forms.is_new(model)
    if not is_new and optimizer is None:
        recipe = for_trained(recipe, machine, rows)
    external = wishes.negative if isinstance(wishes.negative, External) else None
    # A user's sampler may be costly, so the runs before the last use ours.
    early_wishes = replace(wishes, negative=None) if external else wishes
    machine = forms.without_symmetry(machine, generator(seed, 2))
    is_deep = isinstance(machine, DBM) and len(machine.weights) > 1
    if pretrain and not is_deep:
        raise InvalidInput("pretrain needs a DBM with dense weights and two or more hidden layers")
    if pretrain is None:
        pretrain = is_deep and is_new and recipe.method.hidden is None

    with Session(
        progress=progress,
        checkpoint=checkpoint,
        save_seconds=_not_negative(save_seconds, "save_seconds"),
        unit="steps",
    ) as session:
        # Pre-training sees every row, so its trials are those of the first RBM.
        tried = RBM._from_layers(machine) if pretrain else machine
        trial = choose(tried, rows, length, early_wishes) if pretrain or external else recipe
        choice = trials.Choice(recipe.decay if decay is None else decay)
        # The first rows of a stream may not stand for the rest.
        may_try = validation is not False and not stream
        if decay is None and may_try and trials.can_try(tried, trial, rows, held):
            bold = forms.emboldened(tried, generator(seed, 8)) if is_new else None
            choice = trials.Trials(session, fork(seed, 3), tried, bold, trial, rows, held).choose()
        elif may_try and not held and _PLENTY <= rows.size < np.inf and not recipe.is_full_batch:
            ((rows, held),) = rows.folds(generator(seed, 4), _HELD / rows.size, 1)
        if choice.is_bold:
            machine = forms.emboldened(machine, generator(seed, 8))
        if recipe.may_grow:
            recipe = replace(recipe, steps=max(recipe.steps, choice.steps))
        if pretrain:
            train = partial(_train_layer, session, fork(seed, 5), early_wishes, choice, is_new)
            machine = pretrained(machine, rows, generator(seed, 6), train)
            recipe = for_stacked(recipe, machine)
            recipe = recipe if steps or stream else shortened(recipe, _JOINT_SAVING)
        elif is_new:
            machine = forms.with_means(machine, rows.means)
        sampler = partial(_call_sampler, external, model) if external else None
        final = Final(model, dict(choice.table), external.calls if external else checks, callback)
        return final.train(
            lambda last: Run(session, fork(seed, 7), machine, last, rows, held, stream, sampler),
            replace(recipe, decay=choice.decay),
        )


def _train_layer(
    session: Session,
    seed: np.ndarray,
    wishes: Wishes,
    choice: trials.Choice,
    is_new: bool,
    layer: int,
    rbm: RBM,
    rows: Rows,
) -> RBM:
    recipe = replace(choose(rbm, rows, None, wishes), decay=choice.decay)
    if layer:
        recipe = shortened(recipe, _UPPER_LAYER_SAVING)
    else:
        recipe = replace(recipe, steps=max(recipe.steps, choice.steps))
    start = forms.with_means(rbm, rows.means) if is_new else rbm
    run = Run(session, fork(seed, layer), start, recipe, rows)
    return jax.device_get(run.finish(f"pre-training layer {layer + 1}").state.machine)


def _call_sampler(
    external: External, model: Any, seed: np.ndarray, machine: Any
) -> tuple[np.ndarray, Figures]:
    found = external.sampler(key_of(seed), forms.restored(model, machine), external.samples)
    bits = as_bits(found, "the result of the negative sampler")
    if bits.ndim != 2 or not len(bits) or bits.shape[1] not in (model.n_visible, model.n_nodes):
        raise InvalidInput(
            f"the negative sampler must return bits of shape (n, {model.n_nodes}) or "
            f"(n, {model.n_visible}), not {bits.shape}"
        )
    metrics: Any = getattr(external.sampler, "metrics", dict)()
    return bits, {str(name): float(value) for name, value in metrics.items()}


def _checked_optimizer(optimizer: Any) -> optax.GradientTransformation | None:
    if optimizer is None:
        return None
    if isinstance(optimizer, type) or not hasattr(optimizer, "init"):
        raise InvalidInput(
            "optimizer must be an optax transformation, such as optax.adam(1e-2), "
            f"not {optimizer!r:.60}"
        )
    return optax.GradientTransformation(optimizer.init, optimizer.update)


def _not_negative(value: Any, name: str) -> float:
    number = real_array(value, name)
    if number.ndim or not 0 <= number < np.inf:
        raise InvalidInput(f"{name} must be a finite number that is not negative, not {value!r}")
    return float(number)

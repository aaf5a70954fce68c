"""`fit`: the front door of training."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import optax

from stoqjax.arrays import Key, real_array, whole_number
from stoqjax.errors import InvalidInput, Unfinished
from stoqjax.machines import DBM, RBM
from stoqjax.machines.labels import visible_labels, with_labels
from stoqjax.runtime.random import Seed, fork, generator, key_of, seed_of
from stoqjax.runtime.runner import Runner
from stoqjax.training import trials
from stoqjax.training.data.rows import Rows
from stoqjax.training.data.targets import read_target
from stoqjax.training.divergence import Callback, train_finally
from stoqjax.training.negative.strategy import Strategy
from stoqjax.training.networks import parametrisation
from stoqjax.training.networks.parametrisation import Form, Model
from stoqjax.training.pretraining import pretrained, within
from stoqjax.training.recipe import (
    Options,
    Recipe,
    choose,
    for_stacked,
    for_trained,
    shortened,
    strategy,
)
from stoqjax.training.result import Fit
from stoqjax.training.run import Trainer, Training

CHECKS = 20
# From this many observations on, the final model can spare some for validation.
_PLENTY, _HELD = 20_000, 1000
# With pre-training, the upper RBMs and the joint run take this many times fewer steps.
_UPPER_LAYER_SAVING, _JOINT_SAVING = 10, 3


def fit(
    key: Key,
    machine: Model,
    data: Any,
    optimizer: optax.GradientTransformation | None = None,
    *,
    weights: Any = None,
    negative: str | Strategy | Callable[[Key, Any, int], Any] | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    decay: float | None = None,
    validation: Any = None,
    schedule: bool = True,
    centre: bool = True,
    pretrain: bool | None = None,
    parallel: bool | None = None,
    checks: int = CHECKS,
    callback: Callback | None = None,
    checkpoint: str | os.PathLike | None = None,
    save_seconds: float = 10.0,
    progress: bool | None = None,
) -> Fit:
    """Train an RBM, DBM, BoltzmannMachine or Ising to give `data` a high likelihood.

    `data` is rows of bits (with `weights`, if any), an iterable of batches of rows, another machine
    or a vector of probabilities. `optimizer` is any optax transformation; unless `schedule` is off,
    its updates are multiplied by a warm-up and a cosine. `negative` is "exact", "persistent",
    "contrastive", "tempering", a strategy object or a function `(key, machine, n) -> bits`.
    A machine without labels takes those of named columns, or of the other machine.
    `validation` is rows to validate on, or False for none; by default some of `data` are held out.
    `callback` gets the `Fit` so far at each of the `checks`, and ends the run by returning True.
    A call that is stopped resumes from `checkpoint`. Divergence raises `NotConverged`, whose
    `partial` is the last good `Fit`, and a checkpoint that cannot be written raises `NotSaved`,
    likewise. Whatever is left as None is chosen; see docs/training.md.
    """
    seed, start, form = seed_of(key), parametrisation.trainable(machine), Form.of(machine)
    options = Options(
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
    rows, reader, named = read_target(key_of(fork(seed, 0)), data, weights, machine)
    held = None
    if not isinstance(validation, bool | None):
        held = read_target(key_of(fork(seed, 1)), validation, None, named, "validation").rows
    length = reader.length if reader else None
    recipe, is_new = choose(start, rows, length, options), parametrisation.is_new(machine)
    if not is_new and optimizer is None:
        recipe = for_trained(fork(seed, 9), recipe, start, rows)
    start = parametrisation.without_symmetry(start, generator(seed, 2))
    is_deep = isinstance(start, DBM) and len(start.weights) > 1
    if pretrain and not is_deep:
        raise InvalidInput("pretrain needs a DBM with dense weights and two or more hidden layers")
    if pretrain is None:
        pretrain = is_deep and is_new and recipe.method.hidden is None
    # Pre-training sees every row, so its trials are those of the first RBM.
    tried = RBM._from_layers(start) if pretrain else start
    early, host_calls = options, recipe.method.negative.host_calls
    if options.negative and (pretrain or host_calls):
        # A sampler on the host may be costly, so only the last run calls it.
        stand_in = None if host_calls else options.negative.for_pretraining()
        early = replace(options, negative=stand_in)
    trial = choose(tried, rows, length, early) if pretrain or host_calls else recipe

    save_seconds = _not_negative(save_seconds, "save_seconds")
    runner = Runner(np.inf, progress, "", checkpoint, save_seconds=save_seconds, unit="steps")
    with _labelling(named) as labelled, runner:
        trainer, choice = Trainer(runner), trials.Choice(recipe.decay if decay is None else decay)
        # The first rows of a stream may not stand for the rest.
        may_try = validation is not False and not reader
        if decay is None and may_try and trials.can_try(tried, trial, rows, held):
            large = parametrisation.large_init(tried, generator(seed, 8)) if is_new else None
            starts = tried, large, Form.of(tried) if pretrain else form
            with within(start) if pretrain else nullcontext():
                choice = trials.Trials(trainer, fork(seed, 3), *starts, trial, rows, held).choose()
        elif may_try and not held and _PLENTY <= rows.size < np.inf and not recipe.is_full_batch:
            ((rows, held),) = rows.folds(generator(seed, 4), _HELD / rows.size, 1)
        if choice.is_large:
            start = parametrisation.large_init(start, generator(seed, 8))
        if recipe.may_grow:
            recipe = replace(recipe, steps=max(recipe.steps, choice.steps))
        if pretrain:
            train = partial(_train_layer, trainer, fork(seed, 5), early, choice, is_new)
            start = pretrained(start, rows, generator(seed, 6), train)
            recipe = for_stacked(recipe, start)
            recipe = recipe if steps or reader else shortened(recipe, _JOINT_SAVING)
        elif is_new:
            start = parametrisation.with_means(start, rows.means)

        def attempt(recipe: Recipe) -> Training:
            sources = rows, held, reader
            return Training(trainer, fork(seed, 7), start, form, recipe, *sources, choice.table)

        recipe = replace(recipe, decay=choice.decay)
        report = None if callback is None else lambda so_far: callback(labelled(so_far))
        return labelled(train_finally(attempt, recipe, host_calls or checks, report))


@contextmanager
def _labelling(named: Model) -> Iterator[Callable[[Fit], Fit]]:
    """Only results take the data's labels: a user's sampler knows the machine as it was given."""

    def labelled(result: Fit) -> Fit:
        return replace(result, model=with_labels(result.model, visible_labels(named)))

    try:
        yield labelled
    except Unfinished as error:
        if isinstance(error.partial, Fit):
            error.partial = labelled(error.partial)
        raise


def _train_layer(
    trainer: Trainer,
    seed: Seed,
    options: Options,
    choice: trials.Choice,
    is_new: bool,
    layer: int,
    rbm: RBM,
    rows: Rows,
) -> RBM:
    recipe = replace(choose(rbm, rows, None, options), decay=choice.decay)
    if layer:
        recipe = shortened(recipe, _UPPER_LAYER_SAVING)
    else:
        recipe = replace(recipe, steps=max(recipe.steps, choice.steps))
    start = parametrisation.with_means(rbm, rows.means) if is_new else rbm
    run = Training(trainer, fork(seed, layer), start, Form.of(rbm), recipe, rows)
    trained = run.finish(f"pre-training layer {layer + 1}").machine()
    run.close()
    return trained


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

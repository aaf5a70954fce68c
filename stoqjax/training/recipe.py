"""The default settings of a run, as functions of the machine's shape and the data's size."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
import optax

from stoqjax.errors import InvalidInput, TooLarge
from stoqjax.machines import BoltzmannMachine
from stoqjax.runtime import devices
from stoqjax.training.forms import count_weights, family
from stoqjax.training.negative import Contrastive, Exact, External, Persistent, Strategy, Tempering
from stoqjax.training.rows import Rows
from stoqjax.training.scores import SCORED_ROWS, Scorer
from stoqjax.training.step import Method
from stoqjax.training.sums import plan_sum

# Fixed objects, so that runs share compiled programs. Momentum speeds up exact gradients, but it
# lets the model outrun persistent chains: on MNIST it costs 3 nats.
ADAM = optax.chain(optax.scale_by_adam(b2=0.99, eps=1e-6), optax.scale(-1))
RMS_PROP = optax.chain(optax.scale_by_rms(0.99, 1e-8, bias_correction=True), optax.scale(-1))
STRATEGIES = {
    "exact": Exact,
    "persistent": Persistent,
    "contrastive": Contrastive,
    "tempering": Tempering,
}

BATCH_SIZE = 100
EPOCHS = 60
FEWEST_STEPS, MOST_STEPS = 3000, 60_000
TRIAL_STEPS = 2000
STEPS_PER_CALL = 20
# A user's optimiser is seldom as bold as ours, so cheap runs are this many times longer.
_PATIENCE = 5
# The weight decay, times the number of observations, where no trials choose it.
PRIOR_STRENGTH = 2.0
_TRAINED_RATE, _STACKED_RATE = 0.5, 0.25
_HIDDEN_NOISE = 3.0

# Limits on exact sums, in node values: by default in each step, on request, and in each check.
_STEP_WORK, _MOST_STEP_WORK, _CHECK_WORK = 1e5, 1e9, 6e7
# Up to so many weights times rows, each step takes all the distinct rows.
_FULL_BATCH_WORK = 5e5
# Steps of at most this much work leave time for further trials. See `step_work`.
_CHEAP_WORK, _NODE_PRICE = 1.5e6, 8
# Sharing a step among devices pays from this many weights times rows.
_PARALLEL_WORK = 3e7


@dataclass(frozen=True)
class Recipe:
    """`rate` multiplies the optimiser's updates. With `may_grow`, trials may raise `steps`.

    `is_stacked` marks a start from pre-training.
    """

    method: Method
    scorer: Scorer
    batch_size: int
    is_full_batch: bool
    steps: int
    trial_steps: int
    rate: float
    decay: float
    schedule: bool
    n_devices: int
    is_cheap: bool = field(repr=False)
    may_grow: bool = field(repr=False)
    is_stacked: bool = field(default=False, repr=False)


@dataclass(frozen=True)
class Wishes:
    """The user's settings, with None where the choice is ours."""

    optimizer: optax.GradientTransformation | None = None
    negative: Strategy | None = None
    steps: int | None = None
    batch_size: int | None = None
    schedule: bool = True
    centre: bool = True
    parallel: bool | None = None


def strategy(negative: Any) -> Strategy | None:
    if negative is None or isinstance(negative, Strategy):
        return negative
    if isinstance(negative, str) and negative in STRATEGIES:
        return STRATEGIES[negative]()
    if callable(negative) and not isinstance(negative, type):
        return External(negative)
    raise InvalidInput(
        f"negative must be one of {', '.join(STRATEGIES)}, a strategy such as Persistent(), "
        f"or a function (key, machine, n) -> bits, not {negative!r:.60}"
    )


def choose(machine: Any, rows: Rows, length: int | None, wishes: Wishes) -> Recipe:
    """`length` is None for rows in memory. For a stream it is the number of rows, or 0."""
    size = count_weights(machine) + machine.n_nodes
    most = wishes.batch_size or max(BATCH_SIZE, _FULL_BATCH_WORK / size)
    is_full_batch = length is None and len(rows) <= most
    batch_size = len(rows) if is_full_batch else wishes.batch_size or BATCH_SIZE
    parallel = size * batch_size >= _PARALLEL_WORK if wishes.parallel is None else wishes.parallel
    n_devices = devices.device_count() if parallel else 1
    if is_full_batch:
        # Rounded up, so that similar data compiles no new program.
        batch_size += -batch_size % (1 << max(batch_size.bit_length() - 2, 4))
    batch_size += -batch_size % n_devices

    hidden, total = plan_sum(machine, clamped=True), plan_sum(machine, clamped=False)
    negative = wishes.negative or (Exact() if total.work <= _STEP_WORK else Persistent())
    optimizer = wishes.optimizer or (ADAM if isinstance(negative, Exact) else RMS_PROP)
    needs_loss = wishes.optimizer is not None and _needs_loss(optimizer, machine)
    if needs_loss and max(total.work, batch_size * hidden.work) > _CHECK_WORK:
        raise InvalidInput(
            "this optimiser needs the value of the loss, and the machine is too large for an exact "
            "log Z in each step; use one that takes gradients alone, such as optax.adam"
        )
    if isinstance(negative, Exact) and total.work > _MOST_STEP_WORK:
        raise TooLarge("the machine is too large for an exact negative phase; use 'persistent'")
    is_exact = not hidden.is_closed_form and batch_size * hidden.work <= 2 * _STEP_WORK
    method = Method(
        optimizer,
        negative,
        hidden if is_exact or needs_loss else None,
        total if isinstance(negative, Exact) or needs_loss else None,
        needs_loss,
        wishes.centre and not needs_loss,
    )
    is_scored = total.work <= _CHECK_WORK and SCORED_ROWS * hidden.work <= _CHECK_WORK

    patience = _PATIENCE if wishes.optimizer and size * batch_size <= _FULL_BATCH_WORK else 1
    patience, fewest = (
        (1, FEWEST_STEPS // 10) if needs_loss else (patience, patience * FEWEST_STEPS)
    )
    if wishes.steps:
        steps = wishes.steps
    elif isinstance(negative, External):
        steps = STEPS_PER_CALL * negative.calls
    elif is_full_batch:
        steps = fewest
    else:
        observations = len(rows) if rows.is_exact else rows.size
        steps = int(np.clip(EPOCHS * observations / batch_size, fewest, MOST_STEPS))
        steps = max(steps, math.ceil(4 * max(length or 0, len(rows)) / batch_size))
    is_ours = not (wishes.steps or needs_loss or isinstance(negative, External))
    is_cheap = step_work(machine, method, batch_size) <= _CHEAP_WORK
    return Recipe(
        method,
        Scorer(hidden, total) if is_scored else Scorer(None, None),
        batch_size,
        is_full_batch,
        steps,
        min(steps, patience * TRIAL_STEPS),
        1.0 if wishes.optimizer else _learning_rate(machine, steps),
        PRIOR_STRENGTH / max(rows.size, length or 0),
        wishes.schedule,
        n_devices,
        is_cheap,
        is_cheap and is_ours,
    )


def step_work(machine: Any, method: Method, batch_size: int) -> float:
    """In weights times rows. A node value of an exact sum or of a chain costs several of those."""
    draws = (method.negative.n_chains or batch_size) * getattr(method.negative, "sweeps", 0)
    sums = ((method.total, 1), (method.hidden, batch_size))
    values = draws * machine.n_nodes + sum(plan.work * count for plan, count in sums if plan)
    return (count_weights(machine) + machine.n_nodes) * batch_size + _NODE_PRICE * values


def is_default(optimizer: optax.GradientTransformation) -> bool:
    return optimizer in (ADAM, RMS_PROP)


def shortened(recipe: Recipe, factor: int) -> Recipe:
    return replace(recipe, steps=max(recipe.steps // factor, min(recipe.steps, FEWEST_STEPS)))


def for_trained(recipe: Recipe, machine: Any, rows: Rows) -> Recipe:
    """Smaller steps for a machine that already knows the data, so that it does not forget."""
    rows = rows.sample(np.random.default_rng(0), SCORED_ROWS)
    if not recipe.scorer(machine, rows)[0] > rows.independent_score:
        return recipe
    return replace(recipe, rate=recipe.rate * _TRAINED_RATE * min(recipe.steps / FEWEST_STEPS, 1))


def for_stacked(recipe: Recipe, machine: Any) -> Recipe:
    """Smaller steps after pre-training, whose gains would otherwise be lost in their noise."""
    if is_default(recipe.method.optimizer):
        recipe = replace(recipe, rate=_learning_rate(machine, recipe.steps, _STACKED_RATE))
    return replace(recipe, is_stacked=True)


def _learning_rate(machine: Any, steps: int, share: float = 1.0) -> float:
    """Lower for nodes with many weights, which all move at once, and for runs that have time."""
    degree = max(2 * count_weights(machine) / machine.n_nodes, 1)
    rate = 0.06 * share * (degree * max(steps / FEWEST_STEPS, 1)) ** -0.25
    # No data hold the weights between hidden nodes. Their noise must not freeze the chains.
    return min(rate, _HIDDEN_NOISE / max(_hidden_spread(machine), 1) ** 2)


def _hidden_spread(machine: Any) -> float:
    """The spectral norm of random unit weights on the edges between hidden nodes."""
    if isinstance(machine, BoltzmannMachine):
        count = np.count_nonzero(machine.edges.min(axis=1) >= machine.n_visible)
        return 2 * math.sqrt(2 * count / max(machine.n_hidden, 1))
    upper = family(machine).parts(machine)[0][1:]
    return max((float(np.sqrt(matrix.shape).sum()) for matrix in upper), default=0.0)


def _needs_loss(optimizer: optax.GradientTransformation, machine: Any) -> bool:
    """Line searches and the like have required keyword arguments."""
    try:
        jax.eval_shape(lambda m: optimizer.update(m, optimizer.init(m), m), machine)
    except TypeError as error:
        if "required keyword-only" in str(error):
            return True
        raise
    return False

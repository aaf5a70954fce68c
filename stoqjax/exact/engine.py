"""Runs a task on a planned contraction: picks the executor and the arithmetic, and joins slices.

Weights are tried first, because they make each step a matrix product. If any product may have
underflowed, the task is done again in logarithms.
"""

from functools import partial
from types import ModuleType
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from stoqjax.arrays import Array, Scalar, is_traced
from stoqjax.exact.device.device_layout import has_one_shape
from stoqjax.exact.device.tape import TapeRun
from stoqjax.exact.device.unrolled import UnrolledRun
from stoqjax.exact.draws import host_uniforms, uniforms
from stoqjax.exact.host.run import HostRun
from stoqjax.exact.multilinear import map_rows
from stoqjax.exact.plan import BYTES_PER_ENTRY, Request, ScheduledPlan, scheduled_plan
from stoqjax.exact.plan.leaves import placed
from stoqjax.exact.plan.tree import LEAF_BITS, STEP_OVERHEAD
from stoqjax.exact.semirings import TERMS_WITHOUT_ASKING, Flag, Logarithms, Maxima, Weights
from stoqjax.runtime.hardware import hardware
from stoqjax.runtime.programs import program
from stoqjax.runtime.random import Seed

# Concrete weights are contracted in NumPy, unless XLA would save more than this much work.
HOST_WORK, HOST_WORK_BESIDE_A_CARD = 3e8, 3e6
RUN_OVERHEAD = 300_000
# On a CPU, XLA has no overhead a step, but pays this much more for gathering its operands.
CPU_GATHER_SHARE = 0.3
# NumPy permutes by copying, which the memory estimate leaves out.
HOST_MEMORY_RATIO = 2.5
# Rows are vectorised in groups of about this much memory, or more if it takes more to fill a card.
ROW_GROUP_BYTES, BYTES_PER_TILE_VALUE = 4e6, 128
# The most steps that a card unrolls: if all tables are small, if one loop suits all, and at all.
NARROW_TREE, SHORT_TREE, LONG_TREE = 64, 256, 640
# Beyond these, float32 would lose digits of a probability that its result can show.
FLOAT32_ENERGY, FLOAT32_STEPS = 8.0, 256


class Task(NamedTuple):
    """What to compute beside log Z, and the argument that it takes.

    "table": the kept nodes' log-probabilities. "beliefs": the probability of each entry of the
    energy vector. "given": the gradient of the table, weighted by the coefficients of a
    `Mixture`. "draw": `n` states, from a seed. "best": a most likely state, with
    its log-weight in place of log Z. States are their first `n_shown` bits.
    """

    kind: Literal["table", "beliefs", "given", "draw", "best"]
    n: int = 1
    n_shown: int = 0


class Mixture(NamedTuple):
    """A coefficient for each kept state, and the outcome of "table" if slices need weighing."""

    coefficients: Array
    whole: tuple[Array, Array] | None = None


class Outcome(NamedTuple):
    log_z: Array
    value: Array
    is_safe: Flag


Argument: TypeAlias = Seed | Mixture | None


def contract(
    request: Request, task: Task, vector: Array, values: Array, argument: Argument = None
) -> tuple[Array, Array]:
    """log Z and the task's value, with the clamped nodes at `values`.

    If `values` is a matrix, the task is done for each row of it and of `argument`.
    """
    found = scheduled_plan(request, backwards=task.kind != "table")
    inputs = vector, values, argument
    if is_traced(inputs) or (task.kind == "draw" and is_staging()):
        return _traced(found, task, *inputs)
    vector, values = np.asarray(vector, float), np.asarray(values)
    n_rows = len(values) if values.ndim == 2 else 1
    attempts: list[tuple[type[Logarithms], bool]] = [(Weights, True), (Logarithms, True)]
    if task.kind == "best":
        attempts = [(Maxima, True)]
    if not _is_worth_compiling(found, task, request, n_rows):
        argument = jax.tree.map(np.asarray, argument)
        xp: ModuleType = np
    elif is_staging():
        return _traced(found, task, *inputs)
    else:
        xp = jnp
        if task.kind != "best" and _suits_float32(found, vector):
            attempts.insert(0, (Weights, False))
    for arithmetic, x64 in attempts:
        if xp is np:
            with np.errstate(all="ignore"):
                outcome = _rows(found, task, arithmetic(np), vector, values, argument)
        else:
            with jax.enable_x64(x64):
                outcome = _compiled(found, task, arithmetic(jnp), vector, values, argument)
        if np.all(np.asarray(outcome.is_safe)):
            break
    return np.asarray(outcome.log_z), np.asarray(outcome.value)


def is_staging() -> bool:
    """Whether this is inside `jit`, where JAX gives tracers even for concrete inputs."""
    return is_traced(jax.device_put(False))


def _is_worth_compiling(found: ScheduledPlan, task: Task, request: Request, n_rows: int) -> bool:
    cost = found.cost
    if HOST_MEMORY_RATIO * cost.memory > request.max_memory:
        return True
    overhead = cost.slices * (RUN_OVERHEAD + STEP_OVERHEAD * len(found.schedule.operations))
    by_terms = cost.slices * found.plan.multiplications * (task.kind == "best")
    if hardware().is_cpu:
        saved = overhead + by_terms
        return n_rows * (saved - CPU_GATHER_SHARE * max(cost.work - saved, 0)) > HOST_WORK
    # A step costs a card about as much as NumPy's overhead, but once for a group of rows.
    work = by_terms + (cost.sampling_work(task.n) if task.kind == "draw" else cost.work)
    launching = overhead * -(-n_rows // row_group(found, task))
    return n_rows * (work + RUN_OVERHEAD) - launching > HOST_WORK_BESIDE_A_CARD


def _suits_float32(found: ScheduledPlan, vector: np.ndarray) -> bool:
    """Most cards are far slower in float64, and a CPU is not."""
    wants_float64 = jax.dtypes.canonicalize_dtype(float) == np.float64
    if hardware().is_cpu or wants_float64 or len(found.plan.tree.steps) > FLOAT32_STEPS:
        return False
    largest = np.abs(vector[1:], where=vector[1:] < np.inf, out=np.zeros(len(vector) - 1))
    return not found.plan.sliced and largest.max(initial=0) <= FLOAT32_ENERGY


def _executor(found: ScheduledPlan, semiring: Logarithms) -> type[HostRun | TapeRun | UnrolledRun]:
    """Each unrolled step must be compiled, which pays only on a card, and in a short tree."""
    if semiring.xp is np:
        return HostRun
    plan, n_steps = found.plan, len(found.plan.tree.steps)
    # Only tiles bound the memory of a large sum that is taken term by term.
    fits = isinstance(semiring, Weights) or plan.most_terms <= TERMS_WITHOUT_ASKING
    if hardware().is_cpu or n_steps > LONG_TREE or not fits:
        return TapeRun
    most = NARROW_TREE if plan.tree.width <= LEAF_BITS else SHORT_TREE
    return TapeRun if n_steps > most and has_one_shape(plan) else UnrolledRun


@program(static=(0, 1))
def _traced(found: ScheduledPlan, task: Task, *inputs: Any) -> tuple[Array, Array]:
    if task.kind == "best":
        return _rows(found, task, Maxima(jnp), *inputs)[:2]
    # Unlike `cond`, a loop that runs once or never still skips its body under `vmap`.
    return lax.while_loop(
        lambda outcome: ~jnp.all(outcome.is_safe),
        lambda _: _rows(found, task, Logarithms(jnp), *inputs),
        _rows(found, task, Weights(jnp), *inputs),
    )[:2]


def row_group(found: ScheduledPlan, task: Task | None = None) -> int:
    """A row also reads the energy vector, and its gradient is another, however much is clamped."""
    row_bytes = found.cost.memory + BYTES_PER_ENTRY * found.plan.clamping.vector_size
    if task and task.kind == "draw":
        row_bytes += task.n * found.plan.bytes_per_sample
    group_bytes = max(ROW_GROUP_BYTES, BYTES_PER_TILE_VALUE * hardware().tile)
    return max(int(group_bytes / row_bytes), 1)


def _rows(
    found: ScheduledPlan,
    task: Task,
    semiring: Logarithms,
    vector: Array,
    values: Array,
    argument: Any,
) -> Outcome:
    one_row = partial(_slices, found, task, semiring, vector)
    if semiring.xp is np:
        if values.ndim == 1:
            return one_row(values, argument)
        rows = [
            one_row(row, None if argument is None else argument[i]) for i, row in enumerate(values)
        ]
        return Outcome(*map(np.stack, zip(*rows, strict=True)))
    with jax.default_matmul_precision("highest"):
        if values.ndim == 1:
            return one_row(values, argument)
        return map_rows(
            lambda row: one_row(*row),
            (values, argument),
            row_group(found, task) if task.kind == "table" or not hardware().is_cpu else 1,
        )


_compiled = program(static=(0, 1, 2))(_rows)


def _uniforms(xp: ModuleType, seed: Seed, step: Any, n: int) -> Array:
    return host_uniforms(seed, step, n) if xp is np else uniforms(seed, step, n)


def _slices(
    found: ScheduledPlan,
    task: Task,
    semiring: Logarithms,
    vector: Array,
    values: Array,
    argument: Any,
) -> Outcome:
    xp, n_sliced = semiring.xp, len(found.plan.sliced)
    one_slice = partial(_one_slice, found, task, semiring, vector, argument)
    if not n_sliced:
        return one_slice(values, 0)
    n_steps = len(found.plan.tree.steps)

    def add_slice(number: Any, before: Outcome) -> Outcome:
        bits = ((number >> np.arange(n_sliced)) & 1).astype(values.dtype)
        stream = number * (n_steps + 1)
        new = one_slice(xp.concatenate([values, bits]), stream)
        if task.kind == "best":
            log_z = xp.maximum(before.log_z, new.log_z)
            value = xp.where(new.log_z > before.log_z, new.value, before.value)
        else:
            is_possible = new.log_z != -np.inf
            finite = xp.where(is_possible, new.log_z, 0.0)
            log_z = xp.where(is_possible, xp.logaddexp(before.log_z, finite), before.log_z)
            share = xp.exp(xp.where(is_possible, finite - log_z, -np.inf))
            if task.kind == "draw":
                accept = _uniforms(xp, argument, stream + n_steps, task.n) < share
                value = xp.where(accept[:, None], new.value, before.value)
            elif task.kind == "table":
                gap = xp.where(is_possible, finite - before.log_z, -np.inf)
                value = xp.logaddexp(
                    before.value - xp.logaddexp(0.0, gap), new.value - xp.logaddexp(0.0, -gap)
                )
            elif task.kind == "given":
                value = before.value + new.value
            else:
                value = (1 - share) * before.value + share * new.value
        return Outcome(log_z, value, before.is_safe & new.is_safe)

    if task.kind == "table":
        value = xp.full(1 << found.plan.n_kept, -np.inf, vector.dtype)
    elif task.kind in ("beliefs", "given"):
        value = xp.zeros(len(vector), vector.dtype)
    else:
        value = xp.zeros((task.n, task.n_shown), np.int8)
    outcome = Outcome(np.array(-np.inf, vector.dtype), value, np.True_)
    if xp is not np:
        return lax.fori_loop(0, 1 << n_sliced, add_slice, outcome)
    for number in range(1 << n_sliced):
        outcome = add_slice(number, outcome)
    return outcome


def _one_slice(
    found: ScheduledPlan,
    task: Task,
    semiring: Logarithms,
    vector: Array,
    argument: Any,
    values: Array,
    stream: Scalar,
) -> Outcome:
    xp, plan = semiring.xp, found.plan
    entries = plan.clamping.entries(values)
    log_blocks, log_z = plan.leaves.log_weights(xp, vector[entries])
    run: Any = _executor(found, semiring)(found, semiring, log_blocks)
    peaks, is_safe = xp.asarray(run.peaks), run.is_safe()
    weights = semiring.relative_weights(run.result, peaks[-1])
    total = xp.maximum(weights.sum(), 0.5)
    log_z = log_z + semiring.to_log(peaks).sum() + xp.log(total)
    log_table = semiring.relative_logs(run.result, peaks[-1]) - xp.log(total)
    if task.kind == "table":
        return Outcome(log_z, log_table, is_safe)
    if task.kind in ("beliefs", "given"):
        shares = weights / total
        if task.kind == "given":
            coefficients = xp.asarray(argument.coefficients, shares.dtype)
            if argument.whole is None:
                shares = shares * coefficients.sum() - coefficients
            else:
                whole_log_z, whole_table = argument.whole
                is_possible = log_z + log_table > -np.inf
                log_shares = (log_z - whole_log_z) + (
                    log_table - xp.where(is_possible, whole_table, 0.0)
                )
                shares = xp.exp(whole_table) * coefficients.sum() - coefficients
                shares = shares * xp.exp(xp.where(is_possible, log_shares, -np.inf))
        messages = run.pull_back(semiring.seed(shares, weights, peaks[-1]))
        beliefs = list(map(semiring.probabilities, run.blocks, messages))
        free = plan.leaves.entry_probabilities(xp, beliefs, shares.sum())
        if isinstance(semiring, Weights):
            is_safe = is_safe & xp.isfinite(free).all()
        return Outcome(log_z, placed(len(vector), entries, free), is_safe)

    bits = xp.zeros((plan.n_nodes + 1, task.n), np.int8)
    if xp is np:
        bits[plan.clamped] = values[:, None]
    else:
        bits = bits.at[plan.clamped].set(values[:, None].astype(np.int8))

    def random(step: Scalar) -> Scalar:
        return 0.5 if argument is None else _uniforms(xp, argument, stream + step, task.n)

    return Outcome(log_z, run.draw(bits, random)[: task.n_shown].T, is_safe)

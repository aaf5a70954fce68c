"""Runs a task on a planned contraction: picks the executor and the arithmetic, and joins slices.

Weights are tried first, because they make each step a matrix product. If any product may have
underflowed, the task is done again in logarithms.
"""

from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from stoqjax.arrays import Array, is_traced
from stoqjax.exact.device import DeviceRun
from stoqjax.exact.draws import uniforms
from stoqjax.exact.host import HostRun
from stoqjax.exact.leaves import add_at
from stoqjax.exact.plan import BYTES_PER_ENTRY, Program, Request, program
from stoqjax.exact.semirings import Logarithms, Maxima, Weights
from stoqjax.exact.tree import STEP_OVERHEAD

# Concrete weights are contracted in NumPy, unless XLA would save more than this much work.
HOST_WORK = 3e8
RUN_OVERHEAD = 300_000
# On a CPU, XLA has no overhead a step, but pays this much more for gathering its operands.
CPU_GATHER_SHARE = 0.3
# NumPy permutes by copying, which the memory estimate leaves out.
HOST_MEMORY_RATIO = 2.5
# Rows are vectorised in groups of about this much memory.
ROW_GROUP_BYTES = 4e6


class Task(NamedTuple):
    """What to compute beside log Z, and the argument that it takes.

    "table": the kept nodes' log-probabilities. "beliefs": the probability of each entry of the
    energy vector. "given": those probabilities given each state of the kept nodes, summed with the
    coefficients of a `Mixture`. "draw": `n` states, from a key. "best": a most likely state, with
    its log-weight in place of log Z. States are their first `n_shown` bits.
    """

    kind: Literal["table", "beliefs", "given", "draw", "best"]
    n: int = 1
    n_shown: int = 0


class Mixture(NamedTuple):
    """A coefficient for each kept state, and the outcome of "table", which weighs the slices."""

    coefficients: Array
    log_z: Array
    log_table: Array


class Outcome(NamedTuple):
    log_z: Array
    value: Array
    is_safe: Array


def contract(
    request: Request, task: Task, vector: Array, values: Array, argument: Array = None
) -> tuple[Array, Array]:
    """log Z and the task's value, with the clamped nodes at `values`.

    If `values` is a matrix, the task is done for each row of it and of `argument`.
    """
    found = program(request, backwards=task.kind != "table")
    inputs = vector, values, argument
    if is_traced(inputs) or (task.kind == "draw" and is_staging()):
        return _traced(found, task, *inputs)
    vector, n_rows = np.asarray(vector, float), len(values) if values.ndim == 2 else 1
    for arithmetic in [Maxima] if task.kind == "best" else [Weights, Logarithms]:
        if n_rows * _saved_by_compiling(found, task, arithmetic, request) <= HOST_WORK:
            with np.errstate(all="ignore"):
                outcome = _rows(found, task, arithmetic(np), vector, np.asarray(values), argument)
        elif is_staging():
            return _traced(found, task, *inputs)
        else:
            with jax.enable_x64(True):
                outcome = _compiled(found, task, arithmetic(jnp), vector, values, argument)
        if np.all(np.asarray(outcome.is_safe)):
            break
    return np.asarray(outcome.log_z), np.asarray(outcome.value)


def is_staging() -> bool:
    """Whether this is inside `jit`, where JAX gives tracers even for concrete inputs."""
    return is_traced(jax.device_put(False))


def _saved_by_compiling(found: Program, task: Task, arithmetic: type, request: Request) -> float:
    """How much more work one row takes in NumPy than in XLA."""
    cost = found.cost
    if HOST_MEMORY_RATIO * cost.memory > request.max_memory:
        return np.inf
    overhead: float = cost.slices * (RUN_OVERHEAD + STEP_OVERHEAD * len(found.schedule.operations))
    if arithmetic is Maxima:
        overhead += cost.slices * found.plan.multiplications
    if jax.default_backend() == "cpu":
        return overhead - CPU_GATHER_SHARE * max(cost.work - overhead, 0)
    return overhead + (cost.sampling_work(task.n) if task.kind == "draw" else cost.work)


@partial(jax.jit, static_argnums=(0, 1))
def _traced(found: Program, task: Task, *inputs: Array) -> tuple[Array, Array]:
    if task.kind == "best":
        return _rows(found, task, Maxima(jnp), *inputs)[:2]
    # Unlike `cond`, a loop that runs once or never still skips its body under `vmap`.
    return lax.while_loop(
        lambda outcome: ~outcome.is_safe.all(),
        lambda _: _rows(found, task, Logarithms(jnp), *inputs),
        _rows(found, task, Weights(jnp), *inputs),
    )[:2]


def row_group(found: Program) -> int:
    """A row also reads the energy vector, and its gradient is another, however much is clamped."""
    row_bytes = found.cost.memory + BYTES_PER_ENTRY * found.plan.clamping.vector_size
    return max(int(ROW_GROUP_BYTES / row_bytes), 1)


def _rows(
    found: Program, task: Task, semiring: Logarithms, vector: Array, values: Array, argument: Array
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
            row_group(found) if task.kind == "table" else 1,
        )


_compiled = jax.jit(_rows, static_argnums=(0, 1, 2))


def map_rows(function: Any, rows: Any, group: int) -> Any:
    """`lax.map` in vectorised groups. The last is padded, so the function compiles only once."""
    count = len(jax.tree.leaves(rows)[0])
    if group == 1 or count == 1:
        return lax.map(function, rows)
    group = -(-count // -(-count // group))
    index = np.minimum(np.arange(count + -count % group), count - 1).reshape(-1, group)
    results = lax.map(jax.vmap(function), jax.tree.map(lambda x: jnp.asarray(x)[index], rows))
    return jax.tree.map(lambda x: x.reshape(index.size, *x.shape[2:])[:count], results)


def _slices(
    found: Program, task: Task, semiring: Logarithms, vector: Array, values: Array, argument: Array
) -> Outcome:
    xp, n_sliced = semiring.xp, len(found.plan.sliced)
    one_slice = partial(_one_slice, found, task, semiring, vector, argument)
    if not n_sliced:
        return one_slice(values, 0)
    n_steps = len(found.plan.tree.steps)

    def add_slice(number: Array, before: Outcome) -> Outcome:
        bits = ((number >> np.arange(n_sliced)) & 1).astype(values.dtype)
        stream = number * (n_steps + 1)
        new = one_slice(xp.concatenate([values, bits]), stream)
        if task.kind == "best":
            log_z = xp.maximum(before.log_z, new.log_z)
            value = xp.where(new.log_z > before.log_z, new.value, before.value)
        else:
            is_possible = new.log_z > -np.inf
            finite = xp.where(is_possible, new.log_z, 0.0)
            log_z = xp.where(is_possible, xp.logaddexp(before.log_z, finite), before.log_z)
            share = xp.exp(xp.where(is_possible, finite - log_z, -np.inf))
            if task.kind == "draw":
                accept = uniforms(xp, argument, stream + n_steps, task.n) < share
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
    found: Program,
    task: Task,
    semiring: Logarithms,
    vector: Array,
    argument: Array,
    values: Array,
    stream: Array,
) -> Outcome:
    xp, plan = semiring.xp, found.plan
    entries = plan.clamping.entries(values)
    log_blocks, log_z = plan.leaves.log_weights(xp, vector[entries])
    floors = xp.ones(len(plan.tree.layouts), vector.dtype)
    if isinstance(semiring, Weights):
        floors = plan.leaves.by_leaf(xp, [semiring.leaf_floors(block) for block in log_blocks])
        floors = xp.concatenate([floors, np.ones(len(plan.tree.steps), vector.dtype)])
    blocks = [semiring.from_log(block) for block in log_blocks]
    run: Any = (HostRun if xp is np else DeviceRun)(found, semiring, blocks, floors)
    peaks, is_safe = xp.asarray(run.peaks), np.True_
    if isinstance(semiring, Weights):
        is_safe = semiring.is_safe(peaks, xp.asarray(run.floors), plan.operands)
    weights = semiring.relative_weights(run.result, peaks[-1])
    total = xp.maximum(weights.sum(), 0.5)
    log_z = log_z + semiring.to_log(peaks).sum() + xp.log(total)
    log_table = semiring.relative_logs(run.result, peaks[-1]) - xp.log(total)
    if task.kind == "table":
        return Outcome(log_z, log_table, is_safe)
    if task.kind in ("beliefs", "given"):
        shares = weights / total if task.kind == "beliefs" else xp.asarray(argument.coefficients)
        if task.kind == "given" and plan.sliced:
            log_shares = (log_z - argument.log_z) + (log_table - argument.log_table)
            shares = shares * xp.exp(xp.where(log_z + log_table > -np.inf, log_shares, -np.inf))
        messages = run.pull_back(semiring.seed(shares, weights, peaks[-1]))
        beliefs = list(map(semiring.probabilities, blocks, messages))
        free = plan.leaves.entry_probabilities(xp, beliefs, shares.sum())
        if isinstance(semiring, Weights):
            is_safe = is_safe & xp.isfinite(free).all()
        return Outcome(log_z, add_at(xp, len(vector), entries, free), is_safe)

    bits = xp.zeros((plan.n_nodes + 1, task.n), np.int8)
    if xp is np:
        bits[plan.clamped] = values[:, None]
    else:
        bits = bits.at[plan.clamped].set(values[:, None].astype(np.int8))

    def random(step: Array) -> Array:
        return 0.5 if argument is None else uniforms(xp, argument, stream + step, task.n)

    return Outcome(log_z, run.draw(bits, random)[: task.n_shown].T, is_safe)

"""Tensor contraction, for diagonal Hamiltonians on narrow graphs.

The energy and operators come from marginals. Functions, and operators that would widen the graph
or that join minima, are averaged over independent samples.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int8

from stoqjax import exact, graphs
from stoqjax.arrays import Array
from stoqjax.errors import InvalidInput, NotConverged, TooLarge, Unfinished
from stoqjax.ground.classical import WIDEST, Classical, diagonal_parts
from stoqjax.ground.methods.protocol import Problem, Tolerances
from stoqjax.ground.result import Measurement
from stoqjax.quantum.observables import ENERGY, Function, evaluate, probes
from stoqjax.runtime.programs import program
from stoqjax.runtime.random import fork
from stoqjax.runtime.runner import Runner
from stoqjax.sampling.samples import Diagnostics, Samples
from stoqjax.stats import Estimate
from stoqjax.stats.chains import Moments

# The contraction's work is about a node update. The first figure is too little to compare.
_LITTLE_WORK, _MOST_WORK = 3e9, 1e11
# They bring an observable without a tolerance to 2% of the spread of single draws.
_FEWEST_DRAWS = 1 << 12
_BITS_PER_BATCH, _ENTRIES_PER_CHUNK = 1 << 25, 1 << 20


class _Plan(NamedTuple):
    """`sampled` names the observables that marginals do not give."""

    state: Classical
    cost: exact.Cost
    sampled: list[str]


class Contraction:
    name, is_sure = "contraction", False

    def forecast(self, problem: Problem, tolerances: Tolerances) -> float:
        if not (plan := _narrow_plan(problem)):
            return math.inf
        asked = [tolerances[name] for name in plan.sampled if name in tolerances]
        # A guess for values and spreads near 1, which only a run can correct.
        draws = max([_FEWEST_DRAWS * bool(plan.sampled), *(max(t) ** -2 for t in asked)])
        work = plan.cost.sampling_work(int(draws))
        return 0.0 if work <= _LITTLE_WORK and not asked else work

    def run(self, runner: Runner, problem: Problem, tolerances: Tolerances) -> Measurement:
        plan, wanted = problem.once(_plan), problem.observables
        arrays = {name: a for name, a in wanted.operators.items() if name not in plan.sampled}
        energy, found = plan.state.expectations(arrays)
        found[ENERGY] = energy

        def result() -> Measurement:
            estimates = {name: found[name] for name in wanted.shapes if name in found}
            return Measurement(estimates, self.name, {}, runner.spent)

        try:
            if plan.sampled:
                _Averages(problem, plan).run(runner, tolerances, found)
        except Unfinished as error:
            error.partial = result()
            raise
        return result()

    def forecast_shots(self, problem: Problem, n: int) -> float:
        # No chain is more independent, and shots have no tolerance that could prolong them.
        plan = _narrow_plan(problem)
        return math.inf if not plan else plan.cost.work * (plan.cost.work > _LITTLE_WORK)

    def shots(self, runner: Runner, problem: Problem, n: int) -> Samples:
        return Samples(
            problem.once(_plan).state.draw(problem.seed, n), Diagnostics("exact", float(n))
        )


def _narrow_plan(problem: Problem) -> _Plan | None:
    try:
        plan = problem.once(_plan)
    except (InvalidInput, TooLarge):
        return None
    return plan if plan.cost.width <= WIDEST and plan.cost.work <= _MOST_WORK else None


def _plan(problem: Problem) -> _Plan:
    if problem.start is not None:
        raise InvalidInput("method='contraction' takes no start; drop one of them")
    state, wanted = Classical(problem.stoquastic, problem.beta, problem.ones), problem.observables
    # Only a superposition gives a value to an operator's entries beside the diagonal.
    read = [
        name
        for name, array in wanted.operators.items()
        if problem.beta is not None or not any(flips.n_flipped for _, flips in array.flips())
    ]
    cost = state.cost()
    if watched := [flips for name in read for _, flips in diagonal_parts(wanted.operators[name])]:
        # A graph of width w has at most w edges for each node.
        pairs = graphs.adjacency(problem.n_sites, graphs.clique_edges([f.sites for f in watched]))
        wider = state.cost(watched) if pairs.nnz <= 2 * WIDEST * problem.n_sites else None
        if not wider or wider.work > min(max(8 * cost.work, _LITTLE_WORK), _MOST_WORK):
            read = []
    return _Plan(state, cost, [name for name in wanted.shapes if name not in (ENERGY, *read)])


class _Averages:
    """Means over independent samples."""

    def __init__(self, problem: Problem, plan: _Plan) -> None:
        self.problem, self.plan, wanted = problem, plan, problem.observables
        n_rows = sum(len(part.sites) for a in wanted.operators.values() for part in a.summands)
        self.chunk = _power_of_two(_ENTRIES_PER_CHUNK / (problem.n_sites + wanted.size + n_rows))
        self.chunk = min(self.chunk, _FEWEST_DRAWS)
        self.largest_batch = max(_power_of_two(_BITS_PER_BATCH / problem.n_sites), self.chunk)
        self.probed = self._values(np.resize(probes(problem.n_sites), (32, problem.n_sites)))

    def run(self, runner: Runner, tolerances: Tolerances, found: dict[str, Estimate]) -> None:
        """Keep the estimates in `found` up to date, until they meet their tolerances."""
        problem, cost = self.problem, self.plan.cost
        fixed = problem.seed, problem.stoquastic, problem.beta, problem.ones, self.probed
        log, totals = runner.log(*fixed), dict[str, Moments]()
        drawn, needed, worst = 0, float(_FEWEST_DRAWS), self.plan.sampled[0]
        while drawn < needed:
            size = min(max(_power_of_two(drawn), _FEWEST_DRAWS), self.largest_batch)
            work = cost.sampling_work(size)
            try:
                runner.reserve(work * max((needed - drawn) / size, 1), f"sampling {worst!r}")
            except NotConverged as error:
                raise NotConverged(f"{error}. Near zero, give atol in place of rtol") from None
            batch = log.replay(size, partial(self._batch, size))[0]
            runner.spend(work)
            drawn, needed = drawn + size, _FEWEST_DRAWS
            for name, (mean, squares) in batch.items():
                own = Moments(size, mean, squares)
                totals[name] = totals[name].joined(own) if name in totals else own
                value, errors = totals[name].mean, self._errors(name, totals[name])
                found[name] = Estimate.shaped(value, errors, problem.observables.shapes[name])
                if name in tolerances and errors.max() > tolerances[name].at(value):
                    # The least that may do: the value may be larger, and errors can fall as 1 / n.
                    ratio = errors.max() / tolerances[name].at(np.abs(value) + 2 * errors)
                    noise = math.sqrt(totals[name].squares.max()) / drawn / errors.max()
                    count = drawn * max(ratio, (noise * ratio) ** 2) + 1
                    needed, worst = max((needed, worst), (max(count, drawn + 1), name))

    def _errors(self, name: str, moments: Moments) -> Float[np.ndarray, " entries"]:
        """They include one event not yet seen: of the usual size, or else of a probe's."""
        size = np.sqrt(moments.mean**2 + moments.squares / moments.draws)
        probed = np.abs(np.nan_to_num(self.probed[name], posinf=0, neginf=0)).max(axis=1)
        unseen = np.where(size > 0, size, probed)
        return np.sqrt(moments.squares + unseen**2) / moments.draws

    def _batch(self, size: int, number: int) -> tuple[dict[str, tuple[np.ndarray, ...]], None]:
        bits = self.plan.state.draw(fork(self.problem.seed, number), size)
        totals: dict[str, Moments] = {}
        for rows in np.split(bits, size // self.chunk):
            for name, values in self._values(np.asfortranarray(rows)).items():
                if not np.isfinite(values).all():
                    raise InvalidInput(
                        f"observable {name!r} is NaN or infinite on a possible state"
                    )
                own = Moments(len(rows), values.mean(axis=1), len(rows) * values.var(axis=1))
                totals[name] = totals[name].joined(own) if name in totals else own
        return {name: (own.mean, own.squares) for name, own in totals.items()}, None

    def _values(self, bits: Int8[np.ndarray, "draws sites"]) -> dict[str, np.ndarray]:
        wanted, bits = self.problem.observables, bits.astype(np.int8, copy=False)
        values = {
            name: self.plan.state.local_values(array, bits)
            for name, array in wanted.operators.items()
            if name in self.plan.sampled
        }
        if wanted.functions:
            found = _on_bits(tuple(wanted.functions.values()), bits.T)
            values |= zip(wanted.functions, (np.asarray(v, float) for v in found), strict=True)
        return values


@program(static=(0,))
@jax.default_matmul_precision("highest")
def _on_bits(
    functions: tuple[Function, ...], bits: Int8[Array, "sites draws"]
) -> list[Float[jax.Array, "entries draws"]]:
    return [evaluate((function,), bits) for function in functions]


def _power_of_two(limit: float) -> int:
    return 1 << max(int(limit).bit_length() - 1, 0)

"""The plan of a contraction within limits of memory and work. Plans are cached."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from stoqjax.arrays import Static
from stoqjax.errors import TooLarge
from stoqjax.exact.plan import orders
from stoqjax.exact.plan.clamping import Clamping
from stoqjax.exact.plan.fusion import build_tree
from stoqjax.exact.plan.leaves import Leaves, tree_factors
from stoqjax.exact.plan.schedule import Schedule, make_schedule
from stoqjax.exact.plan.search import best_tree
from stoqjax.exact.plan.tree import SUMMED_BITS, Nodes, Tree
from stoqjax.machines.topology import Topology
from stoqjax.runtime.hardware import hardware

MAX_MEMORY = 7e9
# A card also holds both bounds of a table, and their transposed copies.
COPIES_ON_A_CARD = 6
MAX_WORK = 1e12
BYTES_PER_ENTRY = 8
# Tables are addressed by 32-bit integers.
MAX_ENTRIES = 2**30
# The number of entries that a backward pass may keep at least, and per entry of the forward peak.
STORED_ENTRIES = 2**26
STORED_PER_PEAK = 8
BACKWARD_WORK = 3
DRAW_WORK_PER_NODE = 25
MAX_SLICED_NODES = 20
PLANS_KEPT = 64


def default_memory() -> float:
    return MAX_MEMORY if hardware().is_cpu else hardware().memory / COPIES_ON_A_CARD


@dataclass(frozen=True)
class Cost:
    """What one log Z takes.

    The largest table has `2**width` entries. `work` counts table entries read or written, plus
    overheads in that unit. `memory` is in bytes, for float64. Past the memory limit, the sum is
    split into `slices`, which `work` includes.
    """

    width: int
    work: float
    memory: float
    slices: int
    n_summed: int

    def sampling_work(self, n: int) -> float:
        """The work of `n` independent samples."""
        return 2 * self.work + DRAW_WORK_PER_NODE * float(n) * self.n_summed * self.slices


@dataclass(frozen=True, eq=False)
class Problem(Static):
    """A sum over all nodes but the `clamped` ones and the first `n_kept`."""

    topology: Topology
    clamped: np.ndarray
    n_kept: int = 0

    @cached_property
    def summed(self) -> np.ndarray:
        """Hidden nodes come first, because a circuit's visible nodes are its last in time."""
        is_summed = np.arange(self.topology.n_nodes) >= self.n_kept
        is_summed[self.clamped] = False
        nodes = np.flatnonzero(is_summed)
        return np.roll(nodes, -np.searchsorted(nodes, self.topology.n_visible))

    def graph(self) -> orders.Graph:
        kept, n_nodes = np.arange(self.n_kept), self.topology.n_nodes
        return orders.Graph.from_scopes(self.topology.factors, self.summed, kept, n_nodes)


@dataclass(frozen=True)
class Request:
    problem: Problem
    max_memory: float = MAX_MEMORY
    max_work: float = MAX_WORK


class _Slice:
    """A problem with some more nodes clamped. They are listed after the problem's own."""

    def __init__(self, problem: Problem, sliced: tuple[int, ...]) -> None:
        self.problem, self.sliced = problem, sliced
        self.clamped = np.append(problem.clamped, sliced).astype(np.int32)

    @cached_property
    def clamping(self) -> Clamping:
        return Clamping(self.problem.topology, self.clamped)

    @cached_property
    def _scopes(self) -> list[Nodes]:
        free = np.setdiff1d(np.arange(self.problem.topology.n_nodes), self.clamped)
        return tree_factors(self.clamping.groups, free)

    def tree(self, order: list[int]) -> Tree:
        return build_tree(self._scopes, order, self.problem.topology.n_nodes)


class Plan:
    """The contraction of one slice.

    Its index arrays are int32: JAX remembers the type it gave an array, and x64 may have changed.
    """

    def __init__(self, part: _Slice, tree: Tree) -> None:
        self.problem, self.tree = part.problem, tree
        self.n_nodes, self.n_kept = self.problem.topology.n_nodes, self.problem.n_kept
        self.sliced, self.clamped, self.clamping = part.sliced, part.clamped, part.clamping
        self.operands = np.array([step[:2] for step in tree.steps], np.int32)
        self.forwards = make_schedule(tree, False, 0)

    def sliced_further(self, nodes: tuple[int, ...]) -> "Plan":
        part = _Slice(self.problem, self.sliced + nodes)
        order = [node for step in self.tree.steps for node in step.summed if node not in nodes]
        return Plan(part, part.tree(order))

    @cached_property
    def leaves(self) -> Leaves:
        return Leaves(self.clamping.groups, self.tree, self.n_nodes)

    @cached_property
    def multiplications(self) -> float:
        return sum(count * 2.0 ** sum(bits) for bits, count in self.tree.shapes.items())

    @cached_property
    def most_terms(self) -> int:
        """The multiplications of the largest step."""
        return 1 << max(map(sum, self.tree.shapes))

    @cached_property
    def bytes_per_sample(self) -> int:
        most_summed = max(SUMMED_BITS, *(bits[1] for bits in self.tree.shapes))
        return self.n_nodes + 4 * BYTES_PER_ENTRY * (1 << most_summed)


@dataclass(frozen=True, eq=False)
class ScheduledPlan:
    plan: Plan
    schedule: Schedule

    @cached_property
    def cost(self) -> Cost:
        plan, operations = self.plan, self.schedule.operations
        slices = 1 << len(plan.sliced)
        passes = sum(BACKWARD_WORK if op.backwards else 1 for op in operations)
        work = slices * (plan.tree.work * passes / len(plan.tree.steps) + plan.clamping.vector_size)
        # A leaf exists as energies, as weights and as probabilities.
        entries = self.schedule.peak + 3 * plan.tree.leaf_entries
        memory = float(BYTES_PER_ENTRY * entries)
        return Cost(plan.tree.width, work, memory, slices, len(plan.problem.summed))


def scheduled_plan(request: Request, backwards: bool) -> ScheduledPlan:
    """One within the request's limits, or `TooLarge`."""
    found, cost = _scheduled_or_cost(request, backwards)
    if found is None:
        raise TooLarge(
            f"the best contraction found has width {cost.width}, work {cost.work:.2g} and "
            f"{cost.memory / 1e9:.2g} GB of memory, and the limits are "
            f"max_work={request.max_work:.2g} and max_memory={request.max_memory:.2g} bytes. "
            "Raise them, or use Markov chains through stoqjax.sample or stoqjax.estimate_log_z"
        )
    return found


def full_cost(request: Request) -> Cost:
    return _scheduled_or_cost(request, False)[1]


@lru_cache(PLANS_KEPT)
def quick_cost(problem: Problem, max_width: int) -> Cost:
    """An estimate from the cheap orders alone, with no search and no tree."""
    graph = problem.graph()
    order = orders.cheap_order(graph, max_width)
    return _estimate(problem, order.width, order.work) if order else _sweep_cost(problem, graph)


def _estimate(problem: Problem, width: int, work: float) -> Cost:
    width = max(width, problem.n_kept)
    size = 2.0**width if width < 1000 else math.inf
    return Cost(width, float(work) + size, 2 * BYTES_PER_ENTRY * size, 1, len(problem.summed))


def _sweep_cost(problem: Problem, graph: orders.Graph) -> Cost:
    widths = orders.sweep_widths(graph)
    width = int(widths.max(initial=0))
    return _estimate(problem, width, np.exp2(widths).sum() if width < 900 else math.inf)


@lru_cache(PLANS_KEPT)
def _plan_or_cost(problem: Problem, max_width: int) -> Plan | Cost:
    graph, whole = problem.graph(), _Slice(problem, ())
    if problem.n_kept <= max_width:
        tree = best_tree(graph, lambda order: whole.tree(problem.summed[order].tolist()), max_width)
        if tree:
            return Plan(whole, tree)
    return _sweep_cost(problem, graph)


@lru_cache(PLANS_KEPT)
def _scheduled_or_cost(request: Request, backwards: bool) -> tuple[ScheduledPlan | None, Cost]:
    plan = _plan_or_cost(request.problem, int(math.log2(max(request.max_work, MAX_WORK))))
    if isinstance(plan, Cost):
        return None, plan
    memory = min(request.max_memory, BYTES_PER_ENTRY * MAX_ENTRIES)
    found = whole = _with_schedule(plan, backwards, memory)
    while found.cost.work <= request.max_work:
        if found.cost.memory <= memory:
            return found, found.cost
        more = _nodes_to_slice(found.plan, found.cost.memory / memory)
        if not more:
            break
        found = _with_schedule(found.plan.sliced_further(more), backwards, memory)
    return None, whole.cost


def _with_schedule(plan: Plan, backwards: bool, memory: float) -> ScheduledPlan:
    if not backwards:
        return ScheduledPlan(plan, plan.forwards)
    stored = max(STORED_ENTRIES, STORED_PER_PEAK * plan.forwards.peak)
    while True:
        found = ScheduledPlan(plan, make_schedule(plan.tree, True, stored))
        if found.cost.memory <= memory or stored < plan.forwards.peak:
            return found
        stored = min(stored, found.schedule.peak) // 2


def _nodes_to_slice(plan: Plan, excess: float) -> tuple[int, ...]:
    """Greedily, the nodes that are in the most of the largest tables, until those have shrunk."""
    width = plan.tree.width - max(1, int(math.log2(excess)) // 2)
    wide = [set(nodes) for nodes in plan.tree.layouts if len(nodes) > max(width, 0)]
    chosen: list[int] = []
    while wide:
        weights: dict[int, int] = Counter()
        for nodes in wide:
            for node in nodes:
                weights[node] += (node >= plan.n_kept) << len(nodes)
        node = max(weights, key=weights.__getitem__)
        if not weights[node] or len(plan.sliced) + len(chosen) == MAX_SLICED_NODES:
            return ()
        chosen.append(node)
        wide = [nodes - {node} for nodes in wide if len(nodes - {node}) > max(width, 0)]
    return tuple(chosen)

"""The search for a cheap contraction tree. It goes on only while it can pay for itself.

Its own work is counted in the unit of `tree.step_work`, so it never looks at the clock. A set of
nodes is the bits of one integer.
"""

import heapq
import random
from collections.abc import Callable

from stoqjax.exact.plan.orders import Graph, Order, cheap_order
from stoqjax.exact.plan.tree import STEP_OVERHEAD, Tree, members
from stoqjax.exact.plan.tree_search import anneal

MAX_SEARCHED_NODES = 3_000
# How far above the wanted width an order may be, for the search to have a chance with it.
SEARCHABLE_EXCESS = 8
# A plan is cached and used again and again. So the search may cost as much as many contractions
# while nobody would notice it, and as a few beyond that. Pairs of (contractions, most work).
BUDGETS = ((150, 2.5e8), (3, 2.5e9))
# The work of scoring one neighbour, of one rotation, and of building the tree for one node.
FILL_WORK, ROTATION_WORK, BUILDING_WORK = 500, 2_000, 50_000
ORDERS_PER_ROUND = 3
SHORT_SWEEPS, LONG_SWEEPS = 40, 250
# Below this work, a sweep that is far better than a greedy order ends the search.
DEAR_WORK = 1e10


def best_tree(graph: Graph, build: Callable[[list[int]], Tree], max_width: int) -> Tree | None:
    """The cheapest tree found, or None if all are far too wide. `build` takes an order."""
    is_small = graph.n_nodes <= MAX_SEARCHED_NODES
    bound = max_width + SEARCHABLE_EXCESS * is_small
    cheap = cheap_order(graph, bound)
    if cheap is None:
        return None
    best = build(cheap.nodes)
    if not is_small or _budget(best) < 10 * BUILDING_WORK * graph.n_nodes:
        return best
    return _Search(graph, build, bound).improve(cheap, best)


def _budget(tree: Tree) -> float:
    avoidable = tree.work - 2 * STEP_OVERHEAD * len(tree.steps)
    return max(min(ratio * avoidable, most) for ratio, most in BUDGETS)


class _Search:
    def __init__(self, graph: Graph, build: Callable[[list[int]], Tree], bound: int) -> None:
        self.graph, self.build, self.bound = graph, build, bound
        self.masks = [sum(1 << other for other in row) for row in graph.neighbours()]
        self.generator, self.spent = random.Random(0), 0.0

    def improve(self, cheap: Order, best: Tree) -> Tree:
        best = self._annealed(best, SHORT_SWEEPS)
        greedy = self._greedy()
        # Sweeps beat greedy orders by far on lattices, and then more searching gains little.
        if greedy.work > 2.5 * cheap.work and best.work < DEAR_WORK:
            return best
        while self.spent < _budget(best):
            greedy = min(greedy, *(self._greedy() for _ in range(ORDERS_PER_ROUND - 1)))
            self.spent += BUILDING_WORK * self.graph.n_nodes
            tree = self._annealed(self.build(greedy.nodes), SHORT_SWEEPS) if greedy.nodes else best
            tree = self._annealed(tree if tree.work < 2 * best.work else best, LONG_SWEEPS)
            best = tree if tree.work < best.work else best
            greedy = self._greedy()
        return best

    def _annealed(self, tree: Tree, sweeps: int) -> Tree:
        self.spent += (ROTATION_WORK * sweeps + BUILDING_WORK) * len(tree.steps)
        return anneal(tree, sweeps, self.generator)

    def _greedy(self) -> Order:
        work, nodes = minimum_fill(self.masks, self.graph.n_summed, self.generator)
        self.spent += work
        return self.graph.evaluate(nodes, self.bound) or Order(float("inf"), self.bound, [])


def minimum_fill(
    masks: list[int], n_summed: int, generator: random.Random
) -> tuple[int, list[int]]:
    """Always sum out the node that joins the fewest new pairs, with ties broken at random."""
    masks, work, order = list(masks), 0, []
    scores: list[float | None] = [None] * n_summed
    heap: list[tuple[float, int]] = []

    def score(node: int) -> None:
        nonlocal work
        mask = masks[node]
        degree = mask.bit_count()
        missing = degree * (degree - 1)
        # A node this wide comes late in any order that can be run, so its fill is not needed yet.
        if degree <= 40:
            missing -= sum([(masks[other] & mask).bit_count() for other in members(mask)])
            work += FILL_WORK * degree
        work += 4 * FILL_WORK
        scores[node] = value = missing + generator.random()
        heapq.heappush(heap, (value, node))

    for node in range(n_summed):
        score(node)
    while heap:
        value, node = heapq.heappop(heap)
        if scores[node] != value:
            continue
        scores[node] = None
        order.append(node)
        clique = masks[node]
        neighbours = members(clique)
        for other in neighbours:
            masks[other] = (masks[other] | clique) & ~(1 << other | 1 << node)
        for other in neighbours:
            if other < n_summed:
                score(other)
    return work, order

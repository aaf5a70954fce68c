"""Searches for a better elimination order. A set of nodes is the bits of one integer.

Each search reports its own work, in the unit of `tree.step_work`, so that the caller can stop by a
count and never by the clock.
"""

import heapq
import math
import random
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

ROTATION_WORK = 1_000
FILL_WORK = 250
COTENGRA_WORK = 1e9
COTENGRA_TRIALS = 4


def improvements(
    masks: list[int], n_summed: int, best: Callable[[], Any]
) -> Iterator[tuple[float, list[int]]]:
    """Endless candidates as (work, order). `best()` is the best `Order` so far."""
    generator = random.Random(0)
    for attempt in count():
        work, order = minimum_fill(masks, n_summed, generator)
        yield work, order
        sweeps = 20 << min(attempt, 5)
        start = order if attempt % 2 else best().nodes
        yield ROTATION_WORK * sweeps * n_summed, anneal(masks, start, sweeps, generator)
        if attempt == 2 and best().work > 10 * COTENGRA_WORK:
            yield COTENGRA_WORK, cotengra_order(masks, n_summed)


def _members(mask: int) -> list[int]:
    nodes = []
    while mask:
        node = mask.bit_length() - 1
        nodes.append(node)
        mask ^= 1 << node
    return nodes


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
            missing -= sum([(masks[other] & mask).bit_count() for other in _members(mask)])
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
        members = _members(clique)
        for other in members:
            masks[other] = (masks[other] | clique) & ~(1 << other | 1 << node)
        for other in members:
            if other < n_summed:
                score(other)
    return work, order


def anneal(masks: list[int], order: list[int], sweeps: int, generator: random.Random) -> list[int]:
    """Simulated annealing on the elimination tree, by swapping a node with its parent.

    A swap changes the size of one table only, so it takes a few operations on masks.
    """
    parents, children, scopes = _elimination_tree(masks, order)
    uniform = generator.random
    for sweep in range(sweeps):
        temperature = 0.6 * (1 - sweep / sweeps) ** 2
        sizes = [scopes[node].bit_count() for node in order]
        # Small tables cost little beside the largest, so they are left free to rearrange.
        base = sum([2.0**size for size in sizes]) / len(order) / 4
        for node in order:
            parent = parents[node]
            if parent < 0:
                continue
            parent_bit = 1 << parent
            scope = masks[parent] & (scopes[parent] | 1 << node)
            for child in children[parent]:
                if child != node:
                    scope |= scopes[child]
            for child in children[node]:
                if scopes[child] & parent_bit:
                    scope |= scopes[child]
            scope &= ~parent_bit
            new, old = scope.bit_count(), scopes[node].bit_count()
            if new >= old:
                rise = math.log((base + 2.0**new) / (base + 2.0**old))
                if uniform() > 0.8 * math.exp(-rise / temperature):
                    continue
            moved = [child for child in children[node] if scopes[child] & parent_bit]
            children[parent].remove(node)
            for child in moved:
                children[node].remove(child)
                parents[child] = parent
            children[parent] += moved
            children[node].append(parent)
            above = parents[node] = parents[parent]
            parents[parent] = node
            if above >= 0:
                children[above][children[above].index(parent)] = node
            scopes[node], scopes[parent] = scopes[parent], scope
    downwards = [node for node in order if parents[node] < 0]
    for node in downwards:
        downwards += children[node]
    return downwards[::-1]


def _elimination_tree(
    masks: list[int], order: list[int]
) -> tuple[list[int], list[list[int]], list[int]]:
    """Each node's parent or -1, its children, and the nodes of the table that it leaves."""
    rank = {node: position for position, node in enumerate(order)}
    parents, scopes, done = [-1] * len(masks), list(masks), 0
    children: list[list[int]] = [[] for _ in masks]
    for node in order:
        done |= 1 << node
        scopes[node] &= ~done
        later = [rank[other] for other in _members(scopes[node]) if other in rank]
        if later:
            parent = parents[node] = order[min(later)]
            children[parent].append(node)
            scopes[parent] |= scopes[node]
    return parents, children, scopes


def cotengra_order(masks: list[int], n_summed: int) -> list[int]:
    """The order in which cotengra's best random greedy path is done with each node."""
    from cotengra.pathfinders.path_basic import optimize_random_greedy_track_flops

    edges = [(a, b) for a, mask in enumerate(masks) for b in _members(mask) if a < b]
    inputs = edges + [(node,) for node in range(len(masks))]
    # This is the pure Python search, so the optional accelerator cannot change the result.
    path, _ = optimize_random_greedy_track_flops(
        inputs,
        tuple(range(n_summed, len(masks))),
        dict.fromkeys(range(len(masks)), 2),
        ntrials=COTENGRA_TRIALS,
        seed=0,
        use_ssa=True,
    )
    tensors = [sum(1 << node for node in nodes) for nodes in inputs]
    last_join = [-1] * len(masks)
    for position, operands in enumerate(path):
        union = 0
        for operand in operands:
            for node in _members(union & tensors[operand]):
                last_join[node] = position
            union |= tensors[operand]
        tensors.append(union)
    return sorted(range(n_summed), key=last_join.__getitem__)

"""From an elimination order to a tree of products.

Summing out one node at a time would pass over a large table once for each node. Here neighbouring
eliminations share a product wherever that is cheaper, and their factors share a small leaf table.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations
from typing import Any, NamedTuple

from stoqjax.exact.plan.tree import (
    LEAF_BITS,
    LEAF_ENTRY,
    SMALL_ARITY,
    STEP_OVERHEAD,
    SUMMED_BITS,
    Item,
    Nodes,
    Tree,
    leaf_of,
    most_summed,
    numbered,
    product_of,
    step_work,
)


def _pack(factors: list[Item], scope: frozenset[int]) -> list[Item]:
    """Leaves that hold these factors, found by halving the nodes until they fit."""
    if len(scope) <= LEAF_BITS:
        return [leaf_of(factors)]
    factors = sorted(factors, key=lambda item: sorted(item.scope, reverse=True))
    halves = factors[: len(factors) // 2], factors[len(factors) // 2 :]
    return [leaf for half in halves for leaf in _pack(half, leaf_of(half).scope)]


def _product(items: list[Item]) -> Item:
    tensors = [item for item in items if item.is_tensor]
    factors = [item for item in items if not item.is_tensor]
    if factors or not tensors:
        whole = leaf_of(factors)
        tensors += [whole] if len(whole.scope) <= LEAF_BITS else _pack(factors, whole.scope)
    tensors.sort(key=lambda item: -len(item.scope))
    while len(tensors) > 1:
        # Only the smallest few are compared, so that a hub's thousands take linear time.
        candidates = range(max(len(tensors) - 8, 0), len(tensors))
        i, j = min(
            combinations(candidates[::-1], 2),
            key=lambda pair: len(tensors[pair[0]].scope | tensors[pair[1]].scope),
        )
        tensors.append(product_of(tensors.pop(i), tensors.pop(j)))
    return tensors[0]


class _Side(NamedTuple):
    """Items that will be multiplied into one operand, as a linked list."""

    scope: frozenset[int] = frozenset()
    n_tensors: int = 0
    has_factors: bool = False
    work: float = 0.0
    linked: Any = None

    def plus(self, item: Item) -> "_Side":
        scope = self.scope | item.scope
        n_tensors = self.n_tensors + item.is_tensor
        has_factors = self.has_factors or not item.is_tensor
        size = 1 << len(scope)
        work = (n_tensors + has_factors - 1) * (STEP_OVERHEAD + 2 * size)
        if has_factors and not n_tensors:
            work += LEAF_ENTRY * size + (len(scope) > LEAF_BITS) * STEP_OVERHEAD
        return _Side(scope, n_tensors, has_factors, work, (item, self.linked))

    def items(self) -> list[Item]:
        items, linked = [], self.linked
        while linked:
            item, linked = linked
            items.append(item)
        return items[::-1]


class _Draft(NamedTuple):
    """A step that may still take in more items and sum more nodes."""

    first: _Side = _Side()
    second: _Side = _Side()
    summed: frozenset[int] = frozenset()

    @property
    def scope(self) -> frozenset[int]:
        return (self.first.scope | self.second.scope) - self.summed

    def plus(self, items: list[Item], summed: frozenset[int]) -> "_Draft":
        first, second, _ = self
        for item in items:
            one, other = first.plus(item), second.plus(item)
            if _growth(first, one) < _growth(second, other):
                first = one
            else:
                second = other
        return _Draft(first, second, self.summed | summed)

    def work(self) -> float:
        first, second = self.first.scope - self.summed, self.second.scope - self.summed
        batch, summed = len(first & second), len(self.summed)
        rows, columns = len(first) - batch, len(second) - batch
        if summed > SUMMED_BITS:
            joins_large_tables = min(len(self.first.scope), len(self.second.scope)) > LEAF_BITS
            if not joins_large_tables or summed > most_summed(rows, columns):
                return math.inf
        return self.first.work + self.second.work + step_work(batch, summed, rows, columns)

    def items(self) -> list[Item]:
        return self.first.items() + self.second.items()

    def finish(self) -> Item:
        return product_of(_product(self.first.items()), _product(self.second.items()), self.summed)


def _growth(before: _Side, after: _Side) -> float:
    return after.work - before.work + (1 << len(after.scope)) - (1 << len(before.scope))


def _merge_twins(drafts: list[_Draft]) -> list[_Draft]:
    """Let nodes with the same neighbours, such as one layer of an RBM, share steps."""
    merged: list[_Draft] = []
    latest: dict[frozenset[int], int] = {}
    for draft in drafts:
        scope = draft.scope
        if not draft.first.n_tensors + draft.second.n_tensors:
            if scope in latest:
                twin = merged[latest[scope]]
                if len(twin.summed) + len(draft.summed) <= SUMMED_BITS:
                    both = twin.plus(draft.items(), draft.summed)
                    if both.work() <= twin.work() + draft.work():
                        merged[latest[scope]] = both
                        continue
            latest[scope] = len(merged)
        merged.append(draft)
    return merged


def _eliminate(node: int, items: list[Item], children: list[_Draft]) -> _Draft:
    summed = frozenset((node,))
    if not children:
        return _Draft().plus(items, summed)
    if len(children) > 1:
        children = sorted(_merge_twins(children), key=lambda draft: -len(draft.scope))
        items = [draft.finish() for draft in children[1:]] + items
    largest = children[0]
    fused = largest.plus(items, summed)
    fused_work, work = fused.work(), largest.work()
    if fused_work <= work + STEP_OVERHEAD:
        return fused
    apart = _Draft(_Side().plus(largest.finish())).plus(items, summed)
    return fused if fused_work <= work + apart.work() else apart


def build_tree(scopes: Sequence[Nodes], order: Sequence[int], n_nodes: int) -> Tree:
    """Sum out the nodes of `order`. Other nodes of the factors' `scopes` remain in the result."""
    last = len(order)
    rank = [last] * n_nodes
    for position, node in enumerate(order):
        rank[node] = position
    buckets: dict[int, list[Item]] = defaultdict(list)
    for number, nodes in enumerate(scopes):
        item = Item(frozenset(nodes), (number,), len(nodes) > SMALL_ARITY)
        buckets[min(map(rank.__getitem__, nodes))].append(item)
    waiting: dict[int, list[_Draft]] = defaultdict(list)
    for position, node in enumerate(order):
        draft = _eliminate(node, buckets.pop(position, []), waiting.pop(position, []))
        waiting[min(map(rank.__getitem__, draft.scope), default=last)].append(draft)
    root = _product([draft.finish() for draft in _merge_twins(waiting[last])] + buckets[last])
    return numbered(root if root.operands else product_of(root, leaf_of([])), scopes)

"""From an elimination order to a tree of batched matrix products.

Summing out one node at a time would pass over a large table once for each node. Here neighbouring
eliminations share a product wherever that is cheaper, and their factors share a small leaf table.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

# A leaf sums factors of up to SMALL_ARITY nodes, over at most LEAF_BITS nodes in all.
LEAF_BITS = 10
SMALL_ARITY = 4
# Drawing a sample weighs every state of a step's summed nodes, so they are kept few.
SUMMED_BITS = 4
# Work is counted in table entries read or written. These are the other costs, in that unit.
STEP_OVERHEAD = 12_000
MATRIX_OVERHEAD = 60
MULTIPLY_ADD = 0.06
LEAF_ENTRY = 8

Nodes = tuple[int, ...]


class Leaf(NamedTuple):
    nodes: Nodes
    factors: Sequence[int]


class Step(NamedTuple):
    """`out[batch, columns, rows] = sum right[batch, columns, summed] left[batch, summed, rows]`.

    `left` and `right` number tensors. Either may lack some summed nodes, and is then broadcast.
    """

    left: int
    right: int
    batch: Nodes
    summed: Nodes
    rows: Nodes
    columns: Nodes

    @property
    def nodes(self) -> Nodes:
        return self.batch + self.columns + self.rows

    @property
    def bits(self) -> tuple[int, int, int, int]:
        return len(self.batch), len(self.summed), len(self.rows), len(self.columns)


@dataclass(frozen=True)
class Tree:
    """Tensors are numbered leaves first, then steps in running order. The last is the result."""

    leaves: list[Leaf]
    steps: list[Step]
    layouts: list[Nodes]


def step_work(batch: int, summed: int, rows: int, columns: int) -> float:
    entries = 2.0 ** (summed + rows) + 2.0 ** (summed + columns) + 2.0 ** (rows + columns)
    if summed:
        entries += MATRIX_OVERHEAD + MULTIPLY_ADD * 2.0 ** (summed + rows + columns)
    return STEP_OVERHEAD + 2.0**batch * entries


class _Item:
    """A factor, a leaf of several, or a product of two items."""

    __slots__ = ("factors", "is_tensor", "operands", "scope", "storage", "summed")

    def __init__(self, scope: frozenset[int], factors: Sequence[int], is_tensor: bool) -> None:
        self.scope, self.factors, self.is_tensor = scope, factors, is_tensor
        self.operands: tuple[_Item, ...] = ()
        self.summed: frozenset[int] = frozenset()
        self.storage = 0


def _contract(first: _Item, second: _Item, summed: frozenset[int] = frozenset()) -> _Item:
    product = _Item((first.scope | second.scope) - summed, (), True)
    if first.storage < second.storage:
        first, second = second, first
    # The operand that needs more memory is computed first, while the other takes none.
    product.operands, product.summed = (first, second), summed
    held = 1 << len(first.scope)
    product.storage = max(first.storage, held + second.storage, held + (1 << len(product.scope)))
    return product


def _leaf(factors: list[_Item]) -> _Item:
    scope = frozenset().union(*[item.scope for item in factors])
    return _Item(scope, [number for item in factors for number in item.factors], True)


def _pack(factors: list[_Item], scope: frozenset[int]) -> list[_Item]:
    """Leaves that hold these factors, found by halving the nodes until they fit."""
    if len(scope) <= LEAF_BITS:
        return [_leaf(factors)]
    factors = sorted(factors, key=lambda item: sorted(item.scope, reverse=True))
    halves = factors[: len(factors) // 2], factors[len(factors) // 2 :]
    return [leaf for half in halves for leaf in _pack(half, _leaf(half).scope)]


def _product(items: list[_Item]) -> _Item:
    tensors = [item for item in items if item.is_tensor]
    factors = [item for item in items if not item.is_tensor]
    if factors or not tensors:
        whole = _leaf(factors)
        tensors += [whole] if len(whole.scope) <= LEAF_BITS else _pack(factors, whole.scope)
    tensors.sort(key=lambda item: -len(item.scope))
    while len(tensors) > 1:
        # Only the smallest few are compared, so that a hub's thousands take linear time.
        candidates = range(max(len(tensors) - 8, 0), len(tensors))
        i, j = min(
            combinations(candidates[::-1], 2),
            key=lambda pair: len(tensors[pair[0]].scope | tensors[pair[1]].scope),
        )
        tensors.append(_contract(tensors.pop(i), tensors.pop(j)))
    return tensors[0]


class _Side(NamedTuple):
    """Items that will be multiplied into one operand, as a linked list."""

    scope: frozenset[int] = frozenset()
    n_tensors: int = 0
    has_factors: bool = False
    work: float = 0.0
    linked: Any = None

    def plus(self, item: _Item) -> "_Side":
        scope = self.scope | item.scope
        n_tensors = self.n_tensors + item.is_tensor
        has_factors = self.has_factors or not item.is_tensor
        size = 1 << len(scope)
        work = (n_tensors + has_factors - 1) * (STEP_OVERHEAD + 2 * size)
        if has_factors and not n_tensors:
            work += LEAF_ENTRY * size + (len(scope) > LEAF_BITS) * STEP_OVERHEAD
        return _Side(scope, n_tensors, has_factors, work, (item, self.linked))

    def items(self) -> list[_Item]:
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

    def plus(self, items: list[_Item], summed: frozenset[int]) -> "_Draft":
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
            if not joins_large_tables or summed > min(rows, columns) + 2:
                return np.inf
        return self.first.work + self.second.work + step_work(batch, summed, rows, columns)

    def items(self) -> list[_Item]:
        return self.first.items() + self.second.items()

    def finish(self) -> _Item:
        return _contract(_product(self.first.items()), _product(self.second.items()), self.summed)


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


def _eliminate(node: int, items: list[_Item], children: list[_Draft]) -> _Draft:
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
    buckets: dict[int, list[_Item]] = defaultdict(list)
    for number, nodes in enumerate(scopes):
        item = _Item(frozenset(nodes), (number,), len(nodes) > SMALL_ARITY)
        buckets[min(map(rank.__getitem__, nodes))].append(item)
    waiting: dict[int, list[_Draft]] = defaultdict(list)
    for position, node in enumerate(order):
        draft = _eliminate(node, buckets.pop(position, []), waiting.pop(position, []))
        waiting[min(map(rank.__getitem__, draft.scope), default=last)].append(draft)
    root = _product([draft.finish() for draft in _merge_twins(waiting[last])] + buckets[last])
    return _number(root if root.operands else _contract(root, _leaf([])), scopes)


def _number(root: _Item, scopes: Sequence[Nodes]) -> Tree:
    """Put the products in running order, and choose layouts that need the least transposing."""
    products, stack = [], [root]
    while stack:
        item = stack.pop()
        products.append(item)
        stack += [operand for operand in item.operands if operand.operands]
    n_leaves = len(products) + 1
    leaves: list[Leaf] = []
    steps: list[Step] = []
    numbers: dict[_Item, int] = {}

    def layout(item: _Item) -> Nodes:
        if item.operands:
            return steps[numbers[item] - n_leaves].nodes
        if len(item.factors) == 1:
            return scopes[item.factors[0]]
        return tuple(sorted(item.scope))

    def number(item: _Item, wanted: Nodes) -> int:
        if item.operands:
            return numbers.pop(item)
        if len(item.factors) > 1:
            leaves.append(Leaf(tuple(node for node in wanted if node in item.scope), item.factors))
        else:
            leaves.append(Leaf(layout(item), item.factors))
        return len(leaves) - 1

    for item in reversed(products):
        left, right = item.operands
        if len(left.scope - item.summed) < len(right.scope - item.summed):
            left, right = right, left
        nodes = layout(left)
        summed = tuple([node for node in nodes if node in item.summed])
        summed += tuple(sorted(item.summed - left.scope))
        nodes = tuple([node for node in nodes if node in item.scope])
        batch = tuple([node for node in nodes if node in right.scope])
        rows = tuple([node for node in nodes if node not in right.scope])
        columns = tuple([n for n in layout(right) if n in item.scope and n not in left.scope])
        operands = number(left, batch + summed + rows), number(right, batch + columns + summed)
        numbers[item] = n_leaves + len(steps)
        steps.append(Step(*operands, batch, summed, rows, columns))
    return Tree(leaves, steps, [tensor.nodes for tensor in (*leaves, *steps)])

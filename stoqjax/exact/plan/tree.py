"""A contraction as a tree of batched matrix products, and what it costs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

# A leaf sums factors of up to SMALL_ARITY nodes, over at most LEAF_BITS nodes in all.
LEAF_BITS = 10
SMALL_ARITY = 4
SUMMED_BITS = 4
# Work is counted in table entries read or written. These are the other costs, in that unit.
STEP_OVERHEAD = 9_000
MATRIX_OVERHEAD = 130
MULTIPLY_ADD = 0.06
LEAF_ENTRY = 12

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
    def groups(self) -> tuple[tuple[Nodes, Nodes, Nodes], tuple[Nodes, Nodes, Nodes]]:
        """The nodes on each axis of the left operand, and of the right."""
        return (self.batch, self.summed, self.rows), (self.batch, self.columns, self.summed)

    @property
    def bits(self) -> tuple[int, int, int, int]:
        return len(self.batch), len(self.summed), len(self.rows), len(self.columns)


@dataclass(frozen=True)
class Tree:
    """Tensors are numbered leaves first, then steps in running order. The last is the result."""

    leaves: list[Leaf]
    steps: list[Step]
    layouts: list[Nodes]

    @cached_property
    def shapes(self) -> Counter:
        """How many steps have each `Step.bits`."""
        return Counter(step.bits for step in self.steps)

    @cached_property
    def width(self) -> int:
        return max(map(len, self.layouts))

    @cached_property
    def leaf_entries(self) -> int:
        return sum(1 << len(leaf.nodes) for leaf in self.leaves)

    @cached_property
    def work(self) -> float:
        steps = sum(count * step_work(*bits) for bits, count in self.shapes.items())
        return steps + LEAF_ENTRY * self.leaf_entries


def members(mask: int) -> list[int]:
    """The positions of the set bits."""
    nodes = []
    while mask:
        node = mask.bit_length() - 1
        nodes.append(node)
        mask ^= 1 << node
    return nodes


def most_summed(rows: int, columns: int) -> int:
    """Drawing a sample weighs every state of a step's summed nodes, so they are kept few.

    Two large operands may sum more, or their product would be larger than they are.
    """
    return max(SUMMED_BITS, min(rows, columns) + 2)


def summed_in_turn(count: int, rows: int, columns: int) -> list[int]:
    """How many of `count` nodes a product sums, and then each step that follows it."""
    first = min(count, most_summed(rows, columns))
    return [first, *(min(left, SUMMED_BITS) for left in range(count - first, 0, -SUMMED_BITS))]


def strides_of(layout: Sequence[Any]) -> dict[Any, int]:
    """Each node's stride in a table whose first node is the highest bit. `None` is padding."""
    return {node: 1 << bit for bit, node in enumerate(layout[::-1]) if node is not None}


def step_work(batch: int, summed: int, rows: int, columns: int) -> float:
    entries = 2.0 ** (summed + rows) + 2.0 ** (summed + columns) + 2.0 ** (rows + columns)
    if summed:
        entries += MATRIX_OVERHEAD + MULTIPLY_ADD * 2.0 ** (summed + rows + columns)
    return STEP_OVERHEAD + 2.0**batch * entries


class Item:
    """A factor, a leaf of several, or a product of two items."""

    __slots__ = ("factors", "is_tensor", "operands", "scope", "storage", "summed")

    def __init__(self, scope: frozenset[int], factors: Sequence[int], is_tensor: bool) -> None:
        self.scope, self.factors, self.is_tensor = scope, factors, is_tensor
        self.operands: tuple[Item, ...] = ()
        self.summed: frozenset[int] = frozenset()
        self.storage = 0


def product_of(first: Item, second: Item, summed: frozenset[int] = frozenset()) -> Item:
    product = Item((first.scope | second.scope) - summed, (), True)
    if first.storage < second.storage:
        first, second = second, first
    # The operand that needs more memory is computed first, while the other takes none.
    product.operands, product.summed = (first, second), summed
    held = 1 << len(first.scope)
    product.storage = max(first.storage, held + second.storage, held + (1 << len(product.scope)))
    return product


def leaf_of(factors: list[Item]) -> Item:
    scope = frozenset().union(*[item.scope for item in factors])
    return Item(scope, [number for item in factors for number in item.factors], True)


def regrouped(leaves: list[Leaf], pairs: list[Any], masks: list[int]) -> Tree:
    """The tree in which tensor i, on the nodes of `masks[i]`, is the product of `pairs[i]`."""
    items = {i: Item(frozenset(leaf.nodes), leaf.factors, True) for i, leaf in enumerate(leaves)}
    downwards = [len(masks) - 1]
    for tensor in downwards:
        downwards += [operand for operand in pairs[tensor] if operand >= len(leaves)]
    for tensor in reversed(downwards):
        item, other = (items.pop(operand) for operand in pairs[tensor])
        out = frozenset(members(masks[tensor]))
        pending = sorted((item.scope | other.scope) - out)
        rows, columns = len(out - other.scope), len(out - item.scope)
        for count in summed_in_turn(len(pending), rows, columns):
            item, other = product_of(item, other, frozenset(pending[:count])), leaf_of([])
            pending = pending[count:]
        items[tensor] = item
    scopes = {leaf.factors[0]: leaf.nodes for leaf in leaves if len(leaf.factors) == 1}
    return numbered(items[len(masks) - 1], scopes)


def numbered(root: Item, scopes: Sequence[Nodes] | dict[int, Nodes]) -> Tree:
    """Put the products in running order, and choose layouts that need the least transposing."""
    products, stack = [], [root]
    while stack:
        item = stack.pop()
        products.append(item)
        stack += [operand for operand in item.operands if operand.operands]
    n_leaves = len(products) + 1
    leaves: list[Leaf] = []
    steps: list[Step] = []
    numbers: dict[Item, int] = {}

    def layout(item: Item) -> Nodes:
        if item.operands:
            return steps[numbers[item] - n_leaves].nodes
        if len(item.factors) == 1:
            return scopes[item.factors[0]]
        return tuple(sorted(item.scope))

    def number(item: Item, wanted: Nodes) -> int:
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
    return Tree(leaves, steps, [leaf.nodes for leaf in leaves] + [step.nodes for step in steps])

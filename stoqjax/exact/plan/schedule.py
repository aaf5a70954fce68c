"""The order in which steps run forwards and backwards, and when each tensor is freed.

Going backwards needs every intermediate tensor. When they do not fit in memory, the first half of
the steps is run without keeping them, and run again once the second half is done.
"""

from bisect import bisect_left
from itertools import accumulate
from typing import NamedTuple

from stoqjax.exact.plan.tree import Tree


class Operation(NamedTuple):
    backwards: bool
    step: int
    frees: tuple[int, ...]


class Schedule(NamedTuple):
    """The first operations run each step forwards once. `peak` counts table entries."""

    operations: list[Operation]
    peak: int


def make_schedule(tree: Tree, backwards: bool, stored_entries: float) -> Schedule:
    n_leaves, n_steps = len(tree.leaves), len(tree.steps)
    sizes = [1 << len(nodes) for nodes in tree.layouts]
    before = [0, *accumulate(sizes[n_leaves:])]

    def there_and_back(start: int, stop: int) -> list[tuple[bool, int]]:
        if before[stop] - before[start] <= stored_entries or stop - start == 1:
            there = [(False, step) for step in range(start, stop)]
            return there + [(True, step) for step in reversed(range(start, stop))]
        middle = bisect_left(before, (before[start] + before[stop]) / 2, start + 1, stop - 1)
        there = [(False, step) for step in range(start, middle)]
        return there + there_and_back(middle, stop) + there_and_back(start, middle)

    visits = there_and_back(0, n_steps) if backwards else [(False, i) for i in range(n_steps)]
    operations, needed = [], {len(sizes) - 1}
    for is_back, index in reversed(visits):
        step, out = tree.steps[index], n_leaves + index
        frees = [t for t in (step.left, step.right, out) if t >= n_leaves and t not in needed]
        needed.update(frees)
        if not is_back:
            needed.remove(out)
        operations.append(Operation(is_back, index, tuple(frees)))
    operations.reverse()

    held = peak = 0
    for is_back, index, freed in operations:
        step, out = tree.steps[index], n_leaves + index
        if is_back:
            # A tensor's message lives from its consumer's backward step to its own.
            held += sum(sizes[t] for t in (step.left, step.right) if t >= n_leaves)
            peak = max(peak, held)
            held -= sizes[out]
        else:
            held += sizes[out]
            peak = max(peak, held)
        held -= sum(sizes[t] for t in freed)
    return Schedule(operations, peak)

"""Simulated annealing on a contraction tree, by rotating `(A B) C` into `(A C) B`.

A rotation changes one tensor and the work of two steps, so it takes a few operations on masks.
"""

import random
from functools import lru_cache

from stoqjax.exact.plan.tree import Tree, regrouped, step_work, summed_in_turn

# A rotation that multiplies the two steps' work by r is taken with probability r**(-1 / T).
FIRST_TEMPERATURE = 0.35


@lru_cache(2**16)
def _work(all_bits: int, out_bits: int, left_bits: int, right_bits: int) -> float:
    """The work of a product. The operands' bits are those that remain in its result."""
    batch = left_bits + right_bits - out_bits
    rows, columns, pending = left_bits - batch, right_bits - batch, all_bits - out_bits
    first, *others = summed_in_turn(pending, rows, columns)
    pending -= first
    work = step_work(batch + pending, first, rows, columns)
    for summed in others:
        pending -= summed
        work += step_work(0, summed, out_bits + pending, 0)
    return work


def anneal(tree: Tree, sweeps: int, generator: random.Random) -> Tree:
    """A tree on the same leaves with no more work, and no wider tensor."""
    n_leaves, uniform = len(tree.leaves), generator.random
    masks = [sum([1 << node for node in nodes]) for nodes in tree.layouts]
    pairs = [(0, 0)] * n_leaves + [step[:2] for step in tree.steps]

    def work(left: int, right: int, out: int) -> float:
        bits = int.bit_count
        return _work(bits(left | right), bits(out), bits(left & out), bits(right & out))

    works = [work(masks[a], masks[b], out) for (a, b), out in zip(pairs, masks, strict=True)]
    for sweep in range(sweeps):
        power = -1 / (FIRST_TEMPERATURE * (1 - sweep / sweeps))
        for upper in range(n_leaves, len(masks)):
            lower, c = pairs[upper]
            choice = uniform()
            if lower < n_leaves or (c >= n_leaves and choice < 0.5):
                lower, c = c, lower
            if lower < n_leaves:
                continue
            a, b = pairs[lower] if choice % 0.5 < 0.25 else pairs[lower][::-1]
            middle = (masks[a] | masks[c]) & (masks[b] | masks[upper])
            first, second = work(masks[a], masks[c], middle), work(middle, masks[b], masks[upper])
            ratio = (first + second) / (works[lower] + works[upper])
            if (ratio <= 1 or ratio**power > uniform()) and middle.bit_count() <= tree.width:
                pairs[lower], pairs[upper], masks[lower] = (a, c), (lower, b), middle
                works[lower], works[upper] = first, second
    annealed = regrouped(tree.leaves, pairs, masks)
    return annealed if annealed.work < tree.work and annealed.width <= tree.width else tree

"""A plan as data for a few loops, so that compile time does not follow its length.

All tensors live in one flat arena. Every step is cut into tiles of one of a few shapes; a tile
gathers its operands, multiplies them and writes a contiguous piece of the result. Where a step is
smaller than its tile, the spare bits are padding, which `None` stands for in a layout.
"""

from collections import Counter, defaultdict
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from stoqjax.arrays import bit_table
from stoqjax.exact.plan import PLANS_KEPT, Plan, ScheduledPlan
from stoqjax.exact.plan.tree import STEP_OVERHEAD, step_work, strides_of

MAX_SHAPES = 4
MOST_LOW_BITS = 12
# To be worth compiling, a further shape must save this share of the work.
MIN_SAVING = 0.08


class Tiles(NamedTuple):
    """A tile's most bits and its overhead, and the work that a further shape must save."""

    bits: int
    overhead: float
    min_saved: float


# By (on a CPU, in weights). A CPU's tile should fit its cache, and a card's keep all its cores
# busy. A tile in logarithms may hold every term of its sums at once, and is rarely run.
TILES = {
    (True, True): Tiles(16, 6_000, 5e5),
    (True, False): Tiles(15, 6_000, 2e7),
    (False, True): Tiles(22, 300_000, 1e8),
    (False, False): Tiles(20, 300_000, 1e8),
}

Slots = tuple[int | None, ...]


class Shape(NamedTuple):
    batch: int
    summed: int
    rows: int
    columns: int

    def outer_bits(self, step: "Shape") -> int:
        """Rows and columns that do not fit join the batch, and what is left numbers the tiles."""
        spill = max(step.rows - self.rows, 0) + max(step.columns - self.columns, 0)
        return max(step.batch + spill - self.batch, 0)

    def work(self, step: "Shape", overhead: float) -> float:
        if step.summed > self.summed:
            return np.inf
        return (step_work(*self) - STEP_OVERHEAD + overhead) * 2.0 ** self.outer_bits(step)


def _choose_shapes(counts: Counter, tiles: Tiles) -> list[Shape]:
    steps, repeats = [Shape(*bits) for bits in counts], np.array(list(counts.values()))
    candidates, tile_bits = set(), tiles.bits
    for batch, summed, rows, columns in steps:
        columns = min(columns, max(tile_bits // 2, summed))
        rows = min(rows, max(tile_bits - max(summed, columns), columns))
        batch = min(batch, max(tile_bits - rows - max(summed, columns), 0))
        candidates |= {Shape(b, summed, r, columns) for b in (0, batch) for r in (rows // 2, rows)}
    shapes = sorted(candidates)
    work = (
        np.array([[shape.work(step, tiles.overhead) for step in steps] for shape in shapes])
        * repeats
    )

    def extended(chosen: list[int]) -> tuple[float, list[int]]:
        totals = np.minimum(work, work[chosen].min(axis=0, initial=np.inf)).sum(axis=1)
        return totals.min(), [*chosen, int(totals.argmin())]

    total, chosen = extended([])
    while len(chosen) < MAX_SHAPES:
        new_total, more = extended(chosen)
        # An earlier choice may have been a compromise, so each is made again beside the new one.
        for _ in more:
            new_total, more = extended(more[1:])
        if total - new_total < max(MIN_SAVING * new_total, tiles.min_saved):
            break
        total, chosen = new_total, more
    return [shapes[index] for index in chosen]


def _padded(nodes: Slots, bits: int) -> Slots:
    return (None,) * (bits - len(nodes)) + nodes


def _mask_of(slots: Slots) -> int:
    """The bits that are not padding."""
    return sum(strides_of(slots).values())


def _split(nodes: Slots, bits: int) -> tuple[Slots, Slots]:
    cut = max(len(nodes) - bits, 0)
    return nodes[:cut], _padded(nodes[cut:], bits)


def rows_of(rows: list, fill: int = 0) -> np.ndarray:
    """Ragged rows as a matrix, padded on the left."""
    width = max(map(len, rows), default=0) or 1
    return np.array([[fill] * (width - len(row)) + list(row) for row in rows], np.int32)


class Offsets:
    """The distinct ways to read a tile, each as offsets for its high bits and for its low bits."""

    def __init__(self, last_axis: int) -> None:
        # XLA vectorises the gather if the low bits are those of the operand's last axis.
        self.low_bits = min(last_axis, MOST_LOW_BITS)
        self.numbers: dict[tuple[int, ...], int] = {}
        # For each way, the bits that do not move the offset.
        self.repeats: list[int] = []

    def number(self, slots: Slots, strides: dict[int | None, int]) -> int:
        key = tuple([strides.get(node, 0) for node in slots])
        if key not in self.numbers:
            self.numbers[key] = len(self.numbers)
            self.repeats.append(sum(1 << bit for bit, stride in enumerate(key[::-1]) if not stride))
        return self.numbers[key]

    def tables(self) -> tuple[np.ndarray, np.ndarray]:
        strides = np.array(list(self.numbers), int)
        high, low = np.split(strides, [strides.shape[1] - self.low_bits], axis=1)
        return _all_offsets(high), _all_offsets(low)


def _all_offsets(strides: np.ndarray) -> np.ndarray:
    return (strides @ bit_table(strides.shape[1]).T).astype(np.int32)


class Tiling:
    """Each step's tile shape and addressing. Arrays have one row a step."""

    def __init__(self, plan: Plan, tiles: Tiles) -> None:
        tree = plan.tree
        self.shapes = _choose_shapes(tree.shapes, tiles)
        kind_of = {
            bits: int(
                np.argmin([shape.work(Shape(*bits), tiles.overhead) for shape in self.shapes])
            )
            for bits in tree.shapes
        }
        self.kinds = np.array([kind_of[step.bits] for step in tree.steps])
        self.offsets = [(Offsets(shape.rows), Offsets(shape.summed)) for shape in self.shapes]
        self.layouts: list[Slots] = [leaf.nodes for leaf in tree.leaves]
        # For each shape and operand, the bits of a tile that name a node it lacks, in any step.
        self.broadcast_bits = [[0, 0] for _ in self.shapes]
        records, repeats, n_tiles, outer_left, outer_right = [], [], [], [], []
        for step, kind in zip(tree.steps, self.kinds.tolist(), strict=True):
            shape = self.shapes[kind]
            left, right = strides_of(self.layouts[step.left]), strides_of(self.layouts[step.right])
            more_rows, rows = _split(
                tuple(sorted(step.rows, key=left.__getitem__))[::-1], shape.rows
            )
            more_columns, columns = _split(step.columns, shape.columns)
            spare = sorted(step.batch + more_columns + more_rows, key=lambda n: -left.get(n, 0))
            outer, batch = _split(tuple(spare), shape.batch)
            summed = _padded(step.summed, shape.summed)
            record, masks = [step.left, step.right, 1 << len(step.summed)], []
            reads = (batch + summed + rows, left), (batch + columns + summed, right)
            for side, (slots, strides) in enumerate(reads):
                offsets = self.offsets[kind][side]
                record.append(offsets.number(slots, strides))
                masks.append(offsets.repeats[record[-1]])
                if masks[-1]:
                    self.broadcast_bits[kind][side] |= masks[-1] & _mask_of(slots)
            records.append(record)
            repeats.append(masks)
            n_tiles.append(1 << len(outer))
            outer_left.append([left.get(node, 0) for node in outer])
            outer_right.append([right.get(node, 0) for node in outer])
            self.layouts.append(outer + batch + columns + rows)
        self.records, self.repeats = np.array(records, np.int32), np.array(repeats, np.int32)
        self.n_tiles = np.array(n_tiles)
        self.outer_strides = np.stack([rows_of(outer_left), rows_of(outer_right)], axis=1)

    def strides(self, tensor: int, nodes: Slots) -> list[int]:
        strides = strides_of(self.layouts[tensor])
        return [strides.get(node, 0) for node in nodes]


class _Arena:
    """Addresses for blocks of power-of-two sizes. Small ones are kept apart from large ones."""

    def __init__(self, start: int, largest: int) -> None:
        self.unit = max(largest // 32, 1)
        self.taken = bytearray()
        self.small_end = start
        self.free_small: dict[int, list[int]] = defaultdict(list)

    def allocate(self, size: int) -> int:
        """Large blocks get negative addresses, until `resolve` knows where the small ones end."""
        if size < self.unit:
            if self.free_small[size]:
                return self.free_small[size].pop()
            self.small_end += size
            return self.small_end - size
        units = size // self.unit
        gap, start = bytes(units), 0
        self.taken += bytes(-len(self.taken) % units)
        while (start := self.taken.find(gap, start)) > 0 and start % units:
            start += -start % units
        start = len(self.taken) if start < 0 else start
        self.taken[start : start + units] = b"\1" * units
        return -1 - start

    def free(self, address: int, size: int) -> None:
        if address >= 0:
            self.free_small[size].append(address)
        else:
            self.taken[-1 - address : size // self.unit - 1 - address] = bytes(size // self.unit)

    def resolve(self, addresses: np.ndarray) -> np.ndarray:
        return np.where(addresses < 0, self.small_end - (1 + addresses) * self.unit, addresses)

    @property
    def size(self) -> int:
        return self.small_end + len(self.taken) * self.unit


class Tape:
    """Where each operation finds its left operand, right operand and result.

    Messages have the same layout as their tensor, in a second arena. Both begin with the leaves.
    """

    def __init__(self, found: ScheduledPlan, tiling: Tiling) -> None:
        plan, operations = found.plan, found.schedule.operations
        n_leaves = len(plan.tree.leaves)
        sizes = [1 << len(layout) for layout in tiling.layouts]
        start, table_at = 0, {}
        for block in plan.leaves.blocks:
            for leaf in block.leaves.tolist():
                table_at[leaf], start = start, start + block.size
        message_at = dict(table_at)
        tables, messages = _Arena(start, max(sizes)), _Arena(start, max(sizes))
        root_message = message_at[len(sizes) - 1] = messages.allocate(sizes[-1])
        addresses = []
        for is_back, index, frees in operations:
            tensors = (*plan.tree.steps[index][:2], n_leaves + index)
            out = tensors[2]
            if is_back:
                message_at |= {t: messages.allocate(sizes[t]) for t in tensors[:2] if t >= n_leaves}
                messages.free(message_at[out], sizes[out])
            else:
                table_at[out] = tables.allocate(sizes[out])
            addresses.append([[at.get(t, 0) for t in tensors] for at in (table_at, message_at)])
            for tensor in frees:
                tables.free(table_at[tensor], sizes[tensor])
        both = np.array(addresses)
        self.tiling = tiling
        self.steps = np.array([operation.step for operation in operations], np.int32)
        self.is_back = np.array([operation.backwards for operation in operations])
        self.tables, self.messages = tables.resolve(both[:, 0]), messages.resolve(both[:, 1])
        self.table_entries, self.message_entries = tables.size, messages.size
        self.root_message = int(messages.resolve(np.array(root_message)))


@lru_cache(PLANS_KEPT)
def make_tape(found: ScheduledPlan, on_cpu: bool, in_weights: bool) -> Tape:
    return Tape(found, _tiling(found.plan, TILES[on_cpu, in_weights]))


def has_one_shape(plan: Plan) -> bool:
    """Whether a card would run all the steps in one loop."""
    return len(_choose_shapes(plan.tree.shapes, TILES[False, True])) == 1


_tiling = lru_cache(PLANS_KEPT)(Tiling)

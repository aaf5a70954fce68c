"""Runs a plan in NumPy and float64, which needs no compiling."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from stoqjax.arrays import Array
from stoqjax.exact.host.host_layout import POOLED_ENTRIES, Pool, View, offsets_of
from stoqjax.exact.plan import PLANS_KEPT, Plan, ScheduledPlan
from stoqjax.exact.plan.tree import Step, strides_of
from stoqjax.exact.semirings import Flag, Logarithms, Weights

# A table is measured and rescaled only when the bounds on its entries pass this, or its inverse.
DRIFT = 1e50


@dataclass(frozen=True)
class _PooledWeights(Weights):
    pool: Pool

    def contract(self, left: Array, right: Array, like: Array | None = None) -> Array:
        product = np.multiply if left.shape[1] == 1 else np.matmul
        size = right.size // left.shape[1] * left.shape[2]
        if size < POOLED_ENTRIES:
            return product(right, left)
        shape = len(left), right.shape[1], left.shape[2]
        strides = like.strides if isinstance(like, np.ndarray) else None
        out = np.ndarray(shape, float, self.pool.empty(size), strides=strides)
        return product(right, left, out=out)


@lru_cache(PLANS_KEPT)
def _views(plan: Plan) -> tuple[list[tuple[View, View]], View]:
    """How each step reads its operands, and how the result is read."""
    layouts = plan.tree.layouts
    operands = [
        (View(layouts[step.left], step.groups[0]), View(layouts[step.right], step.groups[1]))
        for step in plan.tree.steps
    ]
    return operands, View(layouts[-1], ((), (), tuple(range(plan.n_kept))))


class HostRun:
    """Constructing it runs forwards. At most one of `pull_back` and `draw` may follow."""

    def __init__(self, found: ScheduledPlan, semiring: Logarithms, log_blocks: list[Array]) -> None:
        self.plan, self.pool = found.plan, Pool()
        self.semiring = _PooledWeights(np, self.pool) if isinstance(semiring, Weights) else semiring
        tree = self.plan.tree
        self.steps, self.n_leaves, self.root = tree.steps, len(tree.leaves), len(tree.layouts) - 1
        self.views, self.root_view = _views(self.plan)
        self.blocks = [semiring.from_log(block) for block in log_blocks]
        self.tables = self._rows(self.blocks)
        # Going back in weights needs a table only as its consumer read it, so that replaces it.
        self.in_weights = isinstance(semiring, Weights)
        self.peaks = [semiring.one] * len(tree.layouts)
        self.floors = semiring.first_floors(self.plan, log_blocks).tolist()
        self.ceilings = [1.0] * len(tree.layouts)
        self.back = found.schedule.operations[len(tree.steps) :]
        for _, index, frees in found.schedule.operations[: len(tree.steps)]:
            self._forwards(index)
            self._free(frees)
        self.result = self.root_view.read(self.tables[self.root], self.pool).ravel()

    def is_safe(self) -> Flag:
        peaks, floors = np.array(self.peaks), np.array(self.floors)
        return self.semiring.is_safe(peaks, floors, self.plan.operands)

    def _rows(self, blocks: Sequence[Array]) -> dict[int, np.ndarray]:
        layouts = self.plan.tree.layouts
        return {
            leaf: row[: 1 << len(layouts[leaf])]
            for block, matrix in zip(self.plan.leaves.blocks, blocks, strict=True)
            for leaf, row in zip(block.leaves.tolist(), matrix, strict=True)
        }

    def _free(self, tensors: tuple[int, ...]) -> None:
        for tensor in tensors:
            del self.tables[tensor]

    def _run_back(self, backwards: Callable[[int], None]) -> None:
        for is_back, index, frees in self.back:
            (backwards if is_back else self._forwards)(index)
            self._free(frees)

    def _operands(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        first, second = self.steps[index][:2]
        left, right = self.tables[first], self.tables[second]
        if left.ndim == 1:
            left = self.views[index][0].read(left, self.pool)
        if right.ndim == 1:
            right = self.views[index][1].read(right, self.pool)
        if self.in_weights:
            self.tables[first], self.tables[second] = left, right
        if not self.peaks[first] == self.peaks[second] == self.semiring.one:
            right = np.asarray(self.semiring.divide(right, self.peaks[first], self.peaks[second]))
        return left, right

    def _forwards(self, index: int) -> None:
        tensor, (left, right) = self.n_leaves + index, self._operands(index)
        table = self.tables[tensor] = np.asarray(self.semiring.contract(left, right)).ravel()
        if isinstance(self.semiring, Weights):
            first, second = self.steps[index][:2]
            scale = self.peaks[first] * self.peaks[second] or 1.0
            floor = self.floors[first] * self.floors[second] / scale
            ceiling = self.ceilings[first] * self.ceilings[second] / scale * left.shape[1]
            if floor * DRIFT > 1 and ceiling < DRIFT and tensor != self.root:
                self.floors[tensor], self.ceilings[tensor] = floor, ceiling
                return
            self.floors[tensor] = float(self.semiring.floor(table))
        self.peaks[tensor] = self.ceilings[tensor] = float(table.max())

    def pull_back(self, seed: np.ndarray) -> list[np.ndarray]:
        """Carry a message from the result's entries back to each block of leaves."""
        blocks = [np.zeros((len(block.leaves), block.size)) for block in self.plan.leaves.blocks]
        rows = self._rows(blocks)
        messages = {self.root: self.root_view.write(seed[None, None], self.pool)}

        def backwards(index: int) -> None:
            (first, second), tensor = self.steps[index][:2], self.n_leaves + index
            left, right = self._operands(index)
            message = messages.pop(tensor).reshape(len(left), right.shape[1], left.shape[2])
            peaks = self.peaks[first], self.peaks[second]
            parts = map(np.asarray, self.semiring.split(left, right, message, peaks))
            for operand, view, part in zip((first, second), self.views[index], parts, strict=True):
                if operand in rows:
                    rows[operand][:] = view.write(part, self.pool)
                else:
                    messages[operand] = view.write(part, self.pool)

        self._run_back(backwards)
        return blocks

    def draw(self, bits: np.ndarray, uniforms: Callable[[int], Array]) -> np.ndarray:
        """Fill in the summed nodes' rows of `bits[node, sample]`."""

        def entries(step: Step, tensor: int, view: View) -> np.ndarray:
            table, stride = self.tables[tensor], strides_of(view.layout)
            if table.ndim > 1:
                table, stride = table.transpose(view.axes).ravel(), strides_of(view.nodes)
            offsets = offsets_of([stride.get(node, 0) for node in step.summed])
            start = np.zeros(bits.shape[1], np.int32)
            for node in stride.keys() - set(step.summed):
                start += bits[node] * np.int32(stride[node])
            return table.take(offsets[:, None] + start, mode="wrap")

        def backwards(index: int) -> None:
            step, (left, right) = self.steps[index], self.views[index]
            if step.summed:
                operands = entries(step, step.left, left), entries(step, step.right, right)
                bits[list(step.summed)] = self.semiring.choose(*operands, uniforms(index))

        self._run_back(backwards)
        return bits

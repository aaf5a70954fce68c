"""Runs a program in NumPy and float64, for contractions that take less time than compiling."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from stoqjax.arrays import Array, bit_table
from stoqjax.exact.plan import PLANS_KEPT, Plan, Program
from stoqjax.exact.semirings import Logarithms, Weights
from stoqjax.exact.tree import Nodes, Step


class _View:
    """A flat table seen as an array with one axis for each group of nodes."""

    def __init__(self, layout: Nodes, groups: tuple[Nodes, ...]) -> None:
        nodes = [node for group in groups for node in group]
        self.shape = tuple([1 << len(group) for group in groups])
        self.is_plain = tuple(nodes) == layout
        if not self.is_plain:
            padded = layout + tuple([node for node in nodes if node not in layout])
            self.stored = (2,) * len(layout) + (1,) * (len(padded) - len(layout))
            self.axes = [padded.index(node) for node in nodes]
            self.missing = tuple(range(len(layout), len(padded)))

    def read(self, table: np.ndarray) -> np.ndarray:
        if not self.is_plain:
            table = table.reshape(self.stored).transpose(self.axes)
            if self.missing:
                table = np.broadcast_to(table, (2,) * table.ndim)
        return table.reshape(self.shape)

    def write(self, viewed: np.ndarray) -> np.ndarray:
        """The transpose of `read`."""
        if not self.is_plain:
            viewed = viewed.reshape((2,) * len(self.axes)).transpose(np.argsort(self.axes))
            if self.missing:
                viewed = viewed.sum(axis=self.missing)
        return viewed.reshape(-1)


@lru_cache(PLANS_KEPT)
def _views(plan: Plan) -> list[tuple[_View, _View]]:
    layouts = plan.tree.layouts
    return [
        (
            _View(layouts[step.left], (step.batch, step.summed, step.rows)),
            _View(layouts[step.right], (step.batch, step.columns, step.summed)),
        )
        for step in plan.tree.steps
    ]


class HostRun:
    """Constructing it runs forwards. At most one of `beliefs` and `draw` may follow."""

    def __init__(
        self, program: Program, semiring: Logarithms, blocks: list[Array], floors: Array
    ) -> None:
        self.plan, self.semiring = program.plan, semiring
        tree = self.plan.tree
        self.views, self.n_leaves = _views(self.plan), len(tree.leaves)
        self.tables = self._rows(blocks)
        self.peaks, self.floors = np.full(len(tree.layouts), semiring.one), floors
        operations = program.schedule.operations
        self.operations = operations[: len(tree.steps)]
        self._run(lambda _: None)
        self.operations = operations[len(tree.steps) :]
        self.root = len(tree.layouts) - 1
        self.root_view = _View(tree.layouts[-1], (tuple(range(self.plan.n_kept)),))
        self.result = self.root_view.read(self.tables[self.root])

    def _rows(self, blocks: list[Array]) -> dict[int, np.ndarray]:
        layouts = self.plan.tree.layouts
        return {
            leaf: row[: 1 << len(layouts[leaf])]
            for block, matrix in zip(self.plan.leaves.blocks, blocks, strict=True)
            for leaf, row in zip(block.leaves.tolist(), matrix, strict=True)
        }

    def _run(self, backwards: Callable[[int], None]) -> None:
        for is_back, index, frees in self.operations:
            (backwards if is_back else self._forwards)(index)
            for tensor in frees:
                del self.tables[tensor]

    def _operands(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        step, (left, right) = self.plan.tree.steps[index], self.views[index]
        peaks = self.peaks[step.left], self.peaks[step.right]
        scaled = self.semiring.divide(self.tables[step.right], *peaks)
        return left.read(self.tables[step.left]), right.read(scaled)

    def _forwards(self, index: int) -> None:
        tensor = self.n_leaves + index
        table = self.tables[tensor] = self.semiring.contract(*self._operands(index)).reshape(-1)
        self.peaks[tensor] = table.max()
        if isinstance(self.semiring, Weights):
            self.floors[tensor] = self.semiring.floor(table)

    def beliefs(self, seed: np.ndarray) -> list[Array]:
        """Carry the probabilities of the result's entries back to each block of leaves."""
        blocks = [np.zeros((len(block.leaves), block.size)) for block in self.plan.leaves.blocks]
        rows, beliefs = self._rows(blocks), {self.root: self.root_view.write(seed)}

        def backwards(index: int) -> None:
            step, tensor = self.plan.tree.steps[index], self.n_leaves + index
            left, right = self._operands(index)
            shape = (len(left), right.shape[1], left.shape[2])
            out, belief = self.tables[tensor].reshape(shape), beliefs.pop(tensor).reshape(shape)
            parts = self.semiring.split(left, right, out, belief)
            for operand, view, part in zip(step[:2], self.views[index], parts, strict=True):
                if operand in rows:
                    rows[operand][:] = view.write(part)
                else:
                    beliefs[operand] = view.write(part)

        self._run(backwards)
        return blocks

    def draw(self, bits: np.ndarray, uniforms: Callable[[int], Array]) -> np.ndarray:
        """Fill in the summed nodes' rows of `bits[node, sample]`."""

        def entries(step: Step, tensor: int) -> np.ndarray:
            stride = {node: 1 << i for i, node in enumerate(self.plan.tree.layouts[tensor][::-1])}
            offsets = bit_table(len(step.summed)) @ [stride.get(n, 0) for n in step.summed]
            start = np.zeros(bits.shape[1], np.int32)
            for node in stride.keys() - step.summed:
                start += bits[node] * np.int32(stride[node])
            return self.tables[tensor].take(offsets[:, None] + start)

        def backwards(index: int) -> None:
            step = self.plan.tree.steps[index]
            if step.summed:
                left, right = entries(step, step.left), entries(step, step.right)
                bits[list(step.summed)] = self.semiring.choose(left, right, uniforms(index))

        self._run(backwards)
        return bits

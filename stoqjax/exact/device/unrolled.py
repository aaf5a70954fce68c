"""The accelerator's form of a contraction: one transposition and one matrix product a step.

Nothing is decided while it runs, so the card never waits for the host.

In weights, a table that has been rescaled is held twice, on a leading axis. In the first copy, what
underflows is lost. The second is raised by the most that can have been lost. The true result lies
between the two, so they agree unless an underflow mattered.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float, Int, Int8

from stoqjax.arrays import Array, Scalar
from stoqjax.exact.plan import ScheduledPlan
from stoqjax.exact.plan.tree import Nodes
from stoqjax.exact.semirings import Flag, Logarithms, Weights

# Finding a table's peak takes a launch or two, so it is done only after this many steps.
STEPS_PER_RESCALING = 3
# The bounds may differ by this many rounding errors.
AGREEMENT = 8


class _Drift(NamedTuple):
    """The steps since rescaling, and bounds on an entry and on its loss, in smallest floats."""

    steps: int = 0
    ceiling: float = 1.0
    loss: float = 2.0

    def times(self, other: "_Drift", n_terms: int) -> "_Drift":
        loss = n_terms * (self.loss * other.ceiling + self.ceiling * other.loss + 1)
        return _Drift(self.steps + other.steps + 1, n_terms * self.ceiling * other.ceiling, loss)


class _Span(NamedTuple):
    """Nodes that are neighbours in two layouts: how many, and their lowest bit in each."""

    length: int
    source: int
    target: int


def _spans(source: Nodes, target: Nodes) -> list[_Span]:
    """Those of the nodes that both layouts have, in the order of `target`."""
    bit_of = {node: bit for bit, node in enumerate(source[::-1])}
    spans: list[_Span] = []
    for bit, node in enumerate(target[::-1]):
        if node not in bit_of:
            continue
        if spans and spans[-1].length == bit_of[node] - spans[-1].source == bit - spans[-1].target:
            spans[-1] = spans[-1]._replace(length=spans[-1].length + 1)
        else:
            spans.append(_Span(1, bit_of[node], bit))
    return spans[::-1]


def _relaid(
    tables: Float[jax.Array, "copies entries"], source: Nodes, target: Nodes
) -> Float[jax.Array, "copies new_entries"]:
    """Tables in another layout: broadcast along new nodes, and summed over those that are gone."""
    gone = tuple(node for node in source if node not in target)
    new = tuple(node for node in target if node not in source)
    copies = len(tables)
    if gone:
        tables = _relaid(tables, source, gone + target).reshape(copies, 1 << len(gone), -1)
        return tables.sum(axis=1)
    if new:
        return _relaid(jnp.tile(tables, (1, 1 << len(new))), new + source, target)
    spans = _spans(source, target)
    stored = sorted(spans, key=lambda span: -span.source)
    tables = tables.reshape(copies, *(1 << span.length for span in stored))
    return tables.transpose(0, *(1 + stored.index(span) for span in spans)).reshape(copies, -1)


def _reindexed(index: Array, source: Nodes, target: Nodes) -> Array:
    """An entry's position in `target`, with 0 for the nodes that `source` lacks."""
    parts = [
        ((index >> span.source) & ((1 << span.length) - 1)) << span.target
        for span in _spans(source, target)
    ]
    return sum(parts[1:], parts[0]) if parts else 0 * index


class UnrolledRun:
    """Constructing it runs forwards. At most one of `pull_back` and `draw` may follow."""

    def __init__(self, found: ScheduledPlan, semiring: Logarithms, log_blocks: list[Array]) -> None:
        self.plan, self.semiring, self.tree = found.plan, semiring, found.plan.tree
        self.blocks = [semiring.from_log(block) for block in log_blocks]
        self.is_bracketed, self.dtype = isinstance(semiring, Weights), self.blocks[0].dtype
        self.n_leaves, self.root = len(self.tree.leaves), len(self.tree.layouts) - 1
        self.places = {
            leaf: (number, row)
            for number, block in enumerate(self.plan.leaves.blocks)
            for row, leaf in enumerate(block.leaves.tolist())
        }
        self.tables: dict[int, jax.Array] = {}
        self.scales: dict[int, jax.Array] = {}
        self.slacks: dict[int, np.ndarray] = {}
        self.drifts: dict[int, _Drift] = {}
        n_steps = len(self.tree.steps)
        self.back = found.schedule.operations[n_steps:]
        for _, index, frees in found.schedule.operations[:n_steps]:
            self._forwards(index)
            self._rescale(index)
            self._free(frees)
        self.peaks = jnp.stack(list(self.scales.values()))
        self.kept = tuple(range(self.plan.n_kept))
        self.bounds = _relaid(self.tables[self.root], self.tree.layouts[-1], self.kept)
        self.result = self.bounds[0]

    def is_safe(self) -> Flag:
        if not self.is_bracketed:
            return np.True_
        lower, upper = self.bounds + self.slacks[self.root]
        agree = jnp.abs(upper - lower) <= AGREEMENT * np.finfo(self.dtype).eps * lower
        return agree.all() & jnp.isfinite(self.peaks).all()

    def _stored(self, tensor: int) -> Float[jax.Array, "copies entries"]:
        if tensor >= self.n_leaves:
            return self.tables[tensor]
        number, row = self.places[tensor]
        size = 1 << len(self.tree.layouts[tensor])
        return lax.slice(self.blocks[number], (row, 0), (row + 1, size))

    def _scaled(self, tensor: int, entries: Array) -> Array:
        if tensor not in self.scales:
            return entries
        return self.semiring.divide(entries, self.scales[tensor], self.semiring.one)

    def _operands(self, index: int, both_bounds: bool) -> list[jax.Array]:
        step, operands = self.tree.steps[index], []
        for tensor, groups in zip(step[:2], step.groups, strict=True):
            tables, shape = self._stored(tensor), [1 << len(nodes) for nodes in groups]
            if not both_bounds:
                tables = tables[:1]
            elif tensor in self.slacks:
                tables = tables + self.slacks[tensor]
            scaled = jnp.asarray(self._scaled(tensor, tables))
            tables = _relaid(scaled, self.tree.layouts[tensor], sum(groups, ()))
            operands.append(tables.reshape([-1] * both_bounds + shape))
        return operands

    def _forwards(self, index: int) -> None:
        product = self.semiring.contract(*self._operands(index, self.is_bracketed))
        size = 1 << len(self.tree.steps[index].nodes)
        self.tables[self.n_leaves + index] = jnp.reshape(product, (-1, size))

    def _rescale(self, index: int) -> None:
        tensor, step = self.n_leaves + index, self.tree.steps[index]
        left, right = (self.drifts.pop(operand, _Drift()) for operand in step[:2])
        drift = left.times(right, 1 << len(step.summed))
        if drift.steps < STEPS_PER_RESCALING and tensor != self.root:
            self.drifts[tensor] = drift
            return
        self.scales[tensor] = lax.stop_gradient(self.tables[tensor]).max()
        if self.is_bracketed:
            slack = drift.loss * float(np.finfo(self.dtype).tiny)
            self.slacks[tensor] = np.array([[0], [slack]], self.dtype)
            self.scales[tensor] += slack

    def _free(self, tensors: tuple[int, ...]) -> None:
        for tensor in tensors:
            del self.tables[tensor]

    def _run_back(self, backwards: Callable[[int], None], carried: dict[int, Array]) -> None:
        was_back = True
        for is_back, index, frees in self.back:
            if was_back and not is_back:
                # As in `jax.checkpoint`. XLA would otherwise keep the tables of the first pass.
                live = self.blocks, self.tables, carried
                self.blocks, self.tables, held = lax.optimization_barrier(live)
                carried.update(held)
            (backwards if is_back else self._forwards)(index)
            self._free(frees)
            was_back = is_back

    def pull_back(self, seed: Array) -> list[Array]:
        """Carry a message from the result's entries back to each block of leaves."""
        layouts, one = self.tree.layouts, self.semiring.one
        messages: dict[int, Array] = {
            self.root: _relaid(jnp.asarray(seed)[None], self.kept, layouts[-1])
        }

        def backwards(index: int) -> None:
            step, (left, right) = self.tree.steps[index], self._operands(index, False)
            message = messages.pop(self.n_leaves + index)
            message = message.reshape(len(left), right.shape[1], left.shape[2])
            parts = self.semiring.split(left, right, message, (one, one))
            for tensor, groups, part in zip(step[:2], step.groups, parts, strict=True):
                part = _relaid(jnp.reshape(part, (1, -1)), sum(groups, ()), layouts[tensor])
                messages[tensor] = self._scaled(tensor, part) if self.is_bracketed else part

        self._run_back(backwards, messages)

        def row(leaf: int, size: int) -> jax.Array:
            return jnp.pad(messages[leaf], ((0, 0), (0, size - messages[leaf].size)))

        return [
            jnp.concatenate([row(leaf, block.size) for leaf in block.leaves.tolist()])
            for block in self.plan.leaves.blocks
        ]

    def draw(
        self, bits: Int8[Array, "nodes n"], uniforms: Callable[[Scalar], Array]
    ) -> Int8[Array, "nodes n"]:
        """Fill in the summed nodes' rows. Each step tells its operands which entry was drawn."""
        layouts = self.tree.layouts
        drawn: dict[int, Int[Array, " n"]] = {self.root: jnp.zeros(bits.shape[1], np.int32)}
        rows: dict[int, Array] = {}

        def backwards(index: int) -> None:
            step, given = self.tree.steps[index], drawn.pop(self.n_leaves + index)
            starts = {t: _reindexed(given, step.nodes, layouts[t]) for t in step[:2]}
            if step.summed:
                states = np.arange(1 << len(step.summed), dtype=np.int32)[:, None]
                entries = []
                for tensor, start in starts.items():
                    places = start[None] + _reindexed(states, step.summed, layouts[tensor])
                    table = self._stored(tensor)[0]
                    taken = table.at[places].get(mode="promise_in_bounds")
                    entries.append(self._scaled(tensor, taken))
                chosen = self.semiring.choose(entries[0], entries[1], uniforms(index))
                rows.update(zip(step.summed, chosen, strict=True))
                state = sum(bit.astype(np.int32) << i for i, bit in enumerate(chosen[::-1]))
                for tensor in starts:
                    starts[tensor] += _reindexed(jnp.asarray(state), step.summed, layouts[tensor])
            drawn.update({t: start for t, start in starts.items() if t >= self.n_leaves})

        self._run_back(backwards, drawn)
        if not rows:
            return bits
        values = jnp.stack(list(rows.values())).astype(np.int8)
        return jnp.asarray(bits).at[np.array(list(rows), np.int32)].set(values, unique_indices=True)

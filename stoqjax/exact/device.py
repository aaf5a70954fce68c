"""Runs a program as XLA loops over a tape of tiles, on any device and under any transformation."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from stoqjax.arrays import Array, bit_table
from stoqjax.errors import TooLarge
from stoqjax.exact import tiles
from stoqjax.exact.plan import Program
from stoqjax.exact.semirings import Logarithms, Weights
from stoqjax.exact.tree import SUMMED_BITS, strides_of

IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


class _State(NamedTuple):
    tables: Array
    peaks: Array
    floors: Array
    # The arena of messages or the sampled bits, when going backwards.
    carried: Array = None


Handler = Callable[[Array, _State], _State]


def _row(table: np.ndarray, index: Array) -> Array:
    rows = jnp.asarray(table, np.int32)
    return lax.dynamic_index_in_dim(rows, index, keepdims=False, allow_negative_indices=False)


def _take(vector: Array, index: Array) -> Array:
    return vector.at[index].get(**IN_BOUNDS)


def _put(vector: Array, values: Array, start: Array) -> Array:
    return lax.dynamic_update_slice(vector, values.ravel(), (start,), allow_negative_indices=False)


def _run(first: int, kinds: np.ndarray, handlers: Mapping[int, Handler], state: _State) -> _State:
    """Apply each operation's handler in turn.

    A `switch` would copy the arena. Instead every round has one loop for each kind, often empty.
    """
    present, ranks = np.unique(kinds, return_inverse=True)
    rounds = np.cumsum(np.diff(ranks, prepend=0) < 0)
    counts = np.zeros((rounds[-1] + 1, len(present)), int)
    np.add.at(counts, (rounds, ranks), 1)
    stops = first + counts.cumsum().reshape(counts.shape)
    bounds = np.stack([stops - counts, stops], axis=2).astype(np.int32)

    def one_round(state: _State, bounds: Array) -> tuple[_State, None]:
        for rank, kind in enumerate(present.tolist()):
            state = lax.fori_loop(bounds[rank, 0], bounds[rank, 1], handlers[kind], state)
        return state, None

    return lax.scan(one_round, state, bounds)[0]


class _Operation:
    """One operation's addresses and scale, looked up once for all its tiles."""

    def __init__(self, run: "DeviceRun", kind: int, number: Array, state: _State) -> None:
        tape, tiling = run.tape, run.tape.tiling
        self.semiring = run.semiring
        batch, summed, rows, columns = (1 << bits for bits in tiling.shapes[kind])
        self.shapes = (batch, summed, rows), (batch, columns, summed), (batch, columns, rows)
        self.size = batch * columns * rows
        step = _row(tape.steps, number)
        left, right, self.n_tiles, n_summed, *patterns = _row(tiling.records, step)
        self.tensor = step + len(run.plan.tree.leaves)
        self.peaks = _take(state.peaks, left), _take(state.peaks, right)
        self.is_summed = (jnp.arange(summed, dtype=np.int32) < n_summed)[None, None]
        self.tables, self.outer_strides = (
            _row(tape.tables, number),
            _row(tiling.outer_strides, step),
        )
        self.offsets = [
            [_row(table, pattern) for table in offsets.tables()]
            for offsets, pattern in zip(tiling.offsets[kind], patterns, strict=True)
        ]

    def indices(self, starts: Array, tile: Array) -> list[Array]:
        """Where both operands of a tile are, given where their tensors start."""
        bits = (tile >> np.arange(self.outer_strides.shape[1], dtype=np.int32)[::-1]) & 1
        shifts = starts[:2] + (self.outer_strides * bits[None]).sum(axis=1, dtype=np.int32)
        return [
            (shifts[side] + high)[:, None] + low[None]
            for side, (high, low) in enumerate(self.offsets)
        ]

    def operands(self, tables: Array, tile: Array) -> tuple[Array, Array]:
        indices = self.indices(self.tables, tile)
        left, right = (_take(tables, indices[side]).reshape(self.shapes[side]) for side in (0, 1))
        right = self.semiring.divide(right, *self.peaks)
        return left, jnp.where(self.is_summed, right, self.semiring.zero)

    def result(self, arena: Array, starts: Array, tile: Array) -> Array:
        start = (starts[2] + tile * self.size,)
        flat = lax.dynamic_slice(arena, start, (self.size,), allow_negative_indices=False)
        return flat.reshape(self.shapes[2])


class DeviceRun:
    """Constructing it runs forwards. At most one of `pull_back` and `draw` may follow."""

    def __init__(
        self, program: Program, semiring: Logarithms, blocks: list[Array], floors: Array
    ) -> None:
        self.plan, self.semiring = program.plan, semiring
        on_cpu = jax.default_backend() == "cpu"
        self.tape = tape = tiles.make_tape(program, on_cpu, isinstance(semiring, Weights))
        if max(tape.table_entries, tape.message_entries) >= 2**31:
            raise TooLarge("the tables are past the limit of 2**31 entries; lower max_memory")
        self.n_steps = len(self.plan.tree.steps)
        self.kinds = tape.tiling.kinds[tape.steps]
        self.forwards = {k: partial(self._forwards, k) for k in range(len(tape.tiling.shapes))}

        leaves = jnp.concatenate([block.reshape(-1) for block in blocks])
        tables = jnp.pad(leaves, (0, tape.table_entries - len(leaves)))
        state = _State(tables, jnp.full(len(floors), semiring.one, leaves.dtype), floors)
        self.state = _run(0, self.kinds[: self.n_steps], self.forwards, state)
        self.peaks, self.floors = self.state.peaks, self.state.floors
        kept = tiles.Offsets()
        kept.number(tuple(range(self.plan.n_kept)), strides_of(tape.tiling.layouts[-1]))
        high, low = kept.tables()
        self.root_offsets = (jnp.asarray(high).T + low).reshape(-1)
        self.result = _take(self.state.tables, tape.tables[self.n_steps - 1, 2] + self.root_offsets)

    def _forwards(self, kind: int, number: Array, state: _State) -> _State:
        operation, semiring = _Operation(self, kind, number, state), self.semiring

        def one_tile(tile: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            tables, peak, floor = carry
            out = semiring.contract(*operation.operands(tables, tile))
            if isinstance(semiring, Weights):
                floor = jnp.minimum(floor, semiring.floor(lax.stop_gradient(out)))
            peak = jnp.maximum(peak, lax.stop_gradient(out).max())
            return _put(tables, out, operation.tables[2] + tile * operation.size), peak, floor

        start = state.tables, *(np.array(x, state.tables.dtype) for x in (semiring.zero, np.inf))
        tables, peak, floor = lax.fori_loop(np.int32(0), operation.n_tiles, one_tile, start)
        peaks = _put(state.peaks, peak, operation.tensor)
        return _State(tables, peaks, _put(state.floors, floor, operation.tensor), state.carried)

    def _backwards(self, kinds: np.ndarray, handler: Callable[..., Array], carried: Array) -> Array:
        """`kinds` says for each step which variant of `handler` it takes."""
        first_kind, kinds = len(self.forwards), kinds[self.tape.steps]

        def handle(kind: int, number: Array, state: _State) -> _State:
            return state._replace(carried=handler(kind, number, state))

        handlers = self.forwards | {first_kind + k: partial(handle, k) for k in set(kinds.tolist())}
        kinds = np.where(self.tape.is_back, first_kind + kinds, self.kinds)[self.n_steps :]
        return _run(self.n_steps, kinds, handlers, self.state._replace(carried=carried)).carried

    def pull_back(self, seed: Array) -> list[Array]:
        """Carry a message from the result's entries back to each block of leaves."""

        def split(kind: int, number: Array, state: _State) -> Array:
            operation, starts = (
                _Operation(self, kind, number, state),
                _row(self.tape.messages, number),
            )

            def one_tile(tile: Array, messages: Array) -> Array:
                to_left, to_right = self.semiring.split(
                    *operation.operands(state.tables, tile),
                    operation.result(messages, starts, tile),
                    operation.peaks,
                )
                parts = to_left, jnp.where(operation.is_summed, to_right, 0.0)
                for index, part in zip(operation.indices(starts, tile), parts, strict=True):
                    messages = messages.at[index.ravel()].add(part.ravel(), **IN_BOUNDS)
                # Whatever takes this place next is added to it.
                zeros = jnp.zeros(operation.size, messages.dtype)
                return _put(messages, zeros, starts[2] + tile * operation.size)

            return lax.fori_loop(np.int32(0), operation.n_tiles, one_tile, state.carried)

        messages = jnp.zeros(self.tape.message_entries, seed.dtype)
        messages = messages.at[self.tape.root_message + self.root_offsets].set(seed, **IN_BOUNDS)
        messages = self._backwards(self.tape.tiling.kinds, split, messages)
        blocks = self.plan.leaves.blocks
        parts = jnp.split(messages, np.cumsum([len(block.leaves) * block.size for block in blocks]))
        return [part.reshape(-1, block.size) for part, block in zip(parts, blocks, strict=False)]

    def draw(self, bits: Array, uniforms: Callable[[Array], Array]) -> Array:
        """Fill in the summed nodes' rows of `bits[node, sample]`. The last row takes padding."""
        steps, tiling = self.plan.tree.steps, self.tape.tiling
        known = tiles.rows_of([step.nodes for step in steps])
        summed = tiles.rows_of([step.summed for step in steps], fill=len(bits) - 1)
        strides = [
            [
                tiles.rows_of([tiling.strides(s[:2][side], nodes(s)) for s in steps])
                for side in (0, 1)
            ]
            for nodes in (lambda step: step.nodes, lambda step: step.summed)
        ]
        counts = np.array([len(step.summed) for step in steps])
        least = min(SUMMED_BITS, summed.shape[1])

        def choose(kind: int, number: Array, state: _State) -> Array:
            step, starts = _row(self.tape.steps, number), _row(self.tape.tables, number)
            given = _take(state.carried, _row(known, step)).astype(np.int32)
            states = bit_table(kind).astype(np.int32)

            def entries(side: int) -> Array:
                start = (given * _row(strides[0][side], step)[:, None]).sum(axis=0, dtype=np.int32)
                offsets = starts[side] + states @ _row(strides[1][side][:, -kind:], step)
                return _take(state.tables, offsets[:, None] + start[None])

            is_summed = jnp.arange(1 << kind, dtype=np.int32)[:, None] < _row(1 << counts, step)
            right = jnp.where(is_summed, entries(1), self.semiring.zero)
            drawn = jnp.stack(self.semiring.choose(entries(0), right, uniforms(step)))
            rows = _row(summed[:, -kind:], step)
            return state.carried.at[rows].set(drawn.astype(bits.dtype), **IN_BOUNDS)

        return self._backwards(np.maximum(counts, least), choose, bits)

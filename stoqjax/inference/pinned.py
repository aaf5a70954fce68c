"""Machines in which each row, or each chain, holds its own choice of visible nodes fixed."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.tree_util import Partial
from jaxtyping import Bool, Float, Int, Int8

from stoqjax.arrays import Array, namespace
from stoqjax.inference.blocks import as_layers
from stoqjax.machines import DBM, HBM, Machine
from stoqjax.machines.finite import FORBIDDEN
from stoqjax.runtime.hardware import Hardware
from stoqjax.runtime.ops import pad_rows, working_precision
from stoqjax.runtime.random import Seed, Stream
from stoqjax.runtime.runner import Runner
from stoqjax.sampling.energies import energies
from stoqjax.sampling.kernels.dense import (
    DenseGibbs,
    Layers,
    dense_sweep_cost,
    join_layers,
    padded_size,
    split_layers,
)
from stoqjax.sampling.kernels.dense_layout import dense_dbm
from stoqjax.sampling.kernels.protocol import (
    Betas,
    Bits,
    Chains,
    Info,
    Kernel,
    Sweeping,
    chain_bits,
)
from stoqjax.sampling.targets import Target

Mask: TypeAlias = Bool[np.ndarray, "rows visible"]


class Pins:
    """The machine with two more nodes, its *switches*, for each column that only some rows miss.

    While the first is on it forbids a 1 in that column, and the second a 0. So one set of clamped
    nodes, and with it one plan and one program, serves every mask.
    """

    def __init__(self, machine: Machine, missing: Mask) -> None:
        self.machine, is_open = machine, missing.any(axis=0)
        self.open, self.known = np.flatnonzero(is_open), np.flatnonzero(~is_open)
        self.mixed = np.flatnonzero(is_open & ~missing.all(axis=0))
        self.dense = dense_dbm(machine) if as_layers(machine) else None
        self.n_nodes = (self.dense or machine.to_hbm()).n_nodes

    @cached_property
    def target(self) -> Target:
        hbm, count = self.machine.to_hbm(), len(self.mixed)
        switches = hbm.n_nodes + np.arange(2 * count)
        pairs = np.stack([switches, np.tile(self.mixed, 2)], axis=1)
        tables = np.repeat([[0, 0, 0, np.inf], [0, 0, np.inf, 0]], count, axis=0)
        groups = [*hbm.groups, (pairs, tables)]
        pinned = HBM.from_groups(hbm.n_visible, hbm.n_hidden + 2 * count, groups)
        clamped = np.append(self.known, switches)
        # Two cases, so that nothing is concluded from these bits.
        return Target(pinned, pinned, clamped, np.zeros((len(clamped), 2), np.int8))

    @property
    def clamp(self) -> dict[int, int]:
        return dict.fromkeys(self.target.clamped.tolist(), 0)

    def switches(self, bits: np.ndarray, missing: Mask) -> Int8[np.ndarray, "rows switches"]:
        """Those that pin what these rows show."""
        shown, ones = ~missing[:, self.mixed], bits[:, self.mixed] != 0
        return np.hstack([shown & ~ones, shown & ones], dtype=np.int8)

    def values(self, bits: np.ndarray, missing: Mask) -> Int8[np.ndarray, "rows clamped"]:
        return np.hstack([bits[:, self.known], self.switches(bits, missing)])


class _Masked(NamedTuple):
    """`layers` lack the `known` columns, whose `pull` on the first hidden layer never changes."""

    layers: Layers
    is_free: Bool[Array, "rows chains"]
    pull: Float[Array, "rows chains"]
    known: Int8[Array, "known chains"]
    switches: Int8[Array, "switches chains"]


@struct.dataclass
class MaskedGibbs:
    """The kernel of a dense DBM with `Pins`: matrix products, and a mask for the switches.

    `columns` lists the open columns and then the known ones, and `places` is its inverse.
    `switch_of` numbers each open column among those that have switches; the rest come after.
    """

    gibbs: DenseGibbs
    from_known: Float[Array, "rows known"]
    columns: Int[Array, " visible"]
    places: Int[Array, " visible"]
    switch_of: Int[Array, " open"]
    sizes: tuple[int, ...] = struct.field(pytree_node=False)

    @classmethod
    def of(cls, dbm: DBM, pins: Pins) -> "MaskedGibbs":
        first, columns = np.asarray(dbm.weights[0]), np.append(pins.open, pins.known)
        weights = first[pins.open], *map(np.asarray, dbm.weights[1:])
        biases = np.asarray(dbm.biases[0])[pins.open], *dbm.biases[1:]
        from_known = working_precision(pad_rows(first[pins.known].T, padded_size(dbm.sizes[1])))
        switch_of = np.full(dbm.n_visible, len(pins.mixed))
        switch_of[pins.mixed] = np.arange(len(pins.mixed))
        indices = columns, np.argsort(columns), switch_of[pins.open]
        return cls(DenseGibbs.stacked(weights, biases), from_known, *indices, (*map(len, biases),))

    @jax.default_matmul_precision("highest")
    def init(self, bits: Bits) -> _Masked:
        xp, n_visible, n_open = namespace(self, bits), len(self.columns), self.sizes[0]
        visible, end = xp.asarray(bits)[self.columns], n_visible + sum(self.sizes[1:])
        moving, known = xp.concatenate([visible[:n_open], bits[n_visible:end]]), visible[n_open:]
        is_held = xp.logical_or(*xp.split(bits[end:], 2))
        is_free = ~pad_rows(is_held, len(is_held) + 1)[self.switch_of]
        pull = xp.asarray(self.from_known) @ known.astype(self.from_known.dtype)
        masks = pad_rows(is_free, padded_size(n_open))
        return _Masked(split_layers(moving, self.sizes), masks, pull, known, bits[end:])

    def step(self, stream: Stream, state: _Masked, beta: Betas) -> tuple[_Masked, Info]:
        layers = list(state.layers)
        for layer in self.gibbs.order:
            log_odds = self.gibbs.biases[layer] + self.gibbs.pull(layers, layer)
            log_odds = log_odds + state.pull if layer == 1 else log_odds
            drawn = self.gibbs.draw(stream, layer, beta[None] * log_odds, layers[layer])
            layers[layer] = drawn if layer else jnp.where(state.is_free, drawn, layers[0])
        return state._replace(layers=tuple(layers)), {}

    def bits(self, state: _Masked) -> Bits:
        xp = namespace(self, state)
        visible = xp.concatenate([state.layers[0][: self.sizes[0]], state.known])[self.places]
        hidden = join_layers(state.layers[1:], self.sizes[1:])
        return xp.concatenate([visible, hidden, state.switches])

    def cost(self, hardware: Hardware) -> float:
        return dense_sweep_cost(self.sizes)


@struct.dataclass
class _Ones:
    """The observer of how often each bit that is `watched` in a kernel's state is 1."""

    watched: Callable[[Any], Layers]

    def init(self, chains: Chains) -> list[Int[np.ndarray, "nodes chains"]]:
        return [np.zeros(bits.shape, np.int32) for bits in self.watched(chains.state)]

    def update(self, ones: list[Array], chains: Chains) -> list[Int[Array, "nodes chains"]]:
        return [
            old + bits.astype(old.dtype)
            for old, bits in zip(ones, self.watched(chains.state), strict=True)
        ]


def _layers(state: _Masked) -> Layers:
    return state.layers


def _nodes(kernel: Kernel, state: Any) -> Layers:
    return (kernel.bits(state),)


class Swept(NamedTuple):
    """Last states, the means of the moving nodes over each stretch, and which are allowed."""

    states: Int8[np.ndarray, "*chains nodes"]
    means: Float[np.ndarray, "*chains stretches moving"]
    allowed: Bool[np.ndarray, "*chains"]


class PinnedChains:
    """Chains of a machine with `Pins`. Nothing is planned before they run."""

    def __init__(self, pins: Pins) -> None:
        self.pins = pins
        # The sizes of the groups of nodes that move.
        self.sizes = [len(pins.open), *pins.dense.sizes[1:]] if pins.dense else [pins.n_nodes]
        self.sweep_cost = dense_sweep_cost(self.sizes) if pins.dense else pins.target.cost("gibbs")

    @cached_property
    def kernel(self) -> Kernel:
        if self.pins.dense:
            return MaskedGibbs.of(self.pins.dense, self.pins)
        return self.pins.target.bind(self.pins.target.local_kernel).kernel

    @cached_property
    def _placed(self) -> Kernel:
        return jax.device_put(self.kernel)

    def run(
        self,
        runner: Runner,
        seed: Seed,
        states: Int8[np.ndarray, "chains nodes"],
        missing: Mask,
        needed: int,
        unseen: int,
        stretches: Sequence[int],
    ) -> Swept:
        """So many `unseen` sweeps, and then the `stretches`. Only `needed` chains are billed."""
        pins, kernel, n_visible = self.pins, self._placed, missing.shape[1]
        bits = np.concatenate([states.T, pins.switches(states, missing).T])
        run = runner.start(
            Sweeping(kernel),
            Chains.of(self.kernel, bits),
            seed,
            _Ones(Partial(_layers) if pins.dense else Partial(_nodes, kernel)),
            cost=len(states) * self.sweep_cost,
            billed=needed * self.sweep_cost,
        )
        run.advance(unseen)
        means = np.empty((len(stretches), sum(self.sizes), len(states)), np.float32)
        for mean, sweeps in zip(means, stretches, strict=True):
            mean[:] = join_layers(run.observe(sweeps), self.sizes)
            mean /= sweeps
        bits, allowed = run.finish(Partial(chain_bits, kernel)), np.ones(len(states), bool)
        if not pins.dense:
            allowed = energies(pins.target.hbm, bits) < FORBIDDEN / 2
        last = np.array(bits[: pins.n_nodes].T)
        # Among forbidden states, a pin may have given way to another constraint.
        np.copyto(last[:, :n_visible], states[:, :n_visible], where=~missing)
        return Swept(last, means.transpose(2, 0, 1), allowed)

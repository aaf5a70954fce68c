"""A repeating circuit contracted in the direction of time, where the boundary is its state."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import pairwise

import numpy as np

from stoqjax.errors import NotConverged
from stoqjax.machines import HBM
from stoqjax.mps.boundary.layers import Operator
from stoqjax.mps.boundary.sweep import absorb, absorb_work
from stoqjax.mps.states import MPS
from stoqjax.mps.truncation import split
from stoqjax.quantum.circuit import Circuit, PositiveOperator
from stoqjax.runtime.runner import Runner

Layer = list[Operator]

_IDENTITY = np.eye(2)[None, :, :, None]
_MOST_BOND = 256
# The share of an operator's squared norm that may go, over the share of a state's.
_OPERATOR_CUTOFF = 1e-4
# Layers are fused up to the first bond, or the second if they are as many as far couplings make.
_FUSED_BONDS, _MANY_LAYERS = (4, 12), 16
# An operator is squared if that is used so many times, and the work ahead is so many squarings.
_LEAST_USES, _SQUARING = 8, 20
_SQUARED_BOND = 10


class Evolver:
    """Applies operators to states on the line `sites`. A bond discards at most `cutoff`."""

    def __init__(self, sites: np.ndarray, cutoff: float, runner: Runner) -> None:
        self.sites, self.cutoff, self.runner = sites, cutoff, runner
        self._places = np.argsort(sites)

    def plus(self) -> MPS:
        return MPS(self.sites, [np.full((1, 2, 1), 0.5**0.5)] * len(self.sites))

    def output(self, machine: HBM) -> MPS:
        """The amplitudes of a machine that `has_simple_units`."""
        n_visible, gates = machine.n_visible, []
        # By hidden node and its value, a diagonal operator on each site.
        units = np.zeros((machine.n_hidden, 2, n_visible, 2))
        for nodes, tables in machine.groups:
            for scope, table in zip(nodes.tolist(), np.asarray(tables, float), strict=True):
                if (unit := max(scope) - n_visible) < 0:
                    gates.append(PositiveOperator((), tuple(scope), table))
                elif len(scope) == 1:
                    units[unit, :, 0] += table[:, None]
                else:
                    pair = table.reshape(2, 2)
                    units[unit, :, min(scope)] += pair if scope[0] > scope[1] else pair.T
        layers = self.layers(gates)
        for energies in units[:, :, self.sites]:
            weights = np.exp(energies.min(axis=(0, 2), keepdims=True) - energies)
            layer = list(np.einsum("hns,hg,st->nhstg", weights, np.eye(2), np.eye(2)))
            layer[0] = layer[0].sum(axis=0, keepdims=True)
            layer[-1] = layer[-1].sum(axis=3, keepdims=True)
            layers.append(layer)
        return self.apply(layers, self.plus())

    def apply(self, layers: list[Layer], state: MPS) -> MPS:
        """The result is normalised and left-canonical."""
        for layer in layers:
            self.runner.reserve(work := layer_work([layer], state), "following the circuit's state")
            sites, _, share = absorb(list(state.tensors), layer, _MOST_BOND, self.cutoff)
            if not 1 - share**2 <= len(layer) * (2 * self.cutoff + 1e-14):
                raise NotConverged(f"the circuit's state needs a bond above {_MOST_BOND}")
            state = MPS(self.sites, [np.asarray(site) for site in sites])
            self.runner.spend(work)
        return state

    def layers(self, gates: Iterable[PositiveOperator]) -> list[Layer]:
        """Each gate joins the first layer that has room, after those that it must follow."""
        packs: list[Layer] = []
        last_flip, last_use = np.zeros((2, len(self.sites)), int)
        for gate in gates:
            # What hardly differs from a number is left out, such as the tail of a power law.
            if not gate.flipped and np.ptp(gate.energies) ** 2 <= self.cutoff * _OPERATOR_CUTOFF:
                continue
            first, tensors = self._strung(gate)
            used, flipped = list(gate.sites), list(gate.flipped)
            number = max([*last_flip[used], *last_use[flipped]])
            inner = slice(first + 1, first + len(tensors))
            while number < len(packs) and any(len(w) > 1 for w in packs[number][inner]):
                number += 1
            if number == len(packs):
                packs.append([_IDENTITY] * len(self.sites))
            for place, tensor in enumerate(tensors, first):
                product = np.einsum("aimb,cmod->aciobd", packs[number][place], tensor)
                packs[number][place] = product.reshape(len(tensor) * len(product), 2, 2, -1)
            last_use[used] = np.maximum(last_use[used], number)
            last_flip[flipped] = number
        fused, most = packs[:1], _FUSED_BONDS[len(packs) > _MANY_LAYERS]
        for pack in packs[1:]:
            both = self.fused(fused[-1], pack)
            fused[-1:] = [both] if max(map(len, both)) <= most else [fused[-1], pack]
        return fused

    def fused(self, first: Layer, second: Layer) -> Layer:
        """Their product, compressed as a state of sites with four values."""
        sites = [w.reshape(len(w), 4, -1) for w in first]
        acting = [np.kron(_IDENTITY, w) for w in second]
        found = absorb(list(sites), acting, _MOST_BOND, self.cutoff * _OPERATOR_CUTOFF)[0]
        return [np.asarray(w).reshape(len(w), 2, 2, -1) for w in found]

    def _strung(self, gate: PositiveOperator) -> tuple[int, list[Operator]]:
        """The first place of a gate, and its tensors from there to its last."""
        places, count = self._places[list(gate.sites)], len(gate.sites)
        order = np.argsort(places)
        matrix = np.asarray(replace(gate, energies=gate.energies - gate.energies.min()).matrix)
        axes = np.stack([count + order, order], axis=1).ravel()
        rest, tensors = matrix.reshape((2,) * 2 * count).transpose(axes).reshape(1, -1), []
        for place, following in pairwise(places[order]):
            left, values, right, _ = split(rest.reshape(4 * len(rest), -1), rest.size, 1e-30)
            bond, rest = len(values), np.asarray(values[:, None] * right)
            tensors.append(np.asarray(left).reshape(-1, 2, 2, bond))
            tensors += [np.eye(bond)[:, None, None] * _IDENTITY] * (following - place - 1)
        return int(places.min()), [*tensors, rest.reshape(-1, 2, 2, 1)]


def has_simple_units(machine: HBM) -> bool:
    """Whether each hidden node is joined only to single visible ones, as in an RBM."""
    for nodes in machine.topology.factors:
        hidden = (nodes >= machine.n_visible).sum(axis=1)
        if hidden.max() > (nodes.shape[1] <= 2):
            return False
    return True


def layer_work(layers: list[Layer], state: MPS) -> float:
    bonds = np.array([len(tensor) for tensor in state.tensors])
    return sum(absorb_work(bonds, np.array([len(w) for w in layer])) for layer in layers)


class Trajectory:
    """The states of `circuit(n_steps)` from several starts, for a rising number of steps."""

    def __init__(
        self, evolver: Evolver, circuit: Callable[[int], Circuit], starts: list[MPS]
    ) -> None:
        once, twice = circuit(1), circuit(2)
        differs = once.wiring.sequence != twice.wiring.sequence[: len(once)]
        head, gates = int(np.append(differs, True).argmax()), twice.operators
        repeated = head + len(twice) - len(once)
        self._evolver, self.n_steps = evolver, 1
        self._tail = evolver.layers(gates[repeated:])
        # Entry k takes 2**k steps.
        self._powers = [evolver.layers(gates[head:repeated])]
        first = evolver.layers(gates[:head])
        self._states = [evolver.apply(first, start) for start in starts]

    def states(self) -> list[MPS]:
        return [self._evolver.apply(self._tail, state) for state in self._states]

    def work(self, count: float) -> float:
        """That of so many more steps, after making the longer operators that would pay."""
        powers = self._powers
        while len(last := powers[-1]) == 1 and count > _LEAST_USES << len(powers):
            bonds = np.array([len(w) for w in last[0]])
            is_dear = _SQUARING * absorb_work(2 * bonds, bonds) > count * self._cheapest(count)[0]
            if is_dear or bonds.max() > _SQUARED_BOND:
                break
            powers.append([self._evolver.fused(last[0], last[0])])
        return count * self._cheapest(count)[0]

    def advance(self, count: int) -> None:
        self.n_steps += count
        while count:
            power = self._cheapest(count)[1]
            uses = min(count >> power, _LEAST_USES)
            self._states = [
                self._evolver.apply(self._powers[power] * uses, s) for s in self._states
            ]
            count -= uses << power

    def _cheapest(self, count: float) -> tuple[float, int]:
        """The least work for a step, and the power that has it, of those within `count` steps."""
        usable = self._powers[: max(int(count), 1).bit_length()]
        return min((self._work(layers) / 2**power, power) for power, layers in enumerate(usable))

    def _work(self, layers: list[Layer]) -> float:
        return sum(layer_work(layers, state) for state in self._states)

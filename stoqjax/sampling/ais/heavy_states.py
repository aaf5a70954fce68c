"""Heavy states that annealing has come upon, summed exactly.

With large weights, most of Z can sit on a few states that annealing rarely ends in. Their exact
sum, plus an estimate from the runs that end elsewhere, is still unbiased and far less noisy.
"""

import heapq
import math
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from stoqjax.machines import DBM
from stoqjax.sampling.ais.annealing import summed_parity
from stoqjax.sampling.energies import energies
from stoqjax.sampling.targets import Target

_WEIGHED_AT_ONCE = 512
_MAX_STATES = 1 << 20
# The search stops once the states with unseen neighbours hold this share of the sum.
_CLOSED = 1e-3
# States this much lighter than Z are too many to collect.
_LIGHTEST = 1e-5


class Known(NamedTuple):
    """States and their sum. The edge, those with unseen neighbours, stands for what lies beyond."""

    keys: frozenset[bytes] = frozenset()
    log_sum: float = -math.inf
    log_edge: float = -math.inf

    def lacks(self, keys: list[bytes]) -> np.ndarray:
        return np.array([key not in self.keys for key in keys], bool)


class HeavyStates:
    """States of the free nodes that are not summed out, with their log-weights."""

    def __init__(self, target: Target, layers: DBM | None) -> None:
        self.target, self.layers = target, layers
        self.nodes = np.delete(np.arange(target.n_nodes), target.clamped)
        # The cost of weighing one state on the host, in node updates.
        self.cost = 2000 + 10.0 * target.hbm.topology.n_factors
        if self.layers:
            sizes = self.layers.sizes
            parities = np.repeat(np.arange(len(sizes)) % 2, sizes)
            self.nodes = np.flatnonzero(parities != summed_parity(sizes))
            self.cost = 2000 + 20.0 * target.n_nodes + 0.1 * target.hbm.topology.n_factors
        self.weights: dict[bytes, float] = {}
        self._unexpanded: list[tuple[float, bytes]] = []

    def keys(self, bits: np.ndarray) -> list[bytes]:
        return _keys(bits[self.nodes].T)

    def known(self) -> Known:
        return Known(frozenset(self.weights), *self._sums())

    def _sums(self) -> tuple[float, float]:
        parts = list(self.weights.values()), [-negated for negated, _ in self._unexpanded]
        total, edge = (float(np.logaddexp.reduce(logs, initial=-np.inf)) for logs in parts)
        return total, edge

    def grow(self, seeds: np.ndarray, log_z: float, allowance: float) -> float:
        """Add states (nodes, count), then neighbours of the heaviest. Returns the work done."""
        before = len(self.weights)
        self._add(self.keys(seeds))
        most = min(before + allowance / self.cost, _MAX_STATES) - len(self.nodes)
        flips = np.eye(len(self.nodes) if len(self.weights) < most else 0, dtype=np.uint8)
        while self._unexpanded and len(self.weights) < most and len(self.nodes):
            total, edge = self._sums()
            is_light = max(self.weights.values()) < log_z + math.log(_LIGHTEST)
            if is_light or edge <= total + math.log(_CLOSED):
                break
            room = (most - len(self.weights)) // len(self.nodes)
            count = min(1 + len(self.weights) // 32, 1 + room, len(self._unexpanded))
            heaviest = [heapq.heappop(self._unexpanded)[1] for _ in range(int(count))]
            neighbours = self._states(heaviest)[:, None] ^ flips
            self._add(_keys(neighbours.reshape(-1, len(self.nodes))))
        return (len(self.weights) - before) * self.cost

    def _states(self, keys: list[bytes]) -> np.ndarray:
        packed = np.frombuffer(b"".join(keys), np.uint8).reshape(len(keys), -1)
        return np.unpackbits(packed, axis=1, count=len(self.nodes))

    def _add(self, keys: list[bytes]) -> None:
        new = [key for key in dict.fromkeys(keys) if key not in self.weights]
        for start in range(0, len(new), _WEIGHED_AT_ONCE):
            part = new[start : start + _WEIGHED_AT_ONCE]
            bits = self.target.with_clamps(np.zeros((self.target.n_nodes, len(part)), np.int8))
            bits[self.nodes] = self._states(part).T
            for key, weight in zip(part, self.log_weights(bits).tolist(), strict=True):
                self.weights[key] = weight
                heapq.heappush(self._unexpanded, (-weight, key))

    def log_weights(self, bits: np.ndarray) -> np.ndarray:
        """Of states (nodes, count), whatever they hold in the layers that are summed out."""
        if not self.layers:
            return -energies(self.target.hbm, bits)
        sizes, weights = self.layers.sizes, [np.asarray(w, float) for w in self.layers.weights]
        layers = np.split(bits.astype(float), list(accumulate(sizes[:-1])))
        total = -float(self.layers.offset)
        for layer, bias in enumerate(np.asarray(bias, float) for bias in self.layers.biases):
            if layer % 2 == summed_parity(sizes):
                fields = bias[:, None] + (weights[layer - 1].T @ layers[layer - 1] if layer else 0)
                if layer < len(weights):
                    fields = fields + weights[layer] @ layers[layer + 1]
                total += (np.maximum(fields, 0) + np.log1p(np.exp(-np.abs(fields)))).sum(axis=0)
            else:
                total += bias @ layers[layer]
        return np.asarray(total)


def _keys(states: np.ndarray) -> list[bytes]:
    return [row.tobytes() for row in np.packbits(states, axis=1)]

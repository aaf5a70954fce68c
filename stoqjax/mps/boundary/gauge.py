"""The weights of a stack, balanced so that a boundary's norm measures what matters.

Truncation keeps what is large on one side of a cut, but Z needs what is large on both. So each
node's belief, from a few rounds of belief propagation, is split evenly between its two sides.
The result does not depend on which tables a machine keeps its fields in.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from stoqjax.arrays import bit_table
from stoqjax.machines import HBM
from stoqjax.mps.boundary.layers import Operator, Stack

# Further rounds would freeze a cold glass into one state, and unbalance all others.
_ROUNDS = 3
# The strongest message, in log-odds. Constraints would send infinite ones.
_STRONGEST = 40.0


class Network(NamedTuple):
    """Z is `exp(log_scale)` times the product of the layers."""

    stack: Stack
    weights: Float[np.ndarray, "columns states"]
    log_scale: float

    def operators(self, layer: int) -> list[Operator]:
        return self.stack.operators(self.weights, layer)


def weigh(stack: Stack, hbm: HBM) -> Network:
    own, groups = np.zeros((hbm.n_nodes + 1, 2)), []  # The last row serves for no node.
    for nodes, tables in hbm.groups:
        if nodes.shape[1] == 1:
            np.add.at(own, nodes[:, 0], np.asarray(tables, float))
        else:
            groups.append((nodes, np.asarray(tables, float)))
    states = np.arange(stack.following.shape[1])
    entering, leaving = states >> 1 & 1, states & 1
    energies = np.zeros(stack.following.shape)
    listed = zip(groups, _messages(own, groups), stack.homes, stack.entries, strict=True)
    for (nodes, tables), messages, homes, entries in listed:
        own[:, 1] -= np.bincount(nodes.ravel(), messages.ravel(), len(own))
        tables = tables + messages @ bit_table(nodes.shape[1]).T.astype(float)
        np.add.at(energies, homes, np.take_along_axis(tables, entries, axis=1))
    passes = (stack.entering == stack.leaving)[:, None]
    halves = own[stack.entering][:, entering] / 2 + own[stack.leaving][:, leaving] / 2
    energies += np.where(passes, np.where(entering == leaving, 0, np.inf), halves)
    unused = (states >> 2 >= stack.bonds[:-1, None]) | (entering > stack.entering[:, None] + 1)
    energies[unused | (leaving > stack.leaving[:, None] + 1)] = np.inf
    lowest = energies.min(axis=1, keepdims=True)
    lowest[np.isinf(lowest)] = 0
    return Network(stack, np.exp(lowest - energies), -float(lowest.sum()) - float(hbm.offset))


def _messages(own: np.ndarray, groups: list[tuple[np.ndarray, np.ndarray]]) -> list[np.ndarray]:
    """The log-odds that each factor sends to each of its nodes. Any values leave Z as it is."""

    def summed(parts: list[np.ndarray]) -> np.ndarray:
        pairs = zip(groups, parts, strict=True)
        return sum((np.bincount(n.ravel(), p.ravel(), len(own)) for (n, _), p in pairs), 0 * fields)

    finite = np.minimum(own, 1e300)
    fields, linear, rests = finite[:, 0] - finite[:, 1], [], []
    for nodes, tables in groups:
        bits = bit_table(nodes.shape[1]).astype(float)
        highest = np.where(np.isinf(tables), tables.min(axis=1, keepdims=True), tables).max(axis=1)
        capped = np.nan_to_num(np.minimum(tables, highest[:, None]), posinf=0)
        linear.append(capped @ (1 - 2 * bits) * (2 / len(bits)))
        rests.append(np.minimum(tables + linear[-1] @ bits.T, 1e300).T)
    fields = fields + summed(linear)
    messages = [0 * part for part in linear]
    for _ in range(_ROUNDS):
        beliefs = fields + summed(messages)
        for (nodes, _), rest, old in zip(groups, rests, messages, strict=True):
            bits = bit_table(nodes.shape[1]).astype(float)
            cavities = np.clip(beliefs[nodes] - old, -_STRONGEST, _STRONGEST).T
            logs = bits @ cavities - rest
            weights = np.exp(logs - logs.max(axis=0)) + 1e-300
            new = np.log(bits.T @ weights) - np.log((1 - bits.T) @ weights) - cavities
            old += (np.clip(new.T, -_STRONGEST, _STRONGEST) - old) / 2
    return [part + message for part, message in zip(linear, messages, strict=True)]

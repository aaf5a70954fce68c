"""States drawn back through a sweep's boundaries, each with its exact probability.

Given the nodes that leave a layer, those that enter it are drawn one by one from the layer times
the boundary before it. Truncation changes the probabilities, but they stay known.
"""

import numpy as np
from jaxtyping import Float, Int8

from stoqjax.arrays import Array, namespace
from stoqjax.mps.boundary.gauge import Network
from stoqjax.mps.boundary.layers import NO_NODE, Stack
from stoqjax.mps.boundary.steps import Site, Step, aligned
from stoqjax.mps.boundary.sweep import Sweep, full_bonds

# Every state can be drawn, even where truncation has left it no weight.
_LEAST_CHANCE, _TINY = 1e-13, 1e-300
# In node updates: a column's overhead, and for each state a bond's entry and a multiply-add.
_COLUMN_WORK, _ENTRY_WORK, _PRODUCT_WORK = 60_000, 5.0, 0.06
_MOST_ENTRIES = 1 << 24


def batch_size(stack: Stack, bond: int) -> int:
    """The states that one pass should draw."""
    entries = int(np.diff(stack.starts).max() * stack.bonds.max()) * bond
    return int(np.clip(_MOST_ENTRIES // entries, 64, 2048))


def draw_work(stack: Stack, bond: int, count: int) -> float:
    bonds = full_bonds(stack, bond)
    each = np.sum((bonds * stack.bonds[1:] + 4) * (_ENTRY_WORK + 4 * _PRODUCT_WORK * bonds))
    return float(count * each + -(-count // batch_size(stack, bond)) * _COLUMN_WORK * len(bonds))


def draw(
    network: Network,
    swept: Sweep,
    rng: np.random.Generator,
    count: int,
    given: Int8[np.ndarray, "nodes given"],
) -> tuple[Int8[np.ndarray, "nodes states"], Float[np.ndarray, " states"]]:
    """The `given` states and `count` new ones, with the log-probability of drawing each.

    `swept` ran forwards and kept every cut.
    """
    stack, n_given = network.stack, given.shape[1]
    bits = np.zeros((len(given) + 1, n_given + count), bool)  # The last row serves for no node.
    bits[:-1, :n_given] = given
    log_chances, ones = np.zeros(bits.shape[1]), np.ones((1, bits.shape[1]))
    close, choose = _close.at(swept.bond), _choose.at(swept.bond)
    for layer in range(stack.n_layers - 1, 0, -1):
        operators, at = network.operators(layer), stack.columns(layer)
        sites = aligned(swept.cuts[layer].sites, operators)
        entering, leaving = stack.entering[at], stack.leaving[at]
        columns, rights = list(zip(sites, operators, bits[leaving], strict=True)), [ones]
        for column in columns[:0:-1]:
            rights.append(close(*column, rights[-1]))
        # A bit that is known already gets a threshold that no chance can cross.
        is_drawn = (entering != NO_NODE) & (entering != leaving)
        thresholds = np.where(bits[entering], -1.0, 2.0)
        thresholds[is_drawn, n_given:] = rng.random((is_drawn.sum(), count))
        left, chosen, chances = ones, [], []
        for column, threshold in zip(columns, thresholds, strict=True):
            left, bit, chance = choose(*column, left, rights.pop(), threshold)
            chosen.append(bit)
            chances.append(chance)
        bits[entering] = chosen
        log_chances += np.log(np.array(chances)[is_drawn]).sum(axis=0)
    return bits[:-1].view(np.int8), log_chances


def _selected(options: Array, bits: Array) -> Array:
    """From options (1 or 2, bond, states), the one that each state's bit names."""
    return options[0] if len(options) == 1 else namespace(options).where(bits[None], *options[::-1])


def _scaled(vectors: Array) -> Array:
    return vectors / (namespace(vectors).abs(vectors).sum(axis=0, keepdims=True) + _TINY)


def _closed(site: Site, operator: Array, leaving: Array, right: Array) -> Array:
    """The sum over this column's entering node and all further right."""
    left, _, n_leaving, _ = operator.shape
    product = namespace(right).einsum("aiob,lir->oalbr", operator, site)
    options = product.reshape(-1, len(right)) @ right
    return _scaled(_selected(options.reshape(n_leaving, left * len(site), -1), leaving))


def _chosen(
    site: Site, operator: Array, leaving: Array, left: Array, right: Array, threshold: Array
) -> tuple[Array, Array, Array]:
    xp, (_, n_entering, n_leaving, _) = namespace(left), operator.shape
    product = xp.einsum("aiob,lir->oibral", operator, site).reshape(-1, len(left))
    options = _selected((product @ left).reshape(n_leaving, -1, len(leaving)), leaving)
    options = options.reshape(n_entering, len(right), -1)
    weights = abs(xp.einsum("ibn,bn->in", options, right)) + _TINY
    chances = xp.maximum(weights / weights.sum(axis=0, keepdims=True), _LEAST_CHANCE)
    chances = chances / chances.sum(axis=0, keepdims=True)
    bit = threshold < chances[-1]
    return _scaled(_selected(options, bit)), bit, xp.where(bit, chances[-1], chances[0])


_close, _choose = Step(_closed), Step(_chosen)

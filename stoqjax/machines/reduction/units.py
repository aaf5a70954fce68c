"""Hidden units that stand for a table of energies (Lemma 5), for many tables at once."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from stoqjax.arrays import bit_table
from stoqjax.machines.tables import walsh

MAX_EXACT_ARITY = 10

# Coefficients below this share of a table's size are rounding, and get no unit.
_NEGLIGIBLE = 1e-13
_NEWTON_STEPS = 3


class Units(NamedTuple):
    """Unit u multiplies table `owners[u]` by `1 + exp(biases[u] + weights[u].x)`.

    `rest` holds, for each table, the energies that are left once its units are taken out, and
    `slack` bounds the range of the error in the logarithm of its weight.
    """

    owners: np.ndarray
    weights: np.ndarray
    biases: np.ndarray
    rest: np.ndarray
    slack: np.ndarray

    def largest_weights(self) -> np.ndarray:
        """For each table, counting the units that the couplings of its rest will need."""
        is_pair = np.bitwise_count(np.arange(self.rest.shape[1])) == 2
        largest = 4 * _solve(2, np.abs(walsh(self.rest)[:, is_pair]).max(axis=1))[0]
        np.maximum.at(largest, self.owners, np.abs(self.weights).max(axis=1))
        return largest


def sharpness(tables: np.ndarray, slack: float | np.ndarray) -> np.ndarray:
    """Lemma 5's `a`, the least for which all units together leak at most `slack` into a state."""
    arity = tables.shape[1].bit_length() - 1
    log_share = np.log(slack) - _log_expm1(np.maximum(np.ptp(tables, axis=1), slack))
    # Below this, (1 + x)**(1/k) - 1 is x/k to rounding, and x may underflow.
    floored = np.maximum(log_share, -40)
    return -2 * (_log_expm1(np.log1p(np.exp(floored)) / arity) + log_share - floored)


def sharp_units(tables: np.ndarray, slack: float) -> Units:
    """The paper's construction: one unit for each state, which lifts that state alone."""
    highest = tables.max(axis=1, keepdims=True)
    owners, states = np.nonzero(tables < highest)
    bits = bit_table(tables.shape[1].bit_length() - 1)[states]
    # Part of the slack is left for the rounding of large weights and biases.
    rounding = np.finfo(float).eps * sharpness(tables, slack / 10) * bits.shape[1] / 2
    leak = np.maximum(slack - rounding, slack / 10)
    a = sharpness(tables, leak)
    weights = a[owners, None] * (bits - 0.5)
    biases = _log_expm1((highest - tables)[owners, states]) - (weights * bits).sum(axis=1)
    return Units(owners, weights, biases, highest + 0 * tables, leak + rounding)


def exact_units(tables: np.ndarray, lowest_degree: int) -> Units:
    """One unit `cosh(b + w sum +-s)` for each product of `lowest_degree` spins or more.

    Each cancels its own product and adds lower ones, so the highest degrees go first.
    """
    arity = tables.shape[1].bit_length() - 1
    bits = bit_table(arity)
    degrees, spins = bits.sum(axis=1), 2.0 * bits - 1
    floor = _NEGLIGIBLE * np.maximum(np.abs(tables).max(axis=1, keepdims=True), 1)
    rest, slack = tables.copy(), np.zeros(len(tables))
    found = [(np.zeros(0, int), np.zeros((0, arity)), np.zeros(0))]
    for degree in range(arity, lowest_degree - 1, -1):
        products = np.flatnonzero(degrees == degree)
        wanted = -walsh(rest)[:, products]
        for product, coefficients in zip(products, wanted.T, strict=True):
            owners = np.flatnonzero(np.abs(coefficients) > floor[:, 0])
            w, sign = _solve(degree, np.abs(coefficients[owners]))
            couplings = np.outer(w, bits[product])
            couplings[:, bits[product].argmax()] *= sign * np.sign(coefficients[owners])
            shifts = w * (degree % 2)
            # 2 cosh(z) is exp(-z) (1 + exp(2z)), and exp(-z) joins the linear part of the rest.
            rest[owners] += np.logaddexp(0, 2 * (couplings @ spins.T + shifts[:, None]))
            found.append((owners, 4 * couplings, 2 * (shifts - couplings.sum(axis=1))))
    if arity >= lowest_degree:
        slack = 2 * np.abs(walsh(rest)[:, degrees >= lowest_degree]).sum(axis=1)
    owners, weights, biases = map(np.concatenate, zip(*found, strict=True))
    return Units(owners, weights, biases, rest, slack)


def _solve(degree: int, sizes: np.ndarray) -> tuple[np.ndarray, int]:
    """The w whose unit has a top coefficient of these sizes, and the sign that it then has."""
    if degree == 2:  # cosh 2w = exp(2 |K|)
        return sizes + np.log1p(np.sqrt(-np.expm1(-4 * sizes))) / 2, 1
    # An odd unit is the next even one with a spin fixed, which keeps the top coefficient.
    even = degree + degree % 2
    w = np.exp(np.interp(np.log(sizes), *_inverse_table(even)))
    for _ in range(_NEWTON_STEPS):
        value, slope = _top_coefficient(even, w)
        w = w - (value - sizes) / slope
    return w, 1 if even % 4 else -1


def _top_coefficient(even: int, w: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The size of the top coefficient of `log cosh(w sum s)`, and its derivative."""
    value, slope = np.zeros((2, len(w)))
    for down in range(even // 2):
        total = even - 2 * down
        share = (-1) ** (down + even // 2 + 1) * math.comb(even, down) / 2 ** (even - 1)
        value += share * (total * w + np.log1p(np.expm1(-2 * total * w) / 2))
        slope += share * total * np.tanh(total * w)
    return value, slope


@lru_cache
def _inverse_table(even: int) -> tuple[np.ndarray, np.ndarray]:
    w = np.geomspace(1e-4, 1e3, 1000)
    sizes = _top_coefficient(even, w)[0]
    clear = sizes > _NEGLIGIBLE / 10
    return np.log(sizes[clear]), np.log(w[clear])


def _log_expm1(values: np.ndarray) -> np.ndarray:
    return values + np.log(-np.expm1(-values))

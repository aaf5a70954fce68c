"""Observables that a matrix product state gives by contraction, without samples."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from stoqjax.mps import expectations
from stoqjax.mps.dmrg.goals import Reading
from stoqjax.mps.model import Model
from stoqjax.mps.states import MPS
from stoqjax.mps.strings import PAULI, expand
from stoqjax.mps.symmetries import PARITY
from stoqjax.quantum.observables import Operators, Order, Tolerance
from stoqjax.quantum.properties import Renyi

# Without a tolerance, the error allowed as a share of the value or of the spread.
_DEFAULT_SHARE = 0.005

# How to read it, its spread, and whether it is neutral.
_Parts = tuple[Callable[[MPS], np.ndarray], float, bool]


def of(observable: Operators | Order | Renyi, model: Model, tolerance: Tolerance | None) -> Reading:
    if isinstance(observable, Order):
        read, spread, is_neutral = _order(observable, model)
    elif isinstance(observable, Renyi):
        read, spread, is_neutral = partial(_renyi, observable.sites), 1.0, False
    else:
        read, spread, is_neutral = _operators(observable, model)
    spread = spread or 1.0

    def allowed(values: np.ndarray) -> float:
        if tolerance is None:
            return _DEFAULT_SHARE * max(np.abs(values).max(), spread)
        return tolerance.at(values)

    return Reading(read, allowed, spread, is_neutral)


def _renyi(sites: tuple[int, ...], state: MPS) -> np.ndarray:
    return np.array([abs(math.log(expectations.purity(state, sites)))])


def _order(order: Order, model: Model) -> _Parts:
    weights = order.rows / model.n_sites

    def read(state: MPS) -> np.ndarray:
        return np.array([expectations.moment(state, row, order.power) for row in weights])

    return read, float(np.linalg.norm(weights, axis=1).max()) ** order.power, True


def _operators(array: Operators, model: Model) -> _Parts:
    places, size = model.order.places, math.prod(array.shape)
    terms = expand([(p.entries, places[p.sites], p.matrices) for p in array.summands], PAULI)
    entries = np.array([entry for entry, _ in terms], int)
    strings, coefficients = [string for _, string in terms], np.array(list(terms.values()))
    last = model.n_sites - 1

    def read(state: MPS) -> np.ndarray:
        own = strings
        if state.sites[0] != model.order.sites[0]:
            own = [tuple((last - place, letter) for place, letter in s[::-1]) for s in strings]
        means = expectations.string_means(state, own)
        return np.bincount(entries, coefficients * [means[string] for string in own], size)

    squares = np.bincount(entries, coefficients**2 * [bool(string) for string in strings], size)
    return read, math.sqrt(squares.max()), not any(map(PARITY.shift, strings))

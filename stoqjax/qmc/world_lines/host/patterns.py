"""A low state of the diagonal terms, by simulated annealing, for chains to begin and end in."""

import numpy as np
from jaxtyping import Float, Int8

from stoqjax.qmc.world_lines.factors import Factors, Rows
from stoqjax.qmc.world_lines.host.paths import exponential, value_of
from stoqjax.qmc.world_lines.model import Model
from stoqjax.runtime.sequential import Counter, compiled, counters, in_place, uniform

_RESTARTS = 16
_TERM_VISITS = 2e7


def low_pattern(model: Model, rng: np.random.Generator) -> Int8[np.ndarray, " sites"]:
    terms = Factors.of([*model.diagonal, (np.zeros((1, 1), int), np.zeros((1, 2)))])
    terms_of = Rows.of(terms.nodes.matrix(model.n_sites).T)
    sweeps = int(np.clip(_TERM_VISITS / (_RESTARTS * len(terms_of.items)), 16, 400))
    scale = np.median(np.sqrt(terms_of.matrix(len(terms.highest)) @ terms.highest**2))
    temperatures = (max(scale, terms.highest.mean()) or 1.0) * np.geomspace(1, 0.01, sweeps)
    states = rng.integers(0, 2, (_RESTARTS, model.n_sites), np.int8)
    if model.ones is not None:
        states = rng.permuted(0 * states + (np.arange(model.n_sites) < model.ones)[None], axis=1)
    generator = counters(rng, 1)[0]
    settings = generator, terms, terms_of, temperatures, model.ones is not None
    energies = [_anneal(*settings, bits) for bits in states]
    return states[np.argmin(energies)]


@compiled
def _anneal(
    rng: Counter,
    terms: Factors,
    terms_of: Rows,
    temperatures: Float[np.ndarray, " sweeps"],
    keeps_ones: bool,
    bits: Int8[np.ndarray, " sites"],
) -> float:
    for temperature in temperatures:
        for site in range(len(bits)):
            other = int(uniform(rng) * len(bits))
            if keeps_ones and bits[other] == bits[site]:
                continue
            gain = fall(terms, terms_of, site, bits)
            gain += fall(terms, terms_of, other, bits) if keeps_ones else 0.0
            if gain + temperature * exponential(rng) < 0:
                bits[site] ^= 1
                bits[other] ^= keeps_ones
    energy = 0.0
    for term in range(len(terms.highest)):
        energy += value_of(terms, term, bits)
    return energy


@in_place
def fall(terms: Factors, terms_of: Rows, site: int, bits: Int8[np.ndarray, " sites"]) -> float:
    """Flip the site, and return the fall in energy."""
    gain = 0.0
    for sign in (1, -1):
        for item in range(terms_of.starts[site], terms_of.starts[site + 1]):
            gain += sign * value_of(terms, terms_of.items[item], bits)
        bits[site] ^= sign > 0
    return gain

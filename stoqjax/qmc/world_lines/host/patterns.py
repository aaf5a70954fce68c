"""A low state of the diagonal terms, by simulated annealing, for chains to begin and end in."""

import numpy as np
from jaxtyping import Float, Int8

from stoqjax.qmc.world_lines.factors import Factors, Rows
from stoqjax.qmc.world_lines.host.paths import exponential, value_of
from stoqjax.qmc.world_lines.model import Model
from stoqjax.runtime.sequential import Counter, compiled, counters

_RESTARTS = 16
_TERM_VISITS = 2e7


def low_pattern(model: Model, rng: np.random.Generator) -> Int8[np.ndarray, " sites"]:
    terms = Factors.of(model.diagonal)
    terms_of = Rows.of(terms.nodes.matrix(model.n_sites).T)
    sweeps = int(np.clip(_TERM_VISITS / (_RESTARTS * len(terms_of.items)), 16, 400))
    scale = np.median(np.sqrt(terms_of.matrix(len(terms.highest)) @ terms.highest**2))
    temperatures = max(scale, terms.highest.mean()) * np.geomspace(1, 0.01, sweeps)
    states = rng.integers(0, 2, (_RESTARTS, model.n_sites), np.int8)
    generator = counters(rng, 1)[0]
    energies = [_anneal(generator, terms, terms_of, temperatures, bits) for bits in states]
    return states[np.argmin(energies)]


@compiled
def _anneal(
    rng: Counter,
    terms: Factors,
    terms_of: Rows,
    temperatures: Float[np.ndarray, " sweeps"],
    bits: Int8[np.ndarray, " sites"],
) -> float:
    for temperature in temperatures:
        for site in range(len(bits)):
            gain = 0.0
            for sign in (1, -1):
                for item in range(terms_of.starts[site], terms_of.starts[site + 1]):
                    gain += sign * value_of(terms, terms_of.items[item], bits)
                bits[site] ^= 1
            bits[site] ^= gain + temperature * exponential(rng) > 0
    energy = 0.0
    for term in range(len(terms.highest)):
        energy += value_of(terms, term, bits)
    return energy

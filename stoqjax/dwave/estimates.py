"""Single questions about recorded reads, which take the same forms as in `compare`."""

import math
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np

from stoqjax.arrays import Array
from stoqjax.dwave.bqm import spin_model
from stoqjax.dwave.keys import rng_of
from stoqjax.dwave.statistics import temperature
from stoqjax.dwave.statistics.correlation import untangled
from stoqjax.dwave.statistics.reads import as_reads
from stoqjax.dwave.statistics.reference import Reference
from stoqjax.dwave.statistics.retrofit import best_weights
from stoqjax.dwave.statistics.unread import Unread
from stoqjax.errors import InvalidInput, NotConverged, TooLarge
from stoqjax.machines import Ising, Machine
from stoqjax.stats import Estimate

METHODS = "likelihood", "pseudo-likelihood", "distance"
MAX_NODES_FOR_ALL_PAIRS = 1000


def effective_beta(
    key: Array, machine: Machine, reads: Any, method: str = "likelihood"
) -> Estimate:
    """The inverse temperature of reads, relative to the machine's own.

    "pseudo-likelihood" looks at single flips only, and is quick at any size. "distance" minimises
    the total variation, and needs a machine that can be contracted. Both need the hidden nodes.
    """
    if method not in METHODS:
        raise InvalidInput(f"method must be one of {METHODS}, not {method!r}")
    ising, rng = spin_model(machine), rng_of(key, 1)
    timed = as_reads(ising, reads, rng, needs_hidden=method != "likelihood")
    bits = untangled(ising, timed).bits
    reference = Reference(ising, len(bits), rng)
    if bits.shape[1] < ising.n_nodes:
        return temperature.by_marginal_likelihood(reference, Unread(ising, bits))
    pseudo = temperature.by_pseudo_likelihood(ising, bits)
    if method == "pseudo-likelihood":
        return pseudo
    if method == "distance" and not reference.is_exact:
        raise TooLarge("the least distance needs exact probabilities; use method='likelihood'")
    if (fitted := temperature.by_likelihood(reference, bits, pseudo.value)) is None:
        raise NotConverged(
            "no chains mixed at the temperature of the reads; use method='pseudo-likelihood'",
            pseudo,
        )
    if method == "distance" and math.isfinite(fitted[0].error):
        return temperature.by_distance(reference, bits, fitted[0])
    return fitted[0]


def fit_ising(machine: Machine, reads: Any, *, all_pairs: bool = False) -> Ising:
    """The Ising model that best explains the reads, by pseudo-likelihood.

    It has the machine's nodes, labels and edges, each sorted and listed once. With `all_pairs` it
    couples every pair, which shows couplings that the device added.
    """
    ising = spin_model(machine)
    if all_pairs and ising.n_nodes > MAX_NODES_FOR_ALL_PAIRS:
        raise TooLarge(f"all_pairs is limited to {MAX_NODES_FOR_ALL_PAIRS:,} nodes")
    bits = as_reads(ising, reads, np.random.default_rng(0)).bits
    if all_pairs:
        pairs = np.array(list(combinations(range(ising.n_nodes), 2)), np.int32).reshape(-1, 2)
        ising = replace(ising, topology=replace(ising.topology, factors=(pairs,)))
    return best_weights(ising, bits)

"""The seam between kets and bras, and the heat bath that crosses one site at a time.

Let `P[m]` be the mean purity of the region's subsets of m sites. Whenever a site is redrawn while m
others are crossed, its two weights are tallied, and the tallies' ratio tends to `P[m + 1] / P[m]`.
That lies between 1/2 and 2 and each tally is bounded, so no estimate has a heavy tail.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Int8

from stoqjax.qmc.world_lines.factors import Rows
from stoqjax.qmc.world_lines.host.paths import Path, flip
from stoqjax.runtime.sequential import Counter, in_place, inner, uniform


class Seam(NamedTuple):
    """Replica r of a site is the node `site + r * n_sites` in the kets, which end at time 1.

    Its bra begins at time 0 and lies `to_bras` nodes on. At a temperature, that is the same node.
    The `held` pairs of hidden nodes only flip together.
    """

    n_sites: int
    to_bras: int
    region: Int[np.ndarray, " region"]
    is_inside: Bool[np.ndarray, " sites"]
    held: Int[np.ndarray, "pairs 2"]


class Gluing(NamedTuple):
    """A crossed site has the weight `chance`, and a straight one of the region `1 - chance`.

    The last entry of `crossed` is the sum of the others. `tallies` has a straight and a crossed
    one for each number of others.
    """

    chance: float
    crossed: Int[np.ndarray, " sites+1"]
    tallies: Float[np.ndarray, " tallies"]


@in_place
def bra_of(seam: Seam, site: int, replica: int, is_crossed: int) -> int:
    """The node on which this replica's ket goes on."""
    return site + seam.to_bras + seam.n_sites * (replica ^ is_crossed)


@inner
def last_bits_of(path: Path, sites: Rows) -> Int8[np.ndarray, " nodes"]:
    bits = path.bits.copy()
    for group in path.groups:
        flip(bits, sites, group)
    return bits


@in_place
def reglue(rng: Counter, gluing: Gluing, site: int, straight: float, crossed: float) -> int:
    """Redraw a site whose lines have these weights. Return whether it is now crossed."""
    others = gluing.crossed[-1] - gluing.crossed[site]
    scale = 1 / (straight + gluing.chance * (crossed - straight))
    gluing.tallies[2 * others] += scale * straight
    gluing.tallies[2 * others + 1] += scale * crossed
    is_crossed = 1 * (not straight or uniform(rng) < gluing.chance * scale * crossed)
    gluing.crossed[site], gluing.crossed[-1] = is_crossed, others + is_crossed
    return is_crossed


@in_place
def glue(
    rng: Counter,
    seam: Seam,
    gluing: Gluing,
    first_bits: Int8[np.ndarray, " nodes"],
    last_bits: Int8[np.ndarray, " nodes"],
) -> None:
    """Draw the crossed sites afresh from the bits at the seam, without a tally."""
    gluing.crossed[-1] = 0
    for site in seam.region:
        if last_bits[site] == last_bits[site + seam.n_sites]:
            gluing.crossed[site] = uniform(rng) < gluing.chance
        else:
            gluing.crossed[site] = last_bits[site] != first_bits[site + seam.to_bras]
        gluing.crossed[-1] += gluing.crossed[site]

"""The line move of glued replicas: a group's copies are cut at once, and meet at the seam."""

from typing import NamedTuple, cast

import numpy as np
from jaxtyping import Float, Int, Int8

from stoqjax.qmc.world_lines.host.kinks import Kinks, by_group, by_time
from stoqjax.qmc.world_lines.host.lines import Pieces, cycle, redraw, room_for_pieces, weigh
from stoqjax.qmc.world_lines.host.neighbourhoods import Neighbourhoods
from stoqjax.qmc.world_lines.host.paths import Path, flip
from stoqjax.qmc.world_lines.host.readings import Setting
from stoqjax.qmc.world_lines.replicas.seams import Gluing, Seam, last_bits_of, reglue
from stoqjax.runtime.sequential import Counter, in_place, inner, uniform

# Not a literal, for which `redraw` would be compiled again.
_OPEN = cast(bool, np.False_)


class Lines(NamedTuple):
    """A row of `twins` holds the copies of a group. `hidden` are the groups of the ends' nodes.

    A window's far ends are `pinned`.
    """

    tables: Neighbourhoods
    twins: Int[np.ndarray, "groups copies"]
    hidden: Int[np.ndarray, " hidden"]
    is_pinned: bool


class _Work(NamedTuple):
    """For each copy of one group, and for each way to redraw its pieces at the seam."""

    pieces: tuple[Pieces, Pieces, Pieces, Pieces]
    n_cuts: Int[np.ndarray, " copies"]
    weights: Float[np.ndarray, " ways"]
    last_bits: Int8[np.ndarray, " nodes"]


@inner
def glued_line_moves(
    rng: Counter,
    path: Path,
    time: float,
    lines: Lines,
    setting: Setting,
    seam: Seam,
    gluing: Gluing,
) -> Path:
    tables, last_bits = lines.tables, last_bits_of(path, setting.sites)
    kinks = by_group(path, tables, time)
    pieces = (
        room_for_pieces(kinks, tables),
        room_for_pieces(kinks, tables),
        room_for_pieces(kinks, tables),
        room_for_pieces(kinks, tables),
    )
    work = _Work(pieces, np.empty(4, np.int64), np.empty(8), last_bits)
    _move_all(rng, kinks, time, lines, setting, seam, gluing, work)
    return by_time(kinks)


@in_place
def _move_all(
    rng: Counter,
    kinks: Kinks,
    time: float,
    lines: Lines,
    setting: Setting,
    seam: Seam,
    gluing: Gluing,
    work: _Work,
) -> None:
    tables, pieces, n_cuts = lines.tables, work.pieces, work.n_cuts
    for twins in lines.twins:
        for copy, group in enumerate(twins):
            n_cuts[copy] = weigh(rng, kinks, tables, setting, group, time, pieces[copy])[0]
            if lines.is_pinned:
                pieces[copy].costs[n_cuts[copy] * (copy >> 1)] = np.inf
        sites = tables.sites.items[
            tables.sites.starts[twins[0]] : tables.sites.starts[twins[0] + 1]
        ]
        flips = _at_seam(rng, kinks.bits, sites, seam, gluing, work)
        for replica in range(2):
            bra = replica + len(twins) - 2
            pieces[replica].costs[n_cuts[replica]] = -np.inf if flips >> replica & 1 else np.inf
            pieces[bra].costs[0] = -np.inf if flips >> 2 + replica & 1 else np.inf
            if flips >> replica & 1:
                flip(work.last_bits, tables.sites, twins[replica])
        for copy, group in enumerate(twins):
            redraw(rng, kinks, tables, _OPEN, group, pieces[copy], n_cuts[copy])
    for group in lines.hidden:
        count = weigh(rng, kinks, tables, setting, group, time, pieces[0])[0]
        redraw(rng, kinks, tables, _OPEN, group, pieces[0], count)
    for group in tables.cycled:
        cycle(rng, kinks, tables, group, time, setting.reach)


@in_place
def _at_seam(
    rng: Counter,
    first_bits: Int8[np.ndarray, " nodes"],
    sites: Int[np.ndarray, " sites"],
    seam: Seam,
    gluing: Gluing,
    work: _Work,
) -> int:
    """Redraw the four pieces at the seam, and a single site's gluing. Return their flips as bits.

    A way is the flips of the two kets, plus 4 if crossed. Those fix the flips of the bras.
    """
    site, weights, is_mixed = sites[0], work.weights, False
    for other in sites:
        is_mixed |= gluing.crossed[other] != gluing.crossed[site]
    is_free = len(sites) == 1 and seam.is_inside[site]
    kets = work.last_bits[site] + 2 * work.last_bits[site + seam.n_sites]
    bras = first_bits[site + seam.to_bras] + 2 * first_bits[site + seam.to_bras + seam.n_sites]
    least, is_crossed = np.inf, gluing.crossed[site]
    for way in range(8):
        is_allowed = (is_free or way >> 2 == is_crossed) and not (is_mixed and (way ^ way >> 1) & 1)
        weights[way] = _cost(_flips(way, kets, bras), seam, work) if is_allowed else np.inf
        least = min(least, weights[way])
    for way in range(8):
        weights[way] = np.exp(least - weights[way]) + (weights[way - 1] if way & 3 else 0.0)
    if is_free:
        is_crossed = reglue(rng, gluing, site, weights[3], weights[7])
    way, point = 4 * is_crossed, uniform(rng) * weights[4 * is_crossed + 3]
    while weights[way] < point:
        way += 1
    return _flips(way, kets, bras)


@in_place
def _flips(way: int, kets: int, bras: int) -> int:
    bits = kets ^ way & 3
    return way & 3 | (bras ^ (bits >> 1 | bits << 1 & 2 if way >> 2 else bits)) << 2


@in_place
def _cost(flips: int, seam: Seam, work: _Work) -> float:
    total = 0.0
    for replica in range(2):
        ket, bra, n_cuts = flips >> replica & 1, flips >> 2 + replica & 1, work.n_cuts[replica]
        total += work.pieces[replica].costs[n_cuts] if ket else 0.0
        if seam.to_bras or n_cuts:
            total += work.pieces[replica + 2 * (seam.to_bras > 0)].costs[0] if bra else 0.0
        elif ket != bra:  # An uncut line at a temperature is one piece.
            return np.inf
    return total

"""The short stretch of time around the seam, cut out so that it can be swept many times.

Most of an entropy's noise arises there. The window is a path of four copies, two kets and two bras,
whose far ends are pinned, or else tied as the clusters of the rest of the path tie them.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, Int8

from stoqjax.qmc.world_lines.host.clusters import Forest
from stoqjax.qmc.world_lines.host.paths import Path, at, bits_at, count_before
from stoqjax.qmc.world_lines.host.readings import Setting
from stoqjax.qmc.world_lines.replicas.seams import Seam, last_bits_of
from stoqjax.runtime.sequential import in_place, inner

# The parts of a path: the kets and the bras in the window, and then in the rest.
KETS, BRAS, OTHER_KETS, OTHER_BRAS = range(4)


class Window(NamedTuple):
    """A part takes a `span` of the path's time. Its groups get new numbers, and others -1."""

    spans: Float[np.ndarray, "parts 2"]
    inward: Int[np.ndarray, "parts groups"]
    outward: Int[np.ndarray, "parts groups"]


@inner
def split(path: Path, window: Window, setting: Setting, seam: Seam) -> tuple[Path, Path]:
    """The window, and the rest."""
    edges = np.array([window.spans[BRAS, 1], window.spans[KETS, 0]])
    early, late = bits_at(path, setting.sites, edges)
    n_kets, others = 2 * seam.n_sites, path.bits.copy()
    bits = np.zeros(2 * n_kets + 1, np.int8)
    for ket in range(n_kets):
        bra = ket + seam.to_bras
        bits[ket], bits[n_kets + ket], others[bra] = late[ket], path.bits[bra], early[bra]
    paths = [Path(own, path.times[:0], path.groups[:0]) for own in (bits, others)]
    for part, (low, high) in enumerate(window.spans):
        first = count_before(path.times, 0, len(path.times), low)
        last = count_before(path.times, 0, len(path.times), high)
        kinks = Path(path.bits, path.times[first:last], path.groups[first:last])
        scale = 1 / (high - low)
        paths[part >> 1] = _merged(
            paths[part >> 1], kinks, window.inward[part], -low * scale, scale
        )
    return paths[0], paths[1]


@inner
def spliced(near: Path, rest: Path, window: Window, seam: Seam) -> Path:
    """The inverse of `split`."""
    path, n_kets = Path(rest.bits.copy(), rest.times[:0], rest.groups[:0]), 2 * seam.n_sites
    for ket in range(n_kets):
        path.bits[ket + seam.to_bras] = near.bits[n_kets + ket]
    for part, (low, high) in enumerate(window.spans):
        path = _merged(path, rest if part >> 1 else near, window.outward[part], low, high - low)
    return path


@inner
def _merged(path: Path, more: Path, numbers: np.ndarray, shift: float, scale: float) -> Path:
    """With those further kinks whose groups have new `numbers`, at new times."""
    size = len(path.times) + len(more.times)
    times, groups, count, old = np.empty(size), np.empty(size, np.int32), 0, 0
    for kink, group in enumerate(more.groups):
        now = min(max(shift + scale * more.times[kink], 2.0**-53), 1 - 2.0**-53)
        while old < len(path.times) and path.times[at(old)] < now:
            times[at(count)], groups[at(count)] = path.times[at(old)], path.groups[at(old)]
            count, old = count + 1, old + 1
        times[at(count)], groups[at(count)] = now, numbers[at(group)]
        count += numbers[at(group)] >= 0
    for kink in range(old, len(path.times)):
        times[at(count)], groups[at(count)], count = path.times[kink], path.groups[kink], count + 1
    return Path(path.bits, times[:count], groups[:count])


@inner
def far_bits_of(near: Path, setting: Setting) -> Int8[np.ndarray, " nodes"]:
    """Where a window's kets begin and its bras end."""
    bits = last_bits_of(near, setting.sites)
    for ket in range(setting.n_sites // 2):
        bits[ket] = near.bits[ket]
    return bits


@in_place
def far_end(
    node: int, bits: Int8[np.ndarray, " nodes"], forest: Forest, seam: Seam
) -> tuple[int, int]:
    """The cluster and the bit of the rest that a node of the window ends on."""
    if node < 2 * seam.n_sites:
        return forest.parents[forest.last_pieces[node]], forest.last_bits[node]
    bra = node - 2 * seam.n_sites + seam.to_bras
    return forest.parents[bra], bits[bra]

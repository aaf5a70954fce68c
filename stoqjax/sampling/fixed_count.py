"""Machines with a fixed number of visible ones: how to build, recognise and sample them.

Hidden counters run along the sites, modulo coprime numbers whose product exceeds any count. That
suits contraction, but no chain can move under them, so chains drop the counters and swap sites.
"""

from collections.abc import Callable, Mapping

import numpy as np
from jaxtyping import Bool, Int8

from stoqjax.arrays import Array, Key, bit_table
from stoqjax.errors import InvalidInput, TooLarge, Unfinished
from stoqjax.machines import HBM, RBM
from stoqjax.machines.spin_layers import bit_form
from stoqjax.machines.spins import quadratic_part
from stoqjax.quantum.circuit import attach
from stoqjax.runtime.ops import working_precision
from stoqjax.sampling.kernels.collapsed import Collapsed, Swaps
from stoqjax.sampling.samples import Samples

MAX_SITES = 1024
_COUNTER_BITS = 5


def with_count(machine: HBM, ones: int) -> HBM:
    """The machine with every other number of visible ones forbidden."""
    n_sites = machine.n_visible
    if n_sites > MAX_SITES:
        raise TooLarge(f"a fixed count on {n_sites:,} sites is past the limit of {MAX_SITES:,}")
    width, moduli = _counters(n_sites)
    counters = n_sites + np.arange((n_sites + 1) * width).reshape(-1, width)
    links = np.concatenate([counters[:-1], np.arange(n_sites)[:, None], counters[1:]], axis=1)
    before, bit, after = np.indices((1 << width, 2, 1 << width)).reshape(3, -1)
    values = np.arange(1 << width)
    for modulus in moduli:
        adds = np.where((before + bit) % modulus == after, 0, np.inf)
        ends = np.where(values[None] == np.array([[0], [ones % modulus]]), 0, np.inf)
        groups = [(links, np.tile(adds, (n_sites, 1))), (counters[[0, -1]], ends)]
        counting = HBM.from_groups(n_sites, counters.size, groups)
        machine = attach(machine, counting, np.arange(n_sites))
    return machine


def without_count(hbm: HBM) -> tuple[HBM, int] | None:
    """The arguments for which `with_count` gives exactly this machine, if there are any."""
    n_sites, (width, moduli) = hbm.n_visible, _counters(hbm.n_visible)
    first = hbm.n_nodes - len(moduli) * (n_sites + 1) * width
    by_arity = {nodes.shape[1]: np.asarray(tables) for nodes, tables in hbm.groups}
    if first < n_sites or n_sites > MAX_SITES or not {width, 2 * width + 1} <= by_arity.keys():
        return None
    own = [(nodes, nodes.max(axis=1) < first) for nodes in hbm.topology.factors]
    rest = [(nodes[is_own], by_arity[nodes.shape[1]][is_own]) for nodes, is_own in own]
    machine = HBM.from_groups(n_sites, first - n_sites, rest, hbm.offset)
    totals = by_arity[width][1 - 2 * len(moduli) :: 2].argmin(axis=1).tolist()
    for ones in range(n_sites + 1):
        if [ones % modulus for modulus in moduli] == totals:
            rebuilt = with_count(machine, ones)
            is_same = rebuilt.topology == hbm.topology
            if is_same and all(map(np.array_equal, rebuilt.tables, hbm.tables)):
                return machine, ones
    return None


def sample_with_count(
    key: Key,
    hbm: HBM,
    n: int,
    sample: Callable[..., Samples],
    clamp: Mapping[int, Array | int] | None = None,
    hidden: bool = False,
) -> Samples | None:
    """By `sample` with a kernel of swaps; None unless this is a layered machine `with_count`."""
    found, clamp = without_count(hbm), clamp or {}
    if not found or (is_odd := _odd_layers(found[0])) is None:
        return None
    (machine, ones), n_sites = found, hbm.n_visible
    if max(clamp, default=0) >= machine.n_nodes:
        return None
    held = np.zeros(machine.n_nodes)
    held[list(clamp)] = [2 * int(bit) - 1 for bit in clamp.values()]
    evens, odds = (np.flatnonzero((held == 0) & (is_odd == side)) for side in (False, True))
    n_free, ones = int(np.sum(evens < n_sites)), ones - int(np.sum(held[:n_sites] > 0))
    if not 0 <= ones <= n_free:
        raise InvalidInput(f"the clamped nodes leave no state with exactly {found[1]} ones")
    if not (len(evens) and len(odds)):
        return None
    biases, weights, unit_biases = parts = _given(machine, held, evens, odds)
    rbm = RBM._from_layers(bit_form(([weights.T], [biases, unit_biases])))
    kernel = Swaps(Collapsed(*map(working_precision, parts)), np.int32(ones), n_free)

    def placed(drawn: Samples) -> Samples:
        bits = np.tile(held > 0, (len(drawn.visible), 1)).astype(np.int8)
        bits[:, evens], others = drawn.visible, None
        if drawn.hidden is not None:
            bits[:, odds] = drawn.hidden
            others = np.hstack([bits[:, n_sites:], *_counter_bits(bits[:, :n_sites])])
        return Samples(bits[:, :n_sites], drawn.diagnostics, others)

    try:
        return placed(sample(key, rbm, n, kernel=kernel, hidden=hidden))
    except Unfinished as error:
        error.partial = error.partial and placed(error.partial)
        raise


def _odd_layers(machine: HBM) -> Bool[np.ndarray, " nodes"] | None:
    """The nodes at an odd distance from the sites, if all factors are finite and layered."""
    from scipy import sparse
    from scipy.sparse.csgraph import dijkstra

    factors = machine.topology.factors
    if (
        not factors
        or factors[-1].shape[1] != 2
        or not all(np.isfinite(t).all() for t in machine.tables)
    ):
        return None
    edges = factors[-1].T
    graph = sparse.csr_array((np.ones(edges.shape[1]), edges), (machine.n_nodes,) * 2)
    sites = np.arange(machine.n_visible)
    distances = dijkstra(graph, directed=False, indices=sites, unweighted=True, min_only=True)
    is_odd = np.nan_to_num(distances, posinf=1) % 2 == 1
    return is_odd if np.all(is_odd[edges[0]] != is_odd[edges[1]]) else None


def _given(machine: HBM, held: np.ndarray, evens: np.ndarray, odds: np.ndarray) -> Collapsed:
    """The machine of these nodes, given the spins that are `held`."""
    from scipy import sparse

    groups = [(nodes, np.asarray(tables, float)) for nodes, tables in machine.groups]
    ising = quadratic_part(machine.topology, groups, 0.0)
    couplings = sparse.csr_array((-ising.J, ising.edges.T), (machine.n_nodes,) * 2)
    couplings = couplings + couplings.T
    biases = couplings @ held - ising.h
    return Collapsed(biases[evens], couplings[odds][:, evens].toarray(), biases[odds])


def _counters(n_sites: int) -> tuple[int, list[int]]:
    """The bits of a counter, and the modulus of each row of counters."""
    width = min(n_sites.bit_length(), _COUNTER_BITS)
    return width, [1 << width, 31, 29][: 1 + (n_sites >= 32) + (n_sites >= 32 * 31)]


def _counter_bits(visible: Int8[Array, "n sites"]) -> list[Int8[np.ndarray, "n counters"]]:
    width, moduli = _counters(visible.shape[1])
    counts = np.pad(visible.cumsum(axis=1), [(0, 0), (1, 0)])
    digits, shape = bit_table(width).astype(np.int8), (len(counts), counts.shape[1] * width)
    return [digits[counts % modulus].reshape(shape) for modulus in moduli]

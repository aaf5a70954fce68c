"""What conversions ask of contraction: hidden nodes summed out, and the weight of soft zeros."""

import math
import warnings

import jax
import numpy as np

from stoqjax import exact, graphs
from stoqjax.errors import TooLarge
from stoqjax.exact.queries import visible_table
from stoqjax.machines import HBM
from stoqjax.machines.constraints import constraints, safe_penalty, soften
from stoqjax.machines.hbm import Group
from stoqjax.machines.precision import is_x64
from stoqjax.machines.satisfiability import check_satisfiable
from stoqjax.machines.summing import sum_out, without_nodes
from stoqjax.quantum.conversions.transfer import transfer_penalty

MAX_BOUNDARY = 16

_WIDEST = 26
_QUICK_WORK, _MOST_PENALTY_WORK, _MOST_SUMMING_WORK = 1e9, 2e10, 2e11
_MOST_NODES = 100_000
_MOST_PARTS = 2_000
_FEW_NEIGHBOURS = 4
# A penalty that is safe by inspection is kept up to this size; a larger one costs precision.
_MODEST_PENALTY = 30.0
# Makes the first penalty that is tried enough for most machines.
_FIRST_MARGIN = 6.0
# Rounding an energy of this size to float32 moves a weight by about 1e-5.
_MOST_FLOAT32_SPAN = 200.0


def finite_machine(hbm: HBM, epsilon: float) -> tuple[HBM, float]:
    """The machine with penalties for forbidden states, and a bound on the total variation."""
    if not constraints(hbm):
        return hbm, 0.0
    safe, by_norms = safe_penalty(hbm, epsilon), math.inf
    if safe > _MODEST_PENALTY:
        by_norms = transfer_penalty(hbm, epsilon)
        safe = min(safe, by_norms)
    penalty = math.log(hbm.topology.n_factors / epsilon) + _FIRST_MARGIN
    # Contraction never goes below its first try, so a long one must promise to halve the penalty.
    if _is_cheap(hbm, _QUICK_WORK if by_norms <= 2 * penalty else _MOST_PENALTY_WORK):
        log_z = _log_z(hbm)  # This also refuses constraints that contradict each other.
        while _MODEST_PENALTY < safe > penalty:
            soft = soften(hbm, penalty)
            excess = _log_z(soft) - log_z + 1e-14 * (abs(log_z) + hbm.n_nodes)
            if excess <= epsilon:
                return soft, excess
            # The forbidden weight falls at least as fast as exp(-penalty).
            penalty += min(excess + math.log(2 * excess / epsilon), 2 * penalty)
    elif by_norms == math.inf:  # Finite norms prove that some state is allowed.
        check_satisfiable(hbm)
    return soften(hbm, safe), epsilon


def needs_x64(hbm: HBM, soft: HBM, epsilon: float) -> bool:
    """Whether float32 would blur the likely states. In float32, that raises or warns instead."""
    is_hard = [np.asarray(np.isinf(given).any(axis=1)) for given in hbm.tables]
    penalty = _blurring_span(soft, is_hard, epsilon)
    # A huge field is harmless: it becomes one weight, which cancels no other.
    is_huge = [
        (np.ptp(np.asarray(tables), axis=1) > _MOST_FLOAT32_SPAN) & (nodes.shape[1] > 1)
        for nodes, tables in soft.groups
    ]
    span = penalty or _blurring_span(soft, is_huge, epsilon)
    if is_x64() or not span:
        return bool(span)
    if penalty:
        raise TooLarge(
            f"the least penalty that could be proved for forbidden states is {penalty:,.0f}, and "
            f"float32 cannot hold such weights to epsilon={epsilon:g}; set JAX_ENABLE_X64=1 to "
            "convert the machine and to use the result, use the machine as it is, or give it a "
            "penalty of your own with machines.soften"
        )
    warnings.warn(
        f"a table's energies differ by {span:.3g}, so sampling the converted machine in float32 "
        f"may be off by more than epsilon={epsilon:g}; set JAX_ENABLE_X64=1, or write forbidden "
        "states as inf",
        stacklevel=2,
    )
    return False


def _blurring_span(hbm: HBM, chosen: list[np.ndarray], epsilon: float) -> float:
    """The widest span of the chosen tables, or 0 if float32 holds them well enough."""
    largest, rounding = 0.0, 0.0
    for (nodes, tables), rows in zip(hbm.groups, chosen, strict=True):
        spans = np.ptp(np.asarray(tables)[rows], axis=1)
        largest = max(largest, spans.max(initial=0))
        rounding += float(np.finfo(np.float32).eps) * nodes.shape[1] * spans.sum()
    return largest if largest > _MOST_FLOAT32_SPAN and rounding > epsilon else 0.0


def _is_cheap(hbm: HBM, most_work: float) -> bool:
    if hbm.n_nodes > _MOST_NODES:
        return False
    cost = exact.cost(hbm, max_width=_WIDEST)
    return cost.width <= _WIDEST and cost.work <= most_work


def _log_z(hbm: HBM) -> float:
    with jax.enable_x64(True):
        return float(exact.log_z(hbm))


def restricted(hbm: HBM) -> HBM:
    """The same visible weights, with only such hidden nodes left as an RBM can hold."""
    unfit = np.zeros(hbm.n_nodes, bool)
    for nodes, tables in hbm.groups:
        several = (nodes >= hbm.n_visible).sum(axis=1) > 1
        unfit[nodes[several | np.isinf(tables).any(axis=1) | (nodes.shape[1] > 2)]] = True
    unfit[: hbm.n_visible] = False
    _parts(hbm, unfit)  # Refuses early.
    # Thinning leaves few parts, and each then costs a contraction of its own.
    while unfit.any() and _parts(hbm, unfit)[0].max() >= 8:
        hbm, left = sum_out(hbm, unfit, _FEW_NEIGHBOURS)
        if left.all():
            break
        unfit = unfit[left]
    if not unfit.any():
        return hbm

    part_of, boundaries = _parts(hbm, unfit)
    if len(boundaries) > _MOST_PARTS:
        raise _too_dear(f"they form {len(boundaries):,} parts that each need a contraction")
    owners = [part_of[nodes].max(axis=1) for nodes in hbm.topology.factors]

    def factors_of(part: int) -> list[Group]:
        pairs = zip(hbm.groups, owners, strict=True)
        return [(nodes[of == part], tables[of == part]) for (nodes, tables), of in pairs]

    groups = factors_of(-1)
    for part, boundary in enumerate(boundaries):
        members = np.append(boundary, np.flatnonzero(part_of == part))
        own = [(np.searchsorted(members, nodes), tables) for nodes, tables in factors_of(part)]
        machine = HBM.from_groups(len(boundary), len(members) - len(boundary), own)
        groups.append((boundary[None], _visible_energies(machine)[None]))
    return without_nodes(hbm, groups, ~unfit)


def _parts(hbm: HBM, unfit: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """Numbers the connected parts of the marked nodes (others get -1), and lists their borders."""
    edges = np.sort(graphs.clique_edges(hbm.topology.factors), axis=1)
    labels = graphs.components(hbm.n_nodes, edges[unfit[edges].all(axis=1)])
    part_of = np.full(hbm.n_nodes, -1)
    distinct, part_of[unfit] = np.unique(labels[unfit], return_inverse=True)
    visible, hidden = edges[~unfit[edges[:, 0]] & unfit[edges[:, 1]]].T
    parts, borders = np.divmod(np.unique(part_of[hidden] * hbm.n_nodes + visible), hbm.n_nodes)
    sizes = np.bincount(parts, minlength=len(distinct))
    if sizes.max(initial=0) > MAX_BOUNDARY:
        raise _too_dear(f"they tie {sizes.max()} visible nodes together, past {MAX_BOUNDARY}")
    return part_of, np.split(borders, np.cumsum(sizes)[:-1])


def _visible_energies(hbm: HBM) -> np.ndarray:
    try:
        if hbm.n_nodes > 10 * _MOST_NODES or exact.cost(hbm, max_width=40).width > 40:
            raise TooLarge("the machine is too wide or too long to contract")
        # In logarithms, since other factors may favour a state whose probability underflows here.
        with jax.enable_x64(True):
            logs = np.asarray(visible_table(hbm, True, max_work=_MOST_SUMMING_WORK))
        return -logs - _log_z(hbm)
    except TooLarge:
        raise _too_dear("contracting them takes too much work") from None


def _too_dear(cause: str) -> TooLarge:
    return TooLarge(
        f"the hidden nodes cannot be summed out cheaply: {cause}; use fit to train an RBM on "
        "samples of the machine, or use to_dbm"
    )

"""Symmetries of one replica alone, which find the logarithm of the number of ordered states.

No local move tunnels between such states. But replicas that nothing crosses are independent, so
either may then be turned into another.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from stoqjax.qmc.world_lines.ends import Trial
from stoqjax.qmc.world_lines.factors import Rows
from stoqjax.qmc.world_lines.host.paths import Path, flip
from stoqjax.qmc.world_lines.model import Model
from stoqjax.qmc.world_lines.plan import Plan
from stoqjax.qmc.world_lines.replicas.copies import Copies
from stoqjax.runtime.sequential import Counter, inner, uniform

# A few at random generate the whole group.
_MOST_PERMUTATIONS = 32


class Symmetries(NamedTuple):
    """Permutations that each move one replica's `nodes` and `groups`, and nodes that can flip."""

    nodes: Int[np.ndarray, "permutations nodes"]
    groups: Int[np.ndarray, "permutations groups"]
    flips: Rows

    @classmethod
    def of(cls, plan: Plan, copies: Copies, trial: Trial, is_turning: bool) -> "Symmetries":
        """Those that the ends share. Where clusters suffice, they find all by themselves."""
        from scipy import sparse

        model, nodes, groups = plan.model, copies.nodes(trial), copies.groups
        permutations = plan.permutations[:_MOST_PERMUTATIONS]
        if trial.factors and not is_turning:
            permutations = np.arange(model.n_sites)[None]
        count = 0 if plan.has_labels else len(permutations)
        new_nodes, new_groups = (
            np.tile(np.arange(size, dtype=np.int32), (2 * count, 1))
            for size in (nodes.size + 1, groups.size)
        )
        for row, permutation in enumerate(permutations[:count]):
            moved = (
                np.append(permutation, model.n_sites + permutation) if is_turning else permutation
            )
            images = _images(model, permutation)
            for copy, own in enumerate(nodes):
                new_nodes[2 * row + copy % 2, own[: len(moved)]] = own[moved]
                new_groups[2 * row + copy % 2, groups[copy]] = groups[copy, images]

        # A hidden node of an ordered end flips with the sites that it is tied to.
        owners = np.arange(nodes.shape[1])
        for members, _ in trial.factors:
            owners[members[:, 0]] = members[:, -1]
        even = np.flatnonzero(model.is_even[owners]) if plan.start is None else owners[:0]
        labels = np.unique(model.components[owners[even]], return_inverse=True)[1]
        rows = (2 * labels[None] + np.arange(len(nodes))[:, None] % 2).ravel()
        entries = np.ones(len(rows), bool), (rows, nodes[:, even].ravel())
        flips = sparse.csr_array(entries, (rows.max(initial=-1) + 1, nodes.size + 1))
        return cls(new_nodes, new_groups, Rows.of(flips))


def _images(model: Model, permutation: Int[np.ndarray, " sites"]) -> Int[np.ndarray, " groups"]:
    (starts, items), sizes = model.groups.sites, model.groups.sites.sizes
    images = np.empty(len(sizes), np.int32)
    for size in np.unique(sizes):
        sites = items[starts[:-1][sizes == size, None] + np.arange(size)[None]]
        images[sizes == size] = model.groups_of(np.sort(permutation[sites]))
    return images


def turning(plan: Plan, ordered: Trial) -> Trial:
    """Ordered ends that keep their pattern in a hidden node for each site, so that it can turn.

    The state is then the mixture of the pattern's images, as a crystal's ground state looks from
    within a region. Only `held` keeps those nodes from flipping one by one.
    """
    n_sites, energy = plan.model.n_sites, max(t.max(initial=0) for _, t in ordered.factors)
    pairs = np.arange(n_sites)[:, None] + np.array([[n_sites, 0]])
    patterns = np.tile(plan.pattern, (len(ordered.states), 1))
    states = np.hstack([ordered.states[:, :n_sites], patterns])
    return Trial([(pairs, np.tile([0, energy, energy, 0], (n_sites, 1)))], states)


def held(model: Model, nodes: Int[np.ndarray, "copies nodes"]) -> Int[np.ndarray, "pairs 2"]:
    """A turning pattern flips as a whole where that changes nothing, and is else the ghost's."""
    hidden, ghost = nodes[:, model.n_sites :], len(nodes) * model.n_sites
    _, firsts, labels = np.unique(model.components, return_index=True, return_inverse=True)
    anchors = np.where(model.is_even[None], hidden[:, firsts[labels]], ghost)
    return np.stack([hidden.ravel(), anchors.ravel()], axis=1)


@inner
def turned(rng: Counter, path: Path, symmetries: Symmetries) -> Path:
    chosen = int(uniform(rng) * len(symmetries.nodes))
    bits, groups = path.bits.copy(), path.groups.copy()
    for node, bit in enumerate(path.bits):
        bits[symmetries.nodes[chosen, node]] = bit
    for kink, group in enumerate(path.groups):
        groups[kink] = symmetries.groups[chosen, group]
    for nodes in range(len(symmetries.flips.starts) - 1):
        if uniform(rng) < 0.5:
            flip(bits, symmetries.flips, nodes)
    return Path(bits, path.times, groups)

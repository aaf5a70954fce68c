"""Which strings the flips of a Hamiltonian join, at any size.

Moves here ignore the amplitudes: each term takes a string to the best state of its block, by
scores for the ones. So they cross barriers that walkers do not, and they never leave a class.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, Int8

from stoqjax.quantum.frustration import joined_sites
from stoqjax.quantum.projectors import GroundSpaces
from stoqjax.runtime.sequential import compiled

# Terms that may be visited in an attempt to join strings: a few seconds.
_MOST_VISITS = 2e8
_FEWEST_SWEEPS, _SWEEPS_PER_SITE = 256, 16
# Scores with a common sign drive strings towards all ones or all zeros.
_BIASES = (-4.0, 4.0, 0.0, 0.0)

_Strings = Int8[np.ndarray, "strings sites"]


class _Blocks(NamedTuple):
    """From `first[term]` on, `following` leads round the states of each block in a cycle."""

    sites: Int[np.ndarray, "terms widest"]
    widths: Int[np.ndarray, " terms"]
    first: Int[np.ndarray, " terms"]
    following: Int[np.ndarray, " states"]


def are_joined(rng: np.random.Generator, spaces: list[GroundSpaces], strings: _Strings) -> bool:
    """True is a proof that the strings lie in one class: the same moves have made them equal."""
    from scipy.sparse import csgraph

    n_sites, blocks = strings.shape[1], _blocks(spaces)
    graph, sweeps, visits, turn = joined_sites(n_sites, spaces), 0, 0, 0
    most_sweeps = _FEWEST_SWEEPS + _SWEEPS_PER_SITE * n_sites
    while len(strings := _distinct(strings)) > 1:
        if sweeps > most_sweeps or (visits > _MOST_VISITS and sweeps > _FEWEST_SWEEPS):
            return False
        if bias := _BIASES[turn % len(_BIASES)]:
            # A slope gathers what cannot vanish alone, such as particles that go in pairs.
            depths = csgraph.dijkstra(graph, indices=rng.integers(n_sites), unweighted=True)
            scores = bias * (1 + np.minimum(depths, n_sites)) + rng.random(n_sites)
        for _ in range(n_sites if bias else 4 + turn):
            scores = scores if bias else rng.normal(size=n_sites)
            sweeps, visits = sweeps + 1, visits + len(strings) * len(blocks.sites)
            if not _sweep(strings, np.asarray(scores), *blocks) and bias:
                break
        turn += 1
    return True


def dispersed(
    rng: np.random.Generator, spaces: list[GroundSpaces], start: Int8[np.ndarray, " sites"], n: int
) -> _Strings:
    """Strings of the class of `start`. Half stay there, and the others spread over the class."""
    strings, blocks = np.tile(start.astype(np.int8), (n, 1)), _blocks(spaces)
    for number, string in enumerate(strings[n // 2 :]):
        bias = _BIASES[number % len(_BIASES)]
        for _ in range(4):
            _sweep(string[None], rng.normal(bias, size=len(start)), *blocks)
        # The ends of the class lie at the top of a slope, along the sites or against them.
        scores = bias * rng.permutation([1, 2]) @ np.linspace([0, 1], [1, 0], len(start)).T
        for _ in range(_FEWEST_SWEEPS if bias else 0):
            if not _sweep(string[None], scores, *blocks):
                break
    return strings


def _distinct(strings: _Strings) -> _Strings:
    return np.array(list({string.tobytes(): string for string in strings}.values()), np.int8)


def _blocks(spaces: list[GroundSpaces]) -> _Blocks:
    widest, parts, offset = max(batch.sites.shape[1] for batch in spaces), [], 0
    for batch in spaces:
        (count, width), size = batch.sites.shape, batch.leaders.shape[1]
        # A state with amplitude 0 is a block of its own.
        leaders = np.where(batch.amplitudes > 0, batch.leaders, np.arange(size))
        names = (leaders + size * np.arange(len(leaders))[:, None]).ravel()
        order = np.argsort(names, kind="stable")
        ranked, following = names[order], np.empty_like(order)
        is_last = np.append(ranked[1:] != ranked[:-1], True)
        places = np.where(is_last, np.searchsorted(ranked, ranked), np.arange(len(order)) + 1)
        following[order] = order[places] % size
        sites = np.pad(batch.sites, ((0, 0), (0, widest - width)))
        parts.append((sites, np.full(count, width), offset + size * batch.which, following))
        offset += len(following)
    return _Blocks(*(np.concatenate(part, dtype=np.int64) for part in zip(*parts, strict=True)))


@compiled
def _sweep(
    strings: _Strings,
    scores: Float[np.ndarray, " sites"],
    sites: np.ndarray,
    widths: np.ndarray,
    first: np.ndarray,
    following: np.ndarray,
) -> bool:
    """Takes each term in turn, forwards and then backwards. Says whether any string moved."""
    has_moved, n_terms = False, len(widths)
    for string in strings:
        for turn in range(2 * n_terms):
            term = min(turn, 2 * n_terms - 1 - turn)
            width, held = widths[term], 0
            for at in range(width):
                held = 2 * held + string[sites[term, at]]
            best, best_gain, state = held, 0.0, following[first[term] + held]
            while state != held:
                gain = 0.0
                for at in range(width):
                    shift = width - 1 - at
                    gain += scores[sites[term, at]] * ((state >> shift & 1) - (held >> shift & 1))
                if gain > best_gain:
                    best, best_gain = state, gain
                state = following[first[term] + state]
            if best != held:
                has_moved = True
                for at in range(width):
                    string[sites[term, at]] = best >> (width - 1 - at) & 1
    return has_moved

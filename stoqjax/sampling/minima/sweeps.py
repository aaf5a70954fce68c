"""Metropolis sweeps on a CPU, of 32 chains that are packed into one word for each node."""

import numpy as np
from jaxtyping import Float, Int, Shaped, UInt32, UInt64

from stoqjax.runtime.sequential import compiled, in_place, inner, word_at
from stoqjax.sampling.minima.lanes import (
    add_entries,
    add_where,
    load,
    lowest_one,
    metropolis,
    next_random,
    spread,
    store,
)
from stoqjax.sampling.minima.terms import CHAINS, Terms

Words = UInt32[np.ndarray, " nodes"]
# Of the chains after the sweeps, less the constant.
Energies = Float[np.ndarray, " chains"]
_SEEDS = CHAINS // 2


@compiled
def sweep_sparse(
    terms: Terms,
    order: Int[np.ndarray, " nodes"],
    words: Words,
    temperatures: Float[np.ndarray, " sweeps"],
    counter: np.uint64,
) -> Energies:
    """Each node's field is summed afresh, in all chains at once."""
    seeds, has_factors = np.empty(_SEEDS, np.uint64), len(terms.uses) > 0
    starts, neighbours, weights = terms.starts, terms.neighbours, terms.weights
    for sweep, temperature in enumerate(temperatures):
        _seed(seeds, counter, sweep)
        random = load(seeds)
        for node in order:
            fields = spread(terms.biases[node])
            for link in range(np.uint64(starts[node]), np.uint64(starts[np.uint64(node + 1)])):
                fields = add_where(fields, words[neighbours[link]], weights[link])
            if has_factors:
                for use in range(terms.use_starts[node], terms.use_starts[node + 1]):
                    factor, places, own = terms.uses[use], spread(0), 0
                    end, start = terms.member_starts[factor + 1], terms.table_starts[factor]
                    for at in range(terms.member_starts[factor], end):
                        if terms.members[at] == node:
                            own = 1 << (end - 1 - at)
                        else:
                            places = add_where(
                                places, words[terms.members[at]], 1 << (end - 1 - at)
                            )
                    fields = add_entries(fields, terms.entries, start + own, places, 1)
                    fields = add_entries(fields, terms.entries, start, places, -1)
            random = next_random(random)
            words[node] ^= metropolis(fields, words[node], random, temperature)
    return _energies(terms, words)


@inner
def _energies(terms: Terms, words: Words) -> Energies:
    totals, own = np.zeros(CHAINS), np.empty(CHAINS, np.float32)
    for node in range(len(words)):
        fields = spread(terms.biases[node])
        for link in range(terms.starts[node], terms.starts[node + 1]):
            fields = add_where(fields, words[terms.neighbours[link]], terms.weights[link] / 2)
        store(own, fields)
        for chain in range(len(own)):
            totals[chain] += own[chain] * np.float32(words[node] >> chain & 1)
    for factor in range(len(terms.table_starts) - 1):
        places, end = spread(0), terms.member_starts[factor + 1]
        for at in range(terms.member_starts[factor], end):
            places = add_where(places, words[terms.members[at]], 1 << (end - 1 - at))
        store(own, add_entries(spread(0), terms.entries, terms.table_starts[factor], places, 1))
        for chain in range(len(own)):
            totals[chain] += own[chain]
    return totals


@compiled
def chosen(words: Words, chains: UInt32[np.ndarray, " chains"]) -> Words:
    """The words of these chains, in this order."""
    found = np.zeros(len(words), np.uint32)
    for place, chain in enumerate(chains):
        for node in range(len(words)):
            found[node] |= (words[node] >> chain & 1) << place
    return found


@compiled
def sweep_dense(
    biases: Float[np.ndarray, " nodes"],
    matrix: Shaped[np.ndarray, "nodes width"],
    words: Words,
    temperatures: Float[np.ndarray, " sweeps"],
    counter: np.uint64,
) -> Energies:
    """Each chain keeps its fields, and adds a row of the matrix to them only when a node flips."""
    seeds, width = np.empty(_SEEDS, np.uint64), matrix.shape[1]
    # Vectors that straddle two lines of the cache take twice as long.
    room = np.zeros((CHAINS + 1) * width, matrix.dtype)
    skipped = (64 - np.int64(room.ctypes.data) % 64) % 64 // room.itemsize
    kept, rows = room[skipped:], np.empty(CHAINS, np.float32)
    for chain in range(CHAINS):
        rows[chain] = chain * width
    places = load(rows)
    for node in range(len(words)):
        _add_rows(kept, matrix, node, words[node], words[node])
    for sweep, temperature in enumerate(temperatures):
        _seed(seeds, counter, sweep)
        random = load(seeds)
        for node in range(len(words)):
            fields = add_entries(spread(biases[node]), kept, node, places, 1)
            random = next_random(random)
            flips = metropolis(fields, words[node], random, temperature)
            if flips:
                words[node] ^= flips
                _add_rows(kept, matrix, node, flips, words[node])
    totals = np.zeros(CHAINS)
    for chain in range(CHAINS):
        for node in range(len(words)):
            totals[chain] += (words[node] >> chain & 1) * (
                biases[node] + kept[chain * width + node] / 2
            )
    return totals


@compiled
def are_multiples(weights: Float[np.ndarray, " links"], unit: float) -> bool:
    misses = 0
    for index in range(len(weights)):
        misses += np.rint(weights[index] / unit) != weights[index] / unit
    return not misses


@compiled
def fill(matrix: Shaped[np.ndarray, "nodes width"], terms: Terms, unit: float) -> None:
    for node in range(len(matrix)):
        for link in range(np.uint64(terms.starts[node]), np.uint64(terms.starts[node + 1])):
            matrix[node, terms.neighbours[link]] = terms.weights[link] / unit


@in_place
def _add_rows(
    kept: Shaped[np.ndarray, " fields"],
    matrix: Shaped[np.ndarray, "nodes width"],
    node: int,
    flips: np.uint32,
    word: np.uint32,
) -> None:
    row = matrix[node]
    while flips:
        chain = lowest_one(flips)
        flips = np.uint32(flips & (flips - 1))
        fields, sign = kept[chain * len(row) :], np.int8(2 * (word >> chain & 1) - 1)
        for other in range(len(row)):
            fields[other] += sign * row[other]


@in_place
def _seed(seeds: UInt64[np.ndarray, " seeds"], counter: np.uint64, sweep: int) -> None:
    """Every chain's generator starts afresh in each sweep, so its short period does no harm."""
    for index in range(_SEEDS):
        seeds[index] = word_at(counter, sweep * _SEEDS + index)

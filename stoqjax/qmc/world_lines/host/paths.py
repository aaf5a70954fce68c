"""The state of one chain, and the random events that moves scatter over it."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np
from jaxtyping import Float, Int, Int8, UInt8

from stoqjax.qmc.world_lines.factors import Factors, Rows
from stoqjax.runtime.sequential import Counter, compiled, in_place, inner, reserve, uniform, word_at

# Unsigned indices spare compiled code its test for negative ones.
at = np.uintp
# Narrow integers are widened, so that a variable keeps one type.
signed = cast(Callable[[Any], int], np.int64)
# Added to the kind of a graph that lies on a kink, and for each of its bits that is 1 below it.
KINK, FIRST_BIT, SECOND_BIT = 16, 32, 64
_SQRT_HALF_BITS = int(np.float64(0.5**0.5).view(np.int64))


class Path(NamedTuple):
    """The bits of all nodes at time 0, and the times and groups of the kinks in order."""

    bits: Int8[np.ndarray, " nodes"]
    times: Float[np.ndarray, " kinks"]
    groups: Int[np.ndarray, " kinks"]


class Graphs(NamedTuple):
    """In order of time. `below` and `above` are pieces whose difference in flips makes a kink."""

    times: Float[np.ndarray, " graphs"]
    elements: Int[np.ndarray, " graphs"]
    kinds: UInt8[np.ndarray, " graphs"]
    below: Int[np.ndarray, " graphs"]
    above: Int[np.ndarray, " graphs"]


class Lottery(NamedTuple):
    """Walker's alias table, for draws in proportion to rates that add up to `total`.

    A row of `aliases` holds the choice itself and then its alias, so that a draw needs no branch.
    """

    total: float
    thresholds: Float[np.ndarray, " choices"]
    aliases: Int[np.ndarray, "choices 2"]


@compiled
def lottery(rates: Float[np.ndarray, " choices"]) -> Lottery:
    count, total = len(rates), 0.0
    for rate in rates:
        total += rate
    thresholds, aliases = np.empty(count), np.empty((count, 2), np.int32)
    # Small entries are stacked from the front, and large ones from the back.
    stack, small, large = np.empty(count, np.int32), 0, count
    for choice in range(count):
        thresholds[choice] = rates[choice] * (count / total)
        aliases[choice, 0] = aliases[choice, 1] = choice
        if thresholds[choice] < 1:
            stack[small], small = choice, small + 1
        else:
            stack[large - 1], large = choice, large - 1
    while small and large < count:
        taker, giver = stack[small - 1], stack[large]
        aliases[taker, 1] = giver
        thresholds[giver] -= 1 - thresholds[taker]
        if thresholds[giver] < 1:
            stack[small - 1], large = giver, large + 1
        else:
            small -= 1
    return Lottery(total, thresholds, aliases)


@in_place
def most_events(mean: float) -> int:
    """A count that a Poisson variable passes less than once in 1e15 draws."""
    return int(mean + 8 * np.sqrt(mean)) + 24


@in_place
def exponential(rng: Counter) -> float:
    return -np.log(uniform(rng))


@in_place
def fraction(word: np.uint64) -> float:
    return (np.int64(word >> np.uint64(12)) + 0.5) * 2.0**-52


@in_place
def _logarithm(number: float) -> float:
    """To 1e-12, by a series that the compiler can vectorise."""
    bits = np.float64(number).view(np.int64)
    power = (bits - _SQRT_HALF_BITS) >> 52
    mantissa = np.int64(bits - (power << 52)).view(np.float64)
    ratio = (mantissa - 1) / (mantissa + 1)
    square, series = ratio * ratio, 0.0
    for order in range(13, 0, -2):
        series = series * square + 2 / order
    return ratio * series + np.int32(power) * 0.6931471805599453


@inner
def offers(rng: Counter, choices: Lottery, time: float) -> tuple[np.ndarray, np.ndarray]:
    """The times and choices of a Poisson process. One more time, of 2, ends the list."""
    mean = choices.total * time
    size = most_events(mean) if mean > 0 else 0
    times, counter = np.empty(size + 1), reserve(rng, size)
    for index in range(size):
        times[index] = _logarithm(fraction(word_at(counter, index)))
    count, now, scale = 0, 0.0, -1 / mean
    while count < size:
        now += scale * times[at(count)]
        if now >= 1:
            break
        times[at(count)] = now
        count += 1
    times[count] = 2.0
    drawn, counter = np.zeros(count + 1, np.int32), reserve(rng, count)
    thresholds, aliases = choices.thresholds, choices.aliases
    for index in range(count):
        place = fraction(word_at(counter, index)) * len(aliases)
        choice = np.int32(place)
        is_alias = place - choice >= thresholds[at(choice)]
        drawn[index] = aliases[at(choice), at(is_alias)]
    return times[: count + 1], drawn


@in_place
def count_before(times: Float[np.ndarray, " times"], first: int, count: int, time: float) -> int:
    """How many of `count` sorted times, from `first` on, are below `time`."""
    low = first
    while count > 1:
        half = count >> 1
        low += half * (times[at(low + half - 1)] < time)
        count -= half
    return low - first + (count > 0 and times[at(low)] < time)


@in_place
def value_of(factors: Factors, factor: int, bits: Int8[np.ndarray, " nodes"]) -> float:
    state = 0
    for item in range(factors.nodes.starts[factor], factors.nodes.starts[factor + 1]):
        state = 2 * state + bits[factors.nodes.items[item]]
    return factors.values[factors.offsets[factor] + state]


@in_place
def flip(bits: Int8[np.ndarray, " nodes"], sites: Rows, group: int) -> None:
    for item in range(sites.starts[at(group)], sites.starts[at(group + 1)]):
        bits[at(sites.items[at(item)])] ^= 1


@inner
def bits_at(path: Path, sites: Rows, times: np.ndarray) -> Int8[np.ndarray, "times nodes"]:
    """The bits at each of some rising times."""
    found, bits, kink = np.empty((len(times), len(path.bits)), np.int8), path.bits.copy(), 0
    for row, time in enumerate(times):
        while kink < len(path.times) and path.times[kink] < time:
            flip(bits, sites, path.groups[kink])
            kink += 1
        for node in range(len(bits)):
            found[row, node] = bits[node]
    return found

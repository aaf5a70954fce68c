"""A penalty for the machine of a circuit, proved from norms of its gates with no contraction.

Softening adds `d B` to each gate G, where `d = exp(-penalty)`. With `S = sum |B| / |G|`, the state
`psi` on n sites moves by at most `2**(n/2) prod |G| expm1(d S)`. That product overshoots `|psi|` at
every gate. But let the circuit repeat `P = X Y` m times, with X positive definite and Y symmetric.
Then P is symmetric in the metric of X, where its norm is its Perron root r, and no entry is
negative, whence `|P**m 1| >= r**m`. So `r**m` cancels, and only one step and the ends overshoot.
"""

import math
from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from stoqjax.machines import HBM
from stoqjax.quantum.conversions.gates import Gate, read_gates, square_root


class _Logs(NamedTuple):
    """Logarithms that describe a gate, made symmetric, and add over a product of gates.

    `floor` is its least diagonal entry, `zeros` and `ones` its first and last, and `skew` the most
    that making it symmetric changed an entry.
    """

    norm: float
    floor: float
    zeros: float
    ones: float
    condition: float
    skew: float


class _Repeat(NamedTuple):
    """A circuit of `n_steps` steps `X Y`, between other gates."""

    x: list[Gate]
    y: list[Gate]
    n_steps: int


def transfer_penalty(hbm: HBM, epsilon: float) -> float:
    """A penalty that adds at most `epsilon <= 1/2` of Z; infinite unless this is a circuit's state.

    The machine may be that of the amplitude or its square. A finite answer also proves Z > 0.
    """
    root = square_root(hbm)
    found = read_gates(root or hbm)
    if found is None:
        return math.inf
    gates, tables = found
    uses = Counter(gates)
    shapes = {gate: (gate.table, len(gate.flipped)) for gate in uses}
    measured = {shape: _measure(tables[shape[0]], shape[1]) for shape in set(shapes.values())}

    def total(counts: Counter[Gate]) -> _Logs:
        rows = [count * np.array(measured[shapes[gate]][0]) for gate, count in counts.items()]
        return _Logs(*sum(rows, np.zeros(len(_Logs._fields))).tolist())

    whole = total(uses)
    # World lines that all stay at 0, or at 1, bound |psi| from below in any circuit.
    loss = whole.norm - max(whole.zeros, whole.ones)
    if repeat := _find_repeat(gates):
        skipped = Counter((repeat.x + repeat.y) * (repeat.n_steps - 1))
        rest = total(uses - skipped)
        loss = min(loss, rest.norm - rest.floor + total(Counter(repeat.x)).condition)
    # A sum of amplitudes lies between |psi| and 2**(n/2) |psi|.
    loss += hbm.n_visible * math.log(2) / (2 if root else 1)
    # Z and the forbidden weight are both sums of products of entries, with no signs.
    loss += 4 * whole.skew
    leaks = [math.log(count) + measured[shapes[gate]][1] for gate, count in uses.items()]
    # The 3 covers the square, the higher orders in d, and rounding.
    return max(loss + float(np.logaddexp.reduce(leaks)) + math.log(3 / epsilon), 1.0)


def _measure(table: np.ndarray, n_flipped: int) -> tuple[_Logs, float]:
    """Also gives `log(|B| / |G|)`. Entries are relative to the largest."""
    size = 1 << n_flipped
    given = (table - table.min()).reshape(size, size, -1).transpose(2, 0, 1)
    forbidden = np.isinf(given)
    if not np.array_equal(forbidden, forbidden.swapaxes(1, 2)):
        return _Logs(0.0, -math.inf, -math.inf, -math.inf, math.inf, math.inf), 0.0
    energies = (given + given.swapaxes(1, 2)) / 2
    skew = np.abs(given[~forbidden] - energies[~forbidden]).max()
    values = np.linalg.eigvalsh(np.exp(energies.min() - energies))
    rounding = 1e-14 * size * values.max()
    largest, least = values.max() + rounding, values.min() - rounding
    norm = math.log(largest) - energies.min()
    condition = math.log(largest / least) if least > 0 else math.inf
    diagonal = -energies.diagonal(axis1=1, axis2=2).ravel()
    logs = _Logs(norm, diagonal.min(), diagonal[0], diagonal[-1], condition, skew)
    if not forbidden.any():
        return logs, -math.inf
    return logs, math.log(forbidden.sum(axis=2).max()) - given[~forbidden].max() - norm


def _find_repeat(gates: list[Gate]) -> _Repeat | None:
    """The steps of a second-order circuit. X is its outer layer, of which half comes first."""
    flips = [gate for gate in gates if gate.flipped]
    # The last two steps may have been read in another order.
    period = _period(flips[len(flips) // 4 : 3 * len(flips) // 4])
    if not period:
        return None
    start = len(flips) // 4
    while start and flips[start - 1] == flips[start - 1 + period]:
        start -= 1

    # Diagonal gates move back to the start of their step, unless a flip is in the way.
    diagonals: defaultdict[int, list[Gate]] = defaultdict(list)
    last_step: dict[int, int] = {}
    blocked, position = set(), -start
    for gate in gates:
        step = position // period
        if gate.flipped:
            last_step.update(dict.fromkeys(gate.flipped, step))
            position += 1
        else:
            diagonals[step].append(gate)
            if any(last_step.get(site) == step for site in gate.controls):
                blocked.add(step)

    first, between, count = flips[start : start + period], sorted(diagonals[1]), 0
    while (
        flips[start + count * period : start + (count + 1) * period] == first
        and sorted(diagonals[count + 1]) == between
        and not blocked & {count, count + 1}
    ):
        count += 1
    split = max(period - start, 0)
    x, y = first[split:] + between, first[:split]
    return _Repeat(x, y, count) if count and _is_palindrome(x) and _is_palindrome(y) else None


def _period(gates: list[Gate]) -> int:
    """The least shift that maps the list onto itself, by Knuth, Morris and Pratt's borders."""
    borders, length = [0], 0
    for gate in gates[1:]:
        while length and gate != gates[length]:
            length = borders[length - 1]
        length += gate == gates[length]
        borders.append(length)
    return len(gates) - length


def _is_palindrome(gates: list[Gate]) -> bool:
    """Whether the reverse order differs only by swaps of gates that flip no site of each other."""
    histories: defaultdict[int, list[Counter[Gate]]] = defaultdict(lambda: [Counter()])
    for gate in gates:
        for site in gate.controls:
            histories[site][-1][gate] += 1
        for site in gate.flipped:
            histories[site] += [Counter([gate]), Counter()]
    return all(history == history[::-1] for history in histories.values())

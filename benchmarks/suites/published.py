"""Ground states by `measure`'s chains, against published Heisenberg and Rydberg values."""

import math
import time
from typing import Any

from benchmarks import qmc, references
from benchmarks.runs import Run


def _compare(
    hamiltonian: Any, wanted: dict[str, Any], rtol: dict[str, float], published: dict[str, tuple]
) -> dict[str, float]:
    """`published` has a value, its error, and the factor that brings ours to its units."""
    import jax

    import stoqjax as sx

    start = time.process_time()
    found = sx.measure(jax.random.key(0), hamiltonian, wanted, rtol, method="chains")
    figures = {"CPU s": time.process_time() - start}
    for name, (truth, doubt, factor) in published.items():
        value, error = factor * float(found[name].value), abs(factor) * float(found[name].error)
        figures |= {name: value, f"{name} error": error, f"{name} published": truth}
        figures[f"{name} errors off"] = (value - truth) / math.hypot(error, doubt)
    return figures


def heisenberg_torus(side: int) -> dict[str, float]:
    """In the units of `sum S.S`: -E/N, S(pi, pi) = N <m_z^2>, and <S_z S_z> across the torus."""
    import stoqjax as sx

    n, wanted, rtol = side**2, {}, {"energy": 1e-4}
    published = {"energy": (*references.HEISENBERG_ENERGIES[side], -1 / (4 * n))}
    if side in references.HEISENBERG_STRUCTURE_FACTORS:
        opposite = (qmc.positions(side) + side // 2) % side @ [side, 1]
        strings = [("ZZ", pair, 1 / n) for pair in enumerate(opposite.tolist())]
        wanted["S"] = sx.observables.order(qmc.pattern("Heisenberg", side))
        wanted["C"] = sx.Hamiltonian.from_paulis(strings)
        published["S"] = *references.HEISENBERG_STRUCTURE_FACTORS[side], n / 4
        published["C"] = *references.HEISENBERG_FARTHEST_CORRELATIONS[side], 1 / 4
        rtol |= {"S": 5e-3, "C": 1e-2}
    return _compare(qmc.hamiltonian("Heisenberg", side), wanted, rtol, published)


def heisenberg(shape: list[int], periodic: bool, energy: float) -> dict[str, float]:
    import stoqjax as sx

    hamiltonian = sx.xxz(sx.lattice(*shape, periodic=periodic))
    return _compare(hamiltonian, {}, {"energy": 1e-4}, {"energy": (energy, 0, 1)})


def stiffness() -> dict[str, float]:
    import stoqjax as sx

    torus = sx.lattice(32, 32, periodic=True)
    wanted = {"rho": sx.observables.stiffness(torus)}
    published = {"rho": (*references.HEISENBERG_32X32_STIFFNESS, 1 / 4)}
    return _compare(sx.xxz(torus), wanted, {"rho": 0.02}, published)


def rydberg(side: int) -> dict[str, float]:
    published = {"energy": (references.RYDBERG_ENERGIES[side], 0, 1 / side**2)}
    return _compare(qmc.hamiltonian("Rydberg", side), {}, {"energy": 1e-3}, published)


RUNS = [
    Run(f"Heisenberg {side}x{side}", "stoqjax", f"{__name__}:heisenberg_torus", {"side": side})
    for side in references.HEISENBERG_ENERGIES
]
RUNS += [
    Run(case, "stoqjax", f"{__name__}:heisenberg", {"shape": shape, "periodic": wraps, "energy": e})
    for case, shape, wraps, e in [
        ("Heisenberg 6x8", [6, 8], True, references.HEISENBERG_6X8_ENERGY),
        ("Heisenberg chain of 200", [200], False, references.HEISENBERG_OPEN_200_ENERGY),
    ]
]
RUNS += [
    Run(f"Rydberg {side}x{side}", "stoqjax", f"{__name__}:rydberg", {"side": side})
    for side in references.RYDBERG_ENERGIES
]
RUNS += [Run("Heisenberg 32x32, stiffness", "stoqjax", f"{__name__}:stiffness")]

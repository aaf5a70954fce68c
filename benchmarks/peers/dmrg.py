"""TeNPy's and block2's DMRG, with the symmetries that they offer.

Each is told the true energy and a bond that suffices, and stops after the first sweep that is
accurate enough. So neither pays for an error bar, a second start or a test of convergence.
"""

import math
import tempfile
import time
from typing import Any

MOST_SWEEPS = 30


def tenpy(
    model: str, shape: list[int], truth: float, rtol: float, bond: int, steps: int = 4
) -> dict[str, float]:
    """`steps` caps Lanczos iteration, which is quicker than the default of 20."""
    from tenpy import MPS, TwoSiteDMRGEngine

    start = time.process_time()
    built, product = _tenpy_model(model, shape, rtol)
    state = MPS.from_product_state(
        built.lat.mps_sites(), product, unit_cell_width=built.lat.mps_unit_cell_width
    )
    options = {
        "trunc_params": {"chi_max": bond, "svd_min": 1e-10},
        "lanczos_params": {"N_max": steps},
        "diag_method": "lanczos",
        "combine": True,
    }
    engine = TwoSiteDMRGEngine(state, built, options)
    seconds, error, sweeps = time.process_time() - start, math.inf, 0
    while error > rtol and sweeps < MOST_SWEEPS:
        start = time.process_time()
        engine.sweep()
        seconds, sweeps = seconds + time.process_time() - start, sweeps + 1
        error = abs(built.H_MPO.expectation_value(state) / truth - 1)
    return {"CPU seconds": seconds, "true error": float(error), "sweeps": sweeps}


def _tenpy_model(model: str, shape: list[int], rtol: float) -> tuple[Any, list[str]]:
    from tenpy import Chain, CouplingModel, MPOModel, SpinHalfSite, SpinModel, TFIModel

    n_sites = math.prod(shape)
    lattice = {"lattice": "Chain", "L": n_sites}
    if len(shape) == 2:
        lattice = {"lattice": "Square", "Lx": shape[1], "Ly": shape[0], "bc_y": "open"}
    if model == "tfim":
        field = 1.0 if len(shape) == 1 else 3.0
        return TFIModel(lattice | {"J": 1.0, "g": field, "conserve": "parity"}), ["up"] * n_sites
    if model == "heisenberg":
        built = SpinModel(lattice | {"Jx": 4.0, "Jy": 4.0, "Jz": 4.0, "conserve": "Sz"})
        return built, [("up", "down")[sum(site) % 2] for site in built.lat.order]
    site = SpinHalfSite(conserve=None)
    site.add_op("N", [[1.0, 0.0], [0.0, 0.0]])
    atoms = CouplingModel(Chain(n_sites, site))
    atoms.add_onsite(0.5, 0, "Sigmax")
    atoms.add_onsite(-1.5, 0, "N")
    for apart in range(1, n_sites):
        if (strength := (1.2 / apart) ** 6) > rtol / 4:  # The rest is below the tolerance.
            atoms.add_coupling(strength, 0, "N", 0, "N", apart)
    return MPOModel(atoms.lat, atoms.calc_H_MPO()), [("up", "down")[i % 2] for i in range(n_sites)]


def block2(n_sites: int, truth: float, rtol: float, bond: int) -> dict[str, float]:
    """The critical Ising chain. A first run, which is not timed, finds how many sweeps it needs."""
    with tempfile.TemporaryDirectory() as scratch:
        energies = _block2_energies(scratch, n_sites, rtol, bond, MOST_SWEEPS, truth)
        sweeps = next(
            (i for i, energy in enumerate(energies, 1) if abs(energy / truth - 1) <= rtol),
            len(energies),
        )
        start = time.process_time()
        energy = _block2_energies(scratch, n_sites, rtol, bond, sweeps, 0.0)[-1]
        seconds = time.process_time() - start
    return {"CPU seconds": seconds, "true error": abs(energy / truth - 1), "sweeps": sweeps / 2}


def _block2_energies(
    scratch: str, n_sites: int, rtol: float, bond: int, sweeps: int, settled: float
) -> list[float]:
    from pyblock2.driver.core import DMRGDriver, SymmetryTypes

    driver = DMRGDriver(scratch=scratch, symm_type=SymmetryTypes.SGB, n_threads=1)
    driver.initialize_system(n_sites=n_sites, pauli_mode=True)
    driver.bw.b.Random.rand_seed(1)
    terms = driver.expr_builder()
    for site in range(n_sites):
        terms.add_term("X", [site], -1.0)
        if site:
            terms.add_term("ZZ", [site - 1, site], -1.0)
    mpo = driver.get_mpo(terms.finalize(adjust_order=False), iprint=0)
    state = driver.get_random_mps(tag="KET", bond_dim=bond, nroots=1)
    options = {"bond_dims": [bond], "noises": [0.0], "thrds": [1e-6], "iprint": 0}
    driver.dmrg(mpo, state, n_sweeps=sweeps, tol=abs(settled) * rtol / 10, **options)
    return [float(energies[0]) for energies in driver.get_dmrg_results()[2]]

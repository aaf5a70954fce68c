from functools import partial

import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
import pytest
from scipy.sparse.linalg import eigsh

import stoqjax as sx
from tests.ground.covering import assert_covers
from tests.interruptions import Chunks
from tests.oracles import (
    FreeFermions,
    all_bits,
    dense_paulis,
    dense_terms,
    lowest_state,
    random_terms,
)

KEY = jax.random.key(0)
paulis = sx.Hamiltonian.from_paulis


def squared_magnetisation(bits):
    return jnp.mean(2 * bits - 1) ** 2


def correlations(bits):
    return (2 * bits[0] - 1) * (2 * bits[1:4] - 1)


@pytest.mark.parametrize(
    ("hamiltonian", "energy"),
    [
        (sx.tfim(sx.lattice(10), 1.0), -12.381489999654734),
        (sx.tfim(sx.lattice(16, periodic=True), 1.0), -2 / np.sin(np.pi / 32)),
        (sx.xxz(sx.lattice(2)), -3.0),
        (sx.tfim(sx.lattice(1), -2.0), -2.0),
        (sx.tfim(sx.lattice(5), 0.0), -4.0),
        (paulis([("", (), 1.5)], n_sites=3), 1.5),
    ],
)
def test_small_systems_are_exact(hamiltonian, energy):
    result = sx.measure(KEY, hamiltonian)
    assert result.method == "exact"
    assert_covers(result["energy"], energy, 1e-10)


@pytest.mark.parametrize("seed", range(8))
def test_exact_observables_are_in_the_users_basis(seed):
    rng = np.random.default_rng(seed)
    flipped = dense_paulis([("Z" * 3, rng.choice(6, 3, replace=False), 1)], 6)
    matrix = flipped @ dense_terms(random_terms(rng, 6, 5), 6) @ flipped
    energy, state = lowest_state(matrix)
    strings = [("X", (1,), 1), ("YY", (4, 0), 0.5), ("XZ", (2, 3), -2)]
    wanted = {"mixed": paulis(strings), "zz": correlations}
    result = sx.measure(KEY, sx.Hamiltonian.from_terms([(range(6), matrix)]), wanted)
    assert_covers(result["energy"], energy, 1e-10)
    assert_covers(result["mixed"], state @ dense_paulis(strings, 6) @ state, 1e-6)
    assert_covers(result["zz"], state**2 @ np.array([correlations(x) for x in all_bits(6)]), 1e-4)


def test_a_degenerate_ground_space_gives_the_projection_of_plus():
    ferromagnet = sx.xxz(sx.lattice(6), coupling=-1)
    result = sx.measure(KEY, ferromagnet, {"x": paulis([("X", (2,), 1)])})
    assert result["x"].value == pytest.approx(1)


@pytest.mark.parametrize(
    ("hamiltonian", "energy"),
    [
        (sx.tfim(sx.lattice(64, periodic=True), 1.0), -2 / np.sin(np.pi / 128)),
        (sx.tfim(sx.lattice(6, 6, periodic=True), 3.0), -115.232707303718),
        (sx.tfim(sx.lattice(12, 12), 3.0), -457.041866),
    ],
)
def test_published_ising_energies(hamiltonian, energy):
    result = sx.measure(KEY, hamiltonian, method="chains", guided=False)
    assert result.method == "chains"
    assert_covers(result["energy"], energy, 1e-3)


_RNG = np.random.default_rng(0)
CHAINS = {
    "disordered": (_RNG.uniform(0.2, 2, 40), _RNG.uniform(-2, 2, 39)),
    "antiferromagnetic": (np.full(40, -1.2), np.full(39, -1.0)),
    "ordered": (np.full(40, 0.4), np.ones(39)),
}
CHAIN_OBSERVABLES = {
    "x": paulis([("X", (20,), 1)]),
    "z": paulis([("Z", (7,), 1)]),
    "zz": correlations,
}


@pytest.mark.parametrize("method", [None, "chains"])
@pytest.mark.parametrize("name", CHAINS)
def test_chains_against_free_fermions(name, method):
    oracle, hamiltonian = FreeFermions(*CHAINS[name]), sx.tfim(nx.path_graph(40), *CHAINS[name])
    result = sx.measure(KEY, hamiltonian, CHAIN_OBSERVABLES, {"zz": 0.1}, method=method)
    assert_covers(result["energy"], oracle.energy, 1e-3)
    assert_covers(result["x"], oracle.x(20), 0.1)
    assert_covers(result["z"], 0.0, atol=0.03)
    assert_covers(result["zz"], [oracle.zz(0, j) for j in (1, 2, 3)], 0.1)


def test_a_weak_bond_between_ordered_regions_is_given_time_to_act():
    fields, couplings = np.full(8, 0.2), np.array([1, 1, 1, 0.01, 1, 1, 1])
    wanted = {"ends": paulis([("ZZ", (0, 7), 1)])}
    result = sx.measure(KEY, sx.tfim(nx.path_graph(8), fields, couplings), wanted, method="chains")
    assert_covers(result["ends"], FreeFermions(fields, couplings).zz(0, 7), 0.05)


@pytest.mark.parametrize("unit", [1e-24, 1e20])
@pytest.mark.parametrize("guided", [False, True])
def test_the_unit_of_energy_does_not_matter(unit, guided):
    ring = unit * sx.tfim(sx.lattice(32, periodic=True), 1.0)
    energy = sx.measure(KEY, ring, method="chains", guided=guided)["energy"]
    assert_covers(energy, -2 * unit / np.sin(np.pi / 64), 1e-3)


def test_a_tolerance_by_name_is_met():
    ring = sx.tfim(sx.lattice(32, periodic=True), 1.0)
    result = sx.measure(
        KEY, ring, {"m2": squared_magnetisation}, rtol={"m2": 0.02}, method="chains"
    )
    assert_covers(
        result["m2"], FreeFermions(np.ones(32), np.ones(32)).squared_magnetisation(), 0.02
    )


@pytest.mark.parametrize(
    "hamiltonian",
    [
        sx.Hamiltonian.from_terms(random_terms(np.random.default_rng(1), 6, 4)),
        paulis(
            [("X", (i,), -0.8) for i in range(5)]
            + [
                ("XXX", (0, 1, 2), -0.6),
                ("XZ", (3, 4), 0.5),
                ("ZZZ", (1, 3, 4), 1),
                ("Z", (0,), 0.4),
            ]
        ),
        sx.rydberg(np.arange(8.0), rabi=2, detuning=1, c6=4, cutoff=2),
    ],
)
@pytest.mark.slow
def test_chains_against_dense_diagonalisation(hamiltonian):
    energy, state = lowest_state(hamiltonian.to_sparse().toarray())
    strings = [("XX", (0, 1), 1), ("XZ", (2, 3), 1), ("", (), 0.5)]
    wanted = {"op": paulis(strings)}
    result = sx.measure(KEY, hamiltonian, wanted, 5e-3, atol={"op": 0.1}, method="chains")
    assert_covers(result["energy"], energy, 5e-3)
    assert_covers(
        result["op"], state @ dense_paulis(strings, hamiltonian.n_sites) @ state, atol=0.1
    )


# Hard-core bosons on a triangular strip, with a chemical potential.
BOSONS = sx.xxz(nx.circulant_graph(10, [1, 2]), -0.5, -0.3) + paulis(
    [("Z", (site,), 0.15) for site in range(10)]
)


@pytest.mark.parametrize(
    ("hamiltonian", "seed"),
    [
        (sx.xxz(sx.lattice(3, 4), anisotropy=0.5), 0),
        (BOSONS, 0),
        (BOSONS, 1),
    ],
)
@pytest.mark.slow
def test_hopping_is_sampled_by_loops(hamiltonian, seed):
    (energy,), state = eigsh(hamiltonian.to_sparse(), 1, which="SA")
    hop = paulis([("XX", (0, 1), 1), ("YY", (0, 1), 1)], n_sites=hamiltonian.n_sites)
    wanted, rtol = {"hop": hop, "filling": jnp.mean}, {"energy": 5e-3, "hop": 0.05}
    result = sx.measure(jax.random.key(seed), hamiltonian, wanted, rtol, method="chains")
    assert_covers(result["energy"], energy, 5e-3)
    assert_covers(result["hop"], state[:, 0] @ hop.to_sparse() @ state[:, 0], 0.05)
    filling = state[:, 0] ** 2 @ all_bits(hamiltonian.n_sites).mean(axis=1)
    assert_covers(result["filling"], filling, 0.03)


def test_a_narrow_classical_model_is_contracted():
    couplings = np.random.default_rng(0).uniform(0.5, 2, 59) * np.resize([1, -1, -1], 59)
    result = sx.measure(KEY, sx.tfim(nx.path_graph(60), 0.0, couplings))
    assert result.method == "contraction"
    assert_covers(result["energy"], -np.abs(couplings).sum(), 1e-3)


@pytest.mark.parametrize(("guided", "rtol"), [(False, 3e-3), (True, 3e-4)])
@pytest.mark.slow
def test_error_bars_are_calibrated(guided, rtol):
    """A small version of the calibration benchmark, on rings that share their programs."""
    disorder = np.random.default_rng(0).uniform(0.7, 1.3, (2, 32))
    ring, runs = nx.cycle_graph(32), []
    for fields, couplings in [np.ones((2, 32)), (np.full(32, 1.6), np.ones(32)), disorder]:
        bonds = {(site, (site + 1) % 32): value for site, value in enumerate(couplings)}
        hamiltonian, truth = sx.tfim(ring, fields, bonds), FreeFermions(fields, couplings).energy
        for _ in range(10):
            result = sx.measure(
                jax.random.key(len(runs)), hamiltonian, rtol=rtol, method="chains", guided=guided
            )
            energy = result["energy"]
            runs.append((energy.value - truth, energy.error, result.choices["energy"].noise))
    misses, errors, noises = np.reshape(runs, (3, 10, 3)).transpose(2, 0, 1)
    scatter = np.sqrt(np.mean(np.var(misses / noises, axis=1, ddof=1)))
    assert np.mean(np.abs(misses) < 2 * errors) >= 0.85
    assert np.sqrt(np.mean((misses / errors) ** 2)) < 1.3
    # The stated noise is the scatter between keys, and the systematic errors do not swamp it.
    assert 0.6 < scatter < 1.3
    assert np.median(errors / noises) < 1.6


def test_what_no_move_can_handle_is_refused_at_once():
    torus = sx.lattice(6, 6, periodic=True)
    number = {node: index for index, node in enumerate(torus)}
    squares = [[number[(x + i) % 6, (y + j) % 6] for i, j in np.ndindex(2, 2)] for x, y in torus]
    rings = paulis([("XXXX", square, -1) for square in squares]) + sx.tfim(torus, 0.0)
    with pytest.raises(sx.TooLarge, match=r"sites \(\d+, \d+, \d+, \d+\) is neither a hop"):
        sx.measure(KEY, rings, beta=1.0)
    with pytest.raises(sx.TooLarge, match=r"'x' flips sites \(3,\), which changes a conserved"):
        sx.measure(KEY, sx.xxz(sx.lattice(41)), {"x": paulis([("X", (3,), 1)])}, method="chains")


def test_an_unaffordable_tolerance_raises_early_with_the_partial_result():
    ring = sx.tfim(sx.lattice(32, periodic=True), 1.0)
    with pytest.raises(sx.NotConverged, match="max_updates") as caught:
        sx.measure(KEY, ring, rtol=1e-7, method="chains")
    assert caught.value.partial.updates < 1e9
    assert_covers(caught.value.partial["energy"], -2 / np.sin(np.pi / 64), 1e-2)


def test_an_interrupted_run_resumes_bit_for_bit(tmp_path, monkeypatch):
    ring, path = sx.tfim(sx.lattice(32, periodic=True), 1.0), tmp_path / "run.stoq"
    chunks, measure = Chunks(monkeypatch), partial(sx.measure, method="chains", guided=False)
    unbroken, n_chunks = measure(KEY, ring), chunks.count
    chunks.stop = n_chunks + n_chunks // 2
    with pytest.raises(KeyboardInterrupt):
        measure(KEY, ring, checkpoint=path)
    assert measure(KEY, ring, checkpoint=path) == unbroken
    assert chunks.count == 2 * n_chunks + 1
    with pytest.raises(sx.InvalidInput, match="another key"):
        measure(jax.random.key(1), ring, checkpoint=path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rtol": 0}, "rtol"),
        ({"rtol": {"m": 0.1}}, "'m'"),
        ({"method": "fast"}, "method"),
        ({"observables": [correlations]}, "map names"),
        ({"observables": {"energy": correlations}}, "energy"),
        ({"observables": {"far": paulis([("Z", (9,), 1)])}}, "'far' has 10 sites"),
        ({"observables": {"branch": lambda x: 1 if x[0] else 0}}, "'branch' cannot be traced"),
        ({"observables": {"odd": lambda x: x @ jnp.ones(3)}}, "'odd' must turn 4 bits"),
        ({"observables": {"log": lambda x: jnp.log(x[0])}}, "'log' is NaN or infinite"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(sx.InvalidInput, match=message):
        sx.measure(KEY, sx.tfim(sx.lattice(4), 1.0), **arguments)

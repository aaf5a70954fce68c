"""Matrix products as a method of `measure` and `shots`."""

import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
import pytest

import stoqjax as sx
from benchmarks import free_fermions
from stoqjax.ground import measurement
from stoqjax.ground.methods import METHODS
from stoqjax.mps.dmrg import frames, sweeps
from stoqjax.mps.ground_state import ground_mps
from stoqjax.mps.model import Model
from stoqjax.observables import correlation, order
from tests.ground.covering import assert_covers
from tests.mps.test_parts import contracted
from tests.oracles import dense_terms, lowest_state, random_terms

KEY = jax.random.key(0)


def each(letters, n_sites, values, reach=1):
    """The string at every place along a chain."""
    rows = [range(i, i + reach * len(letters), reach) for i in range(n_sites)]
    rows = [tuple(row) for row in rows if row[-1] < n_sites]
    values = np.broadcast_to(values, len(rows))
    strings = [(letters, row, float(value)) for row, value in zip(rows, values, strict=True)]
    return sx.Hamiltonian.from_paulis(strings, n_sites)


def ising(couplings, fields):
    return sx.tfim(sx.lattice(len(fields)), fields, couplings)


BOSONS = sx.xxz(sx.lattice(12), anisotropy=0.4) + each("Z", 12, np.linspace(0, 2.5, 12))
SMALL = {
    "three-site terms": (
        sx.Hamiltonian.from_terms(random_terms(np.random.default_rng(1), 10, 6)),
        None,
    ),
    "a ladder, across its rungs": (sx.tfim(sx.lattice(2, 6), 2.0), None),
    "atoms": (sx.rydberg(np.arange(12), 1.0, 1.5, 1.2**6), None),
    "an even ring": (sx.xxz(sx.lattice(12, periodic=True), anisotropy=2.0), None),
    "an odd chain, with two ground states": (sx.xxz(sx.lattice(11)), None),
    "a ferromagnet, with two": (sx.xxz(sx.lattice(10), -1.0, 1.5), None),
    "bosons at a chemical potential": (BOSONS, None),
    "bosons of a fixed number": (BOSONS, 3),
    "a parity": (each("XX", 11, -1) + each("YY", 11, -0.3) + each("Z", 11, 0.9), None),
    "a parity and a flip": (each("XX", 11, -1) + each("YY", 11, -0.3) + each("ZZ", 11, 0.5), None),
    "two sites": (sx.tfim(sx.lattice(2), 0.5), None),
}


@pytest.mark.parametrize(("hamiltonian", "ones"), SMALL.values(), ids=SMALL)
def test_against_diagonalisation(hamiltonian, ones):
    n_sites = hamiltonian.n_sites
    observables = {
        "zz": correlation("ZZ", [(0, j) for j in range(n_sites)]),
        "xy": correlation("XX+YY", [(j, 1) for j in range(n_sites)]),
        "x": each("X", n_sites, 1.0),
        "z": each("Z", n_sites, 1.0),
        "string": each("X" * min(n_sites, 5), n_sites, 1.0),
        "m4": order((-1.0) ** np.arange(n_sites), 4),
    }
    atol = dict.fromkeys(observables, 1e-5)
    found = sx.measure(KEY, hamiltonian, observables, 1e-9, atol=atol, ones=ones, method="mps")
    exact = sx.measure(KEY, hamiltonian, observables, ones=ones, method="exact")
    assert found.method == "mps"
    for name, (value, error) in ((n, (e.value, e.error)) for n, e in exact.items()):
        assert np.all(abs(found[name].value - value) <= 3 * found[name].error + error), name
        assert np.max(found[name].error) <= atol.get(name, 1e-9 * abs(exact["energy"].value))


def barrier():
    return np.ones(63), np.where(abs(np.arange(64) - 31.5) < 4, 3.5, 0.3)


def disorder():
    rng = np.random.default_rng(32)
    return rng.random(63), rng.random(64)


@pytest.mark.parametrize(("chain", "ends"), [(barrier, 0.910), (disorder, 0.181)])
def test_tiny_gaps_with_default_settings(chain, ends):
    pairs = np.array([(0, 63), (13, 45)])
    found = sx.measure(KEY, ising(*chain()), {"zz": correlation("ZZ", pairs), "z": each("Z", 1, 1)})
    truth = free_fermions.zz(*chain(), pairs)
    assert truth[0] == pytest.approx(ends, abs=1e-3)
    assert_covers(found["zz"], truth, atol=1e-3)
    assert abs(found["z"].value) < 1e-12


@pytest.mark.parametrize(
    ("power", "number"),
    [
        (4, 6),
        (2, 154),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [(2, 16), (2, 8011), (1.5, 20022)]
        ),
    ],
)
def test_weak_links_and_far_clusters_that_both_starts_could_miss(power, number):
    chain = free_fermions.critical_chain(power, number)
    n_sites = len(chain[1])
    pairs = np.stack(np.triu_indices(n_sites, 1), axis=1)[:: n_sites // 16]
    found = sx.measure(KEY, ising(*chain), {"zz": correlation("ZZ", pairs)}, method="mps")
    assert_covers(found["zz"], free_fermions.zz(*chain, pairs), atol=5e-3)


def test_a_ring_of_heisenberg_spins_is_left_to_world_lines_and_a_ladder_is_not():
    def first(graph):
        wanted = {"m2": order(np.ones(64))}
        problem = measurement.problem_of("measure", KEY, sx.xxz(graph), wanted, *[None] * 5)
        tolerances = problem.observables.tolerances(1e-3, None)
        return min(METHODS, key=lambda method: method.forecast(problem, tolerances)).name

    assert (first(sx.lattice(64, periodic=True)), first(sx.lattice(32, 2))) == ("chains", "mps")


@pytest.mark.parametrize("rtol", [1e-4, 1e-8])
def test_the_bond_follows_the_tolerance(rtol):
    found = sx.measure(KEY, sx.tfim(sx.lattice(64), 1.0), rtol=rtol, method="mps")
    assert_covers(found["energy"], 1 - 1 / np.sin(np.pi / 258), rtol)


def test_a_long_row_of_atoms():
    found = sx.measure(KEY, sx.rydberg(np.arange(51), 1.0, 1.5, 1.2**6), rtol=1e-7)
    assert found["energy"].value == pytest.approx(-43.852163, abs=1e-5)  # TeNPy.


def test_localised_bosons_find_their_number_and_places():
    rng = np.random.default_rng(5)
    fields = rng.uniform(-1.5, 1.5) + 2 * rng.uniform(-1, 1, 40)
    levels, orbitals = np.linalg.eigh(-2 * (np.diag(fields) + np.eye(40, k=1) + np.eye(40, k=-1)))
    hamiltonian = sx.xxz(sx.lattice(40), -1.0, 0.0) + each("Z", 40, fields)
    found = sx.measure(KEY, hamiltonian, {"z": each("Z", 1, 1.0)}, 1e-6, method="mps")
    assert_covers(found["energy"], fields.sum() + levels[levels < 0].sum(), 1e-6)
    assert_covers(found["z"], 1 - 2 * np.sum(orbitals[0, levels < 0] ** 2), atol=1e-3)


@pytest.mark.parametrize(("steepness", "tilt", "ones"), [(30, 0.3, 7), (60, 2.0, 6)])
def test_a_fixed_number_of_bosons_is_shared_between_wells(steepness, tilt, ones):
    places = np.linspace(-1, 1, 50)
    fields = tilt * places - steepness * (places**2 - 0.5) ** 2
    levels = np.linalg.eigvalsh(-2 * (np.diag(fields) + np.eye(50, k=1) + np.eye(50, k=-1)))
    hamiltonian = sx.xxz(sx.lattice(50), -1.0, 0.0) + each("Z", 50, fields)
    found = sx.measure(KEY, hamiltonian, rtol=1e-7, ones=ones, method="mps")
    assert_covers(found["energy"], fields.sum() + levels[:ones].sum(), 1e-7)


def test_separate_parts_flip_separately():
    hamiltonian = sx.tfim(nx.disjoint_union(sx.lattice(20), sx.lattice(20)), 0.1)
    found = sx.measure(
        KEY, hamiltonian, {"zz": correlation("ZZ", [(0, 19), (0, 39)])}, method="mps"
    )
    assert_covers(found["zz"], [0.99, 0], atol=1e-6)


def test_both_neel_states_count():
    hamiltonian = sx.xxz(sx.lattice(40), anisotropy=6.0)
    wanted = {f"m{power}": order((-1.0) ** np.arange(40), power) for power in (1, 2)}
    found = sx.measure(KEY, hamiltonian, wanted, method="mps")
    assert abs(found["m1"].value) < 1e-6
    assert found["m2"].value > 0.8


@pytest.mark.parametrize(
    ("hamiltonian", "cause"),
    [
        (ising(np.where(np.arange(31) == 15, 1e-18, 1), np.full(32, 0.05)), "disagree|rounding"),
        (sx.tfim(sx.lattice(24, periodic=True), 0.1, -1) + each("Z", 24, 0.3), "disagree"),
        (sx.xxz(sx.lattice(12), -1.0), "sectors"),
    ],
    ids=["a gap below rounding", "two crystals", "a multiplet"],
)
def test_what_cannot_be_established_is_refused_but_its_energy_is_given(hamiltonian, cause):
    wanted = {"z": each("Z", 1, 1), "zz": correlation("ZZ", [(0, hamiltonian.n_sites - 1)])}
    with pytest.raises(sx.NotConverged, match=cause) as caught:
        sx.measure(KEY, hamiltonian, wanted, method="mps")
    energy = sx.measure(KEY, hamiltonian, rtol=1e-6, method="mps")["energy"]
    assert_covers(energy, caught.value.partial["energy"].value, 1e-6)


def test_functions_of_the_bits_use_samples():
    hamiltonian = sx.tfim(sx.lattice(12), 0.9) + each("Z", 12, 0.02)
    wanted = {"abs": lambda bits: jnp.abs(jnp.mean(1.0 - 2 * bits.astype(float))), "n": lambda b: b}
    found = sx.measure(KEY, hamiltonian, wanted, {"abs": 2e-3}, method="mps")
    exact = sx.measure(KEY, hamiltonian, wanted)
    assert_covers(found["abs"], exact["abs"].value, 2e-3)
    assert_covers(found["n"], exact["n"].value, 0.02)
    with pytest.raises(sx.InvalidInput, match="NaN"):
        sx.measure(KEY, hamiltonian, {"f": lambda bits: 1 / bits[0].astype(float)}, method="mps")


def test_shots_of_a_critical_chain():
    found = sx.shots(KEY, sx.tfim(sx.lattice(48), 1.0), 40_000)
    spins, pairs = 1.0 - 2 * found.visible, np.array([(0, 47), (10, 30), (23, 24)])
    assert found.diagnostics.method == "mps"
    truth = free_fermions.zz(np.ones(47), np.ones(48), pairs)
    np.testing.assert_allclose(spins[:, pairs].prod(axis=2).mean(axis=0), truth, atol=0.02)
    assert abs(spins.mean()) < 0.02


def test_shots_keep_the_number_of_ones():
    assert set(sx.shots(KEY, BOSONS, 500, ones=5, method="mps").visible.sum(axis=1)) == {5}


def test_the_state_is_within_its_stated_error():
    hamiltonian = sx.tfim(sx.lattice(2, 4), 2.0) + each("Z", 8, 0.1)
    found = ground_mps(Model(hamiltonian), 1e-2)
    truth = np.abs(lowest_state(dense_terms(hamiltonian.terms, 8))[1])
    assert np.linalg.norm(contracted(found.state) - truth) <= found.error <= 1e-2


@pytest.mark.slow
def test_limits_name_their_cause():
    with pytest.raises(sx.NotConverged, match="max_updates"):
        sx.measure(KEY, sx.xxz(sx.lattice(6, 6)), rtol=1e-9, method="mps", max_updates=3e8)
    with pytest.raises(sx.NotConverged, match="neither beta"):
        sx.measure(KEY, BOSONS, beta=1.0, method="mps")


def test_a_resumed_call_gives_the_same_result(tmp_path, monkeypatch):
    calls, sweep = [], sweeps.Sweeper.sweep

    def interrupted(*arguments):
        calls.append(None)
        if len(calls) == stop:
            raise KeyboardInterrupt
        return sweep(*arguments)

    def run(**options):
        wanted = {"z": each("Z", 12, 1.0), "first": lambda bits: bits[0]}
        found = sx.measure(KEY, BOSONS, wanted, method="mps", **options)
        return [(estimate.value, estimate.error) for estimate in found.values()]

    monkeypatch.setattr(sweeps.Sweeper, "sweep", interrupted)
    stop = None
    expected, total = run(), len(calls)
    stop = 2 * total - 2
    with pytest.raises(KeyboardInterrupt):
        run(checkpoint=tmp_path / "run")
    assert run(checkpoint=tmp_path / "run") == expected
    assert len(calls) - stop < total / 3


@pytest.mark.parametrize(
    "name",
    [
        "a ladder, across its rungs",
        pytest.param("bosons of a fixed number", marks=pytest.mark.slow),
    ],
)
def test_a_card_runs_the_same_code(name, monkeypatch):
    hamiltonian, ones = SMALL[name]
    monkeypatch.setenv("STOQJAX_HARDWARE", "accelerator")
    monkeypatch.setattr(frames, "FEWEST_CARD_STATES", 12 if ones is None else 20)
    found = sx.measure(KEY, hamiltonian, rtol=1e-5, ones=ones, method="mps")
    assert_covers(found["energy"], sx.measure(KEY, hamiltonian, ones=ones)["energy"].value, 1e-5)

import jax
import numpy as np
import pytest

import stoqjax as sx
from stoqjax.quantum.local_energy import scaled
from stoqjax.quantum.signs import stoquastic_form
from stoqjax.variational import descent, reconfiguration
from stoqjax.variational.ansatz import bit_form, spin_form
from stoqjax.variational.sectors import likely_count, with_count
from stoqjax.variational.setup import set_up
from stoqjax.variational.symmetry import symmetry_group
from tests.lowering import assert_lowers_for_cuda
from tests.oracles import all_bits, lowest_state, random_terms

KEY = jax.random.key(0)
RING = sx.tfim(sx.lattice(6, periodic=True), 1.0)
RANDOM = sx.Hamiltonian.from_terms(random_terms(np.random.default_rng(0), 6, 3))


def true_energy(wavefunction, hamiltonian, signs=()):
    with jax.enable_x64(True):
        psi = np.asarray(sx.exact.probabilities(wavefunction))
    psi = psi * (-1.0) ** all_bits(hamiltonian.n_sites)[:, list(signs)].sum(axis=1)
    return psi @ hamiltonian.to_sparse() @ psi / (psi @ psi)


@pytest.mark.parametrize(
    ("sizes", "hamiltonian", "options", "gap"),
    [
        ([6, 12], RANDOM, {}, 2e-3),
        ([6, 6, 3], RING, {}, 1e-4),
        ([6, 12], RANDOM, {"method": "chains", "samples": 64}, 1e-2),
        ([6, 6, 6, 6], RING, {"method": "chains", "symmetry": "translation"}, 3e-3),
        ([6, 6], sx.xxz(sx.lattice(6)), {"method": "chains"}, 2e-3),
    ],
)
def test_the_energy_is_low_and_is_that_of_the_machine(sizes, hamiltonian, options, gap):
    machine = sx.RBM.init(KEY, *sizes) if len(sizes) == 2 else sx.DBM.init(KEY, sizes)
    fitted = sx.fit_ground_state(KEY, machine, hamiltonian, max_steps=400, **options)
    energy = true_energy(fitted.wavefunction, hamiltonian, fitted.signs)
    lowest, state = lowest_state(hamiltonian.to_sparse().toarray())
    assert type(fitted.machine) is type(machine)
    assert abs(fitted.energy.value - energy) < 4 * fitted.energy.error
    assert 0 <= 1 - energy / lowest < gap
    assert np.abs(sx.exact.probabilities(fitted.distribution) - state**2).sum() / 2 < 0.1
    assert fitted.history["energy"][0] > energy


def test_the_number_of_ones_is_searched_for():
    field = sx.Hamiltonian.from_paulis([("Z", (i,), -2.3) for i in range(6)])
    hamiltonian, machine = sx.xxz(sx.lattice(6)) + field, sx.RBM.init(KEY, 6, 6)
    fitted = sx.fit_ground_state(KEY, machine, hamiltonian, method="chains", max_steps=200)
    lowest, state = lowest_state(hamiltonian.to_sparse().toarray())
    assert likely_count(stoquastic_form(hamiltonian)[0]) != fitted.ones
    assert fitted.ones == all_bits(6)[np.abs(state).argmax()].sum()
    assert fitted.energy.value == pytest.approx(lowest, rel=1e-3)
    found = np.bincount(fitted.sample(KEY, 4000) @ (1 << np.arange(6))[::-1], minlength=64)
    assert np.abs(found / 4000 - state**2).sum() / 2 < 0.05


def test_states_too_rare_to_be_seen_are_in_the_error():
    classical, machine = sx.tfim(sx.lattice(6), 0.0), sx.RBM.init(KEY, 6, 6)
    fitted = sx.fit_ground_state(KEY, machine, classical, method="chains", rtol=1e-3)
    energy = true_energy(fitted.wavefunction, classical)
    assert abs(fitted.energy.value - energy) < 4 * fitted.energy.error < 0.01


def test_the_sampled_step_is_the_exact_one():
    rng = np.random.default_rng(0)
    weights, biases = rng.normal(0, 0.7, (6, 3)), [rng.normal(0, 0.3, size) for size in (6, 3)]
    dbm, stoquastic = sx.DBM.from_arrays([weights], biases), stoquastic_form(RANDOM)[0]
    seed, local, steps = np.uint32([1, 2]), scaled(stoquastic).local, []
    for method in ("exact", "chains"):
        ansatz, state = set_up(seed, dbm, stoquastic, None, None, 20_000, method)
        task = reconfiguration.Task(ansatz, local, seed, np.int32(8), *np.float32([0, 10]))
        assert_lowers_for_cuda(reconfiguration.descend.function, task, state)
        ((state, _, _),) = reconfiguration.descend(task, [state])
        task = task._replace(seed=seed + 9, count=np.int32(1), rate=np.float32(1e-3))
        steps.append(np.asarray(reconfiguration.descend(task, [state])[0][0].direction))
    # Heavy damping turns the step into the gradient, which finite differences give.
    first = ansatz.parameters(spin_form(dbm))
    energies = [
        [
            true_energy(bit_form(ansatz.layers(first + sign * 1e-4 * unit)), RANDOM)
            for sign in (1, -1)
        ]
        for unit in np.eye(len(first))
    ]
    gradient = np.diff(energies)[:, 0]
    for step in steps:
        assert step @ gradient / np.linalg.norm(step) / np.linalg.norm(gradient) > 0.99


def test_the_torus_with_translations():
    torus = sx.tfim(sx.lattice(6, 6, periodic=True), 3.0)
    fitted = sx.fit_ground_state(KEY, sx.RBM.init(KEY, 36, 72), torus, symmetry="translation")
    assert fitted.converged
    assert fitted.energy.value == pytest.approx(-115.232707303718, rel=6e-5)
    grid = np.asarray(fitted.wavefunction.weights).reshape(6, 6, 72)
    np.testing.assert_allclose(np.sort(grid[0, 0]), np.sort(grid[2, 3]))


@pytest.mark.parametrize(
    ("shape", "symmetry", "order"),
    [
        ((12,), "translation", 12),
        ((3, 4), "translation", 12),
        ((5,), [[1, 2, 3, 4, 0], [4, 3, 2, 1, 0]], 10),
    ],
)
def test_symmetry_groups(shape, symmetry, order):
    assert len(symmetry_group(sx.tfim(sx.lattice(*shape, periodic=True), 1), symmetry)) == order


@pytest.mark.parametrize(("n_sites", "ones"), [(5, 0), (8, 8), (40, 3), (40, 35)])
def test_a_fixed_count_leaves_the_binomial_number_of_states(n_sites, ones):
    from math import comb, log

    machine = with_count(sx.HBM.from_factors(n_sites, 0, []), ones)
    assert sx.exact.log_z(machine) == pytest.approx(log(comb(n_sites, ones)), abs=1e-4)


def test_an_interrupted_fit_resumes_and_saves(tmp_path):
    def fit(**options):
        machine, settings = sx.RBM.init(KEY, 6, 12), {"method": "chains", "samples": 64}
        return sx.fit_ground_state(KEY, machine, RANDOM, max_steps=100, **settings, **options)

    def interrupt(history):
        if len(history["step"]) > 40:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit(checkpoint=tmp_path / "run.stoq", callback=interrupt)
    sx.save(tmp_path / "fitted.stoq", fit(checkpoint=tmp_path / "run.stoq"))
    resumed, unbroken = sx.load(tmp_path / "fitted.stoq"), fit()
    np.testing.assert_array_equal(resumed.machine.weights, unbroken.machine.weights)
    assert resumed.energy == unbroken.energy
    assert len(fit(callback=lambda history: True).history["step"]) == descent.CHUNK_STEPS


@pytest.mark.parametrize("hamiltonian", [RANDOM, sx.xxz(sx.lattice(6), anisotropy=0.5)])
def test_tuned_steps_beat_every_even_step(hamiltonian):
    tuned, signs = sx.tune_steps(hamiltonian, 2), stoquastic_form(hamiltonian)[1]
    assert tuned.energy == pytest.approx(true_energy(tuned.circuit, hamiltonian, signs), rel=1e-5)
    for step in (0.1, 0.2, 0.4, 0.8):
        plain = sx.trotter(hamiltonian, step, 2)
        assert tuned.energy < true_energy(plain, hamiltonian, signs)
        assert len(tuned.circuit) == len(plain)


@pytest.mark.parametrize(
    ("sizes", "options", "message"),
    [
        ((5, 6), {}, "5 visible nodes"),
        ((6, 4), {"symmetry": "translation"}, "multiple of 6"),
        ((6, 6), {"symmetry": [1, 0, 2, 3, 4, 5]}, "changes the Hamiltonian"),
        ((6, 6), {"symmetry": [[0, 1], [1]]}, "permutations of the 6 sites"),
        ((6, 6), {"ones": 3}, "hopping conserves"),
        ((6, 6), {"method": "chains", "samples": 10**8}, "past the limit"),
    ],
)
def test_bad_arguments_are_named(sizes, options, message):
    with pytest.raises(sx.StoqjaxError, match=message):
        sx.fit_ground_state(KEY, sx.RBM.init(KEY, *sizes), RING, **options)

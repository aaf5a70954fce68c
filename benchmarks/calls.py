"""A call of every public function and command, as a function of a size.

Inputs are irregular and seeded, and no default was tuned to them. Each builder returns the call.
"""

import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jax
import numpy as np

import stoqjax as sx

KEY = jax.random.key(7)
Builder = Callable[[int], Callable[[], object]]
# By name: the sizes (small, usual, and ten times that where the cost is not exponential), what the
# size counts, and the builder.
CALLS: dict[str, tuple[tuple[int, ...], str, Builder]] = {}


def strip(n: int) -> np.ndarray:
    """The edges of a lattice of width 5 with a tenth of its bonds missing."""
    edges = np.array([(i, i + step) for step in (1, 5) for i in range(n - step)])
    return edges[(np.random.default_rng(1).random(len(edges)) > 0.1) | (np.diff(edges)[:, 0] == 1)]


def ising(n: int) -> sx.Ising:
    rng, edges = np.random.default_rng(2), strip(n)
    return sx.Ising.from_arrays(rng.normal(0, 0.3, n), edges, rng.normal(0, 0.4, len(edges)))


def strings(n: int) -> list:
    rng = np.random.default_rng(3)
    bonds = [("ZZ", tuple(edge), -rng.uniform(0.3, 1)) for edge in strip(n).tolist()]
    return bonds + [("X", (site,), -rng.uniform(2, 3)) for site in range(n)]


def quantum(n: int) -> sx.Hamiltonian:
    return sx.Hamiltonian.from_paulis(strings(n))


def circuit(n: int) -> sx.Circuit:
    return sx.trotter(quantum(n), 0.1, 10)


def rbm(n: int, hidden: int | None = None) -> sx.RBM:
    weights = np.random.default_rng(4).normal(0, 2 / np.sqrt(n), (n, hidden or n // 2))
    return sx.RBM.from_arrays(weights, -weights.sum(axis=1) / 2, -weights.sum(axis=0) / 2)


def dbm(n: int) -> sx.DBM:
    first, second = rbm(n), rbm(n // 2)
    biases = first.visible_bias, first.hidden_bias + second.visible_bias, second.hidden_bias
    return sx.DBM.from_arrays([first.weights, second.weights], biases)


def rows(count: int, n: int = 60) -> np.ndarray:
    """A mixture of seven noisy patterns."""
    rng = np.random.default_rng(5)
    patterns = rng.random((7, n)) < 0.3
    return (patterns[rng.integers(7, size=count)] ^ (rng.random((count, n)) < 0.1)).astype(np.int8)


def saved(name: str, value: object) -> str:
    writers = {
        ".stoq": sx.save,
        ".evid": sx.io.write_uai_evidence,
        ".uai": sx.io.write_uai,
        ".csv": partial(np.savetxt, fmt="%d", delimiter=","),
        ".txt": lambda path, terms: Path(path).write_text(
            "\n".join(
                f"{value} [{' '.join(map('{}{}'.format, letters, sites))}]"
                for letters, sites, value in terms
            )
        ),
    }
    writers[Path(name).suffix](name, value)
    return name


def command(*arguments: object) -> None:
    words = [sys.executable, "-m", "stoqjax", *map(str, arguments)]
    subprocess.run(words, check=True, stdout=subprocess.DEVNULL)


def draw(name: str, value: object) -> None:
    import matplotlib.pyplot as plt

    getattr(sx.plot, name)(value).figure.savefig("figure.png")
    plt.close()


def simulator() -> object:
    return sx.dwave.SimulatedQPU(seed=0)


def schedule(n: int) -> str:
    s = np.linspace(0, 1, n)
    np.savetxt("s.csv", np.c_[s, 6 * (1 - s), 9 * s], delimiter=",", header="s,A,B", comments="")
    return "s.csv"


def on_simulator(name: str, n: int) -> Callable[[], object]:
    return partial(getattr(sx.dwave, name), KEY, ising(n), simulator(), n=2000)


def add(sizes: tuple[int, ...], unit: str, **builders: Builder) -> None:
    CALLS.update({name: (sizes, unit, builder) for name, builder in builders.items()})


def add_each(sizes: tuple[int, ...], unit: str, arguments: Callable, names: str) -> None:
    """Functions of `sx`, by their dotted names, that take the same arguments."""
    for name in names.split():
        CALLS[name] = sizes, unit, partial(_bound, name, arguments)


def _bound(name: str, arguments: Callable, size: int) -> Callable[[], object]:
    function = sx
    for part in name.split("."):
        function = getattr(function, part)
    return partial(function, *arguments(size))


WIDE, NARROW, ROWS = (11, 3000, 30_000), (11, 130, 1300), (50, 7000, 70_000)

add_each(WIDE, "sites", lambda n: [n], "lattice")
add_each(WIDE, "sites", lambda n: [sx.lattice(n), 1.3], "tfim xxz")
add_each(NARROW, "atoms", lambda n: [np.arange(n) * 1.1, 2.0, 1.0, 3.0], "rydberg")
add_each(WIDE, "sites", lambda n: [strings(n)], "Hamiltonian.from_paulis io.from_qiskit")
add_each(WIDE, "sites", lambda n: [quantum(n).terms], "Hamiltonian.from_terms")
add_each(WIDE, "sites", lambda n: [quantum(n), 0.1, 10], "trotter")
add_each(
    WIDE, "sites", lambda n: [circuit(n)], "to_hbm square to_dbm to_ising to_boltzmann_machine"
)
add_each(WIDE, "nodes", lambda n: [ising(n)], "to_rbm parent_hamiltonian dwave.to_bqm")
add_each(WIDE, "nodes", lambda n: [ising(n), "dbm"], "convert")
add_each(WIDE, "sites", lambda n: [sx.parent_hamiltonian(ising(n))], "is_frustration_free")
add_each(NARROW, "sites", lambda n: [quantum(n)], "ground_state ground_state_size")
add_each(NARROW, "sites", lambda n: [KEY, quantum(n)], "measure")
add_each((6, 20, 200), "sites", lambda n: [quantum(n), 1], "tune_steps")
add_each((7, 33), "sites", lambda n: [KEY, sx.RBM.init(KEY, n, n), quantum(n)], "fit_ground_state")
add_each(NARROW, "sites", lambda n: [KEY, sx.parent_hamiltonian(ising(n)), 1000], "walk")

EXACT = "exact.cost exact.log_z exact.marginals exact.factor_marginals exact.most_likely"
add_each(WIDE, "nodes", lambda n: [ising(n)], EXACT)
add_each(WIDE, "nodes", lambda n: [KEY, ising(n), 1000], "exact.sample sample")
add_each((7, 22), "nodes", lambda n: [rbm(n)], "exact.probabilities")
DISTANCES = "exact.total_variation exact.kl_divergence exact.fidelity"
add_each((7, 22), "nodes", lambda n: [rbm(n), ising(n)], DISTANCES)
add_each(ROWS, "rows", lambda n: [ising(60), rows(n)], "exact.log_prob exact.log_weight")
add_each(NARROW, "visible", lambda n: [KEY, rbm(n)], "estimate_log_z anneal_log_z")
add(
    WIDE,
    "nodes",
    run_chains=lambda n: partial(sx.run_chains, KEY, ising(n), chains=64, sweeps=200),
    temper=lambda n: partial(sx.temper, KEY, ising(n), ladders=8, sweeps=100),
)

add_each(ROWS, "rows", lambda n: [KEY, sx.RBM.init(KEY, 60, 23), rows(n)], "fit")
add_each(ROWS, "rows", lambda n: [rbm(60), rows(n)], "features free_energy pseudo_likelihood")
add_each(ROWS, "rows", lambda n: [KEY, rbm(60), rows(n)], "log_likelihood")
add_each(ROWS, "rows", lambda n: [KEY, dbm(60), rows(n)], "lower_bound")
add_each(ROWS, "rows", lambda n: [KEY, rbm(60), rows(n), rows(n)[::-1] == 1], "fill_in")

add_each(WIDE, "nodes", lambda n: [sx.dwave.to_bqm(ising(n))], "dwave.from_bqm")
add(
    (11, 40, 400),
    "nodes",
    **{f"dwave.{f}": partial(on_simulator, f) for f in ("sample", "compare")},
)
READS = "dwave.effective_beta dwave.reweight"
add_each(ROWS, "reads", lambda n: [KEY, ising(60), sx.sample(KEY, ising(60), n).visible], READS)
add_each(
    ROWS, "reads", lambda n: [ising(60), sx.sample(KEY, ising(60), n).visible], "dwave.fit_ising"
)

QPUS = 11, 40, 400
add_each(QPUS, "nodes", lambda n: [ising(n), simulator()], "dwave.find_embedding")
add_each(QPUS, "nodes", lambda n: [ising(n), simulator(), 1000], "dwave.estimate_qpu_seconds")
add_each(QPUS, "nodes", lambda n: [KEY, simulator(), n, n], "dwave.native_machine")
add_each(QPUS, "nodes", lambda n: [KEY, ising(n), simulator(), "gauges", [2, 4]], "dwave.sweep")
add_each((1,), "pause", lambda _: [0.4], "dwave.pause_schedule")
add_each(WIDE, "rows", lambda n: [schedule(n)], "dwave.read_energy_scales")
add_each(WIDE, "nodes", lambda n: [ising(n), schedule(1000), 0.4], "dwave.annealing_hamiltonian")

add_each(WIDE, "nodes", lambda n: ["a.evid", dict.fromkeys(range(n), 1)], "io.write_uai_evidence")
add_each(
    WIDE, "nodes", lambda n: [saved("a.evid", dict.fromkeys(range(n), 1))], "io.read_uai_evidence"
)
add_each(WIDE, "sites", lambda n: ["a.stoq", sx.to_hbm(circuit(n))], "save")
add_each(WIDE, "sites", lambda n: [saved("a.stoq", sx.to_hbm(circuit(n)))], "load")
add_each(WIDE, "nodes", lambda n: ["a.uai", ising(n)], "io.write_uai")
add_each(WIDE, "nodes", lambda n: [saved("a.uai", ising(n))], "io.read_uai io.read_model")
add_each(WIDE, "sites", lambda n: [saved("a.txt", strings(n))], "io.read_paulis")
add_each(ROWS, "rows", lambda n: [saved("a.csv", rows(n))], "io.read_samples")

for figure, sizes, unit, subject in [
    ("machine", NARROW, "nodes", ising),
    ("circuit", WIDE, "sites", circuit),
    ("filters", NARROW, "visible", rbm),
    ("samples", ROWS, "rows", rows),
    ("trace", ROWS, "draws", rows),
    ("convergence", ROWS, "draws", rows),
    ("learning_curve", ROWS, "steps", lambda n: {"step": np.arange(n), "energy": rows(n)[:, 0]}),
    ("comparison", QPUS, "nodes", lambda n: on_simulator("compare", n)()),
    (
        "sweep",
        QPUS,
        "nodes",
        lambda n: sx.dwave.sweep(KEY, ising(n), simulator(), "gauges", [2, 4]),
    ),
]:
    CALLS[f"plot.{figure}"] = sizes, unit, lambda n, f=figure, s=subject: partial(draw, f, s(n))

for name, sizes, unit, words in [
    ("ground-state", (10, 130, 1300), "sites", lambda n: [saved("a.txt", strings(n))]),
    ("logz", (10, 3000, 30_000), "nodes", lambda n: [saved("a.uai", ising(n))]),
    ("sample", (10, 3000, 30_000), "nodes", lambda n: [saved("a.uai", ising(n)), "-n", 1000]),
    ("convert", (10, 40, 400), "sites", lambda n: [saved("a.txt", strings(n)), "b.stoq"]),
    (
        "fit",
        ROWS,
        "rows",
        lambda n: [saved("a.csv", rows(n, 10)), "--hidden", 5, "-o", f"{n}.stoq"],
    ),
    ("qpu", (10, 40, 400), "nodes", lambda n: [saved("a.stoq", ising(n))]),
]:
    CALLS[f"stoqjax {name}"] = sizes, unit, lambda n, c=name, w=words: partial(command, c, *w(n))

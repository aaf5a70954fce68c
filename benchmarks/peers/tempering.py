"""Peers on hard models. Each uses every core, and neither set-up nor warm-up is timed."""

import dataclasses
import importlib
import itertools
import time

import numpy as np

from benchmarks.mixing import hard_model, rates
from benchmarks.peers.gibbs import CORES, on_threads


def _timed(function, arguments):
    start = time.perf_counter()
    results = on_threads(function, arguments)
    return time.perf_counter() - start, results


def _equilibrium(side, chains):
    """States of the torus that stoqjax has already brought to equilibrium."""
    import jax

    import stoqjax as sx

    n_nodes, edges, couplings = hard_model("torus", side)
    machine = sx.Ising.from_arrays(np.zeros(n_nodes), edges, couplings)
    bits = sx.run_chains(jax.random.key(0), machine, chains=chains, sweeps=100, kernel="cluster")
    return np.asarray(bits)


def _program(library, name, side):
    import jax.numpy as jnp

    from stoqjax import graphs

    package, models = (importlib.import_module(library + part) for part in ("", ".models"))
    n_nodes, edges, couplings = hard_model(name, side)
    nodes, colours = [package.SpinNode() for _ in range(n_nodes)], graphs.colour(n_nodes, edges)
    members = [np.flatnonzero(colours == colour) for colour in range(colours.max() + 1)]
    blocks = [package.Block([nodes[index] for index in part]) for part in members]
    pairs = [(nodes[a], nodes[b]) for a, b in edges.tolist()]
    model = models.IsingEBM(nodes, pairs, jnp.zeros(n_nodes), jnp.asarray(-couplings), jnp.ones(()))
    return package, model, models.IsingSamplingProgram(model, blocks, []), nodes, members


def block_gibbs(library: str, side: int, seconds: float) -> dict[str, float | str]:
    """THRML or hamon on the torus, with the generator and number of chains that sweep fastest."""
    import jax

    package, _, program, nodes, members = _program(library, "torus", side)
    starts, stride = _equilibrium(side, 8 * CORES).astype(bool), 100

    @jax.jit
    @jax.vmap
    def sweep(key, bits):
        state, schedule = [bits[part] for part in members], package.SamplingSchedule(stride, 1, 1)
        return package.sample_states(key, program, schedule, state, [], [package.Block(nodes)])[0][
            0
        ]

    def run(generator, chains, length):
        def thread(number):
            keys = jax.random.split(jax.random.key(number, impl=generator), (length, chains))
            draws = [starts[number * chains :][:chains]]
            for row in keys:
                draws.append(np.asarray(sweep(row, draws[-1])))
            return np.stack(draws[1:], axis=1)

        return _timed(thread, range(CORES))

    costs = {}
    for setting in itertools.product(["threefry2x32", "philox2x32"], [1, 8]):
        costs[setting] = min(run(*setting, 3)[0] for _ in range(2)) / 3
    generator, chains = min(costs, key=lambda setting: costs[setting] / setting[1])
    elapsed, draws = run(generator, chains, int(seconds / costs[generator, chains]))
    setting = f"{generator}, {chains * CORES} chains"
    return rates("torus", side, np.concatenate(draws), elapsed) | {"setting": setting}


def ocean(side: int, seconds: float) -> dict[str, float | str]:
    """The annealer held at the critical point, with Metropolis moves and a chain on each core."""
    import dimod
    from dwave.samplers import SimulatedAnnealingSampler

    n_nodes, edges, couplings = hard_model("torus", side)
    model = dimod.BQM.from_numpy_vectors(np.zeros(n_nodes), (*edges.T, couplings), 0.0, "SPIN")

    def run(sweeps, length):
        def thread(spins):
            draws, options = [spins[None]], {"beta_schedule_type": "custom"}
            for _ in range(length):
                reads = SimulatedAnnealingSampler().sample(
                    model,
                    initial_states=(draws[-1], range(n_nodes)),
                    beta_schedule=np.ones(sweeps),
                    **options,
                )
                draws.append(reads.record.sample[:, np.argsort(list(reads.variables))])
            return np.concatenate(draws[1:]) > 0

        return _timed(thread, starts)

    starts, stride = 2 * _equilibrium(side, CORES) - 1, 500
    overhead, length = run(1, 10)[0] / 10, int(seconds / run(stride, 1)[0])
    elapsed, draws = run(stride, length)
    figures = rates("torus", side, np.stack(draws), elapsed - length * overhead)
    return figures | {"setting": f"Metropolis, {CORES} chains"}


def hamon_tempering(side: int, hottest: float, seconds: float) -> dict[str, float | str]:
    """hamon's tuned ladder on each core, at the best of several numbers of sweeps between swaps."""
    import jax

    hamon, model, program, nodes, members = _program("hamon", "glass", side)
    rng = np.random.default_rng(0)

    def first_states(chains, *_):
        return [jax.numpy.asarray(rng.random((chains, len(part))) < 0.5) for part in members]

    start = time.perf_counter()
    tuned = hamon.autotune(
        jax.random.key(0),
        ebm=model,
        program=program,
        init_factory=first_states,
        clamp_state=[],
        sample_nodes=nodes,
        beta_range=(hottest, 1.0),
        compile_cache=False,
    )
    tuning, results = time.perf_counter() - start, []
    for generator, sweeps in [("threefry2x32", 4), *(("philox2x32", k) for k in (1, 2, 4, 8))]:
        plans = [dataclasses.replace(tuned, gibbs_steps_per_round=sweeps) for _ in range(CORES)]
        keys = jax.random.split(jax.random.key(1, impl=generator), (CORES, 1000))
        rounds = 8000 // sweeps

        def thread(number, plans=plans, keys=keys, rounds=rounds):
            draws, start = [], time.perf_counter()
            while time.perf_counter() - start < seconds:
                draws.append(np.asarray(plans[number].extend(keys[number, 1 + len(draws)], rounds)))
            return np.concatenate(draws), time.perf_counter() - start

        for plan, row in zip(plans, keys, strict=True):
            plan.sample(row[0], rounds)
            plan.extend(row[-1], rounds)
        parts = on_threads(thread, range(CORES))
        length = min(len(draws) for draws, _ in parts)
        elapsed = np.mean([taken * length / len(draws) for draws, taken in parts])
        figures = rates("glass", side, np.stack([draws[:length] for draws, _ in parts]), elapsed)
        setting = f"{tuned.n_chains} rungs, {sweeps} sweeps a swap, {generator}"
        results.append(figures | {"setting": setting, "set-up s": tuning})
    return max(results, key=lambda figures: figures["ESS/s"])

"""THRML, hamon, Ocean's annealer and a PyTorch loop, each at the best of several settings."""

import importlib
import itertools
import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from benchmarks.spin_models import best_colours, rbm_weights, spin_model, sweeps_for
from benchmarks.timing import first_and_warm

# Node updates in a timed call, by whether there is more than one chain.
UPDATES = {True: 3e7, False: 1e7}
# The best two of the six generators of JAX 0.12, and of the three that JAX 0.10 has.
GENERATORS = ("philox2x32", "philox4x32"), ("threefry2x32", "rbg")
CORES = os.cpu_count()


def on_threads(function, arguments):
    with ThreadPoolExecutor(len(arguments)) as pool:
        return list(pool.map(function, arguments))


def _best(rates: dict[str, float], chains: int) -> dict[str, float | str]:
    setting = max(rates, key=rates.get)
    return {f"M/s at {chains}": rates[setting] / 1e6, f"setting at {chains}": setting}


def block_gibbs(
    library: str, family: str, sizes: list[int], chain_counts: list[int], scale: float = 1
) -> dict[str, float | str]:
    """THRML or hamon, under `jit` and `vmap`, with the chains in one call or a share a thread.

    The best known colouring is handed over, and its time is not counted.
    """
    import jax

    package, models = (importlib.import_module(library + part) for part in ("", ".models"))
    fields, factors, couplings = spin_model(family, sizes)
    colours = best_colours(family, sizes, factors)
    try:
        jax.block_until_ready(jax.random.key(0, impl=GENERATORS[0][0]))
        generators = GENERATORS[0]
    except ValueError:
        generators = GENERATORS[1]

    start = time.perf_counter()
    nodes = [package.SpinNode() for _ in fields]

    def block(indices):
        return package.Block([nodes[index] for index in indices.tolist()])

    blocks = [block(np.flatnonzero(colours == colour)) for colour in range(colours.max() + 1)]
    terms = [
        models.SpinEBMFactor([package.Block(nodes)], jax.numpy.asarray(-fields)),
        models.SpinEBMFactor([block(part) for part in factors.T], jax.numpy.asarray(-couplings)),
    ]
    samplers = [models.SpinGibbsConditional()] * len(blocks)
    program = package.FactorSamplingProgram(package.BlockGibbsSpec(blocks, []), samplers, terms, [])
    building, compiling, figures = time.perf_counter() - start, [], {}

    def one_chain(sweeps, key):
        state = [jax.numpy.zeros(len(part.nodes), bool) for part in blocks]
        schedule = package.SamplingSchedule(sweeps, 1, 1)
        return package.sample_states(key, program, schedule, state, [], blocks)

    def call(run, shares):
        return on_threads(lambda keys: jax.block_until_ready(run(keys)), shares)

    for chains in chain_counts:
        # Both pad every node to the largest degree, which slows them on the uneven graph.
        updates = scale * UPDATES[chains > 1] / (10 if family == "uneven" else 1)
        sweeps, rates = sweeps_for(updates, len(fields), chains), {}
        run = jax.jit(jax.vmap(partial(one_chain, sweeps)))
        most = min(chains, CORES) if jax.default_backend() == "cpu" else 1
        for generator, threads in itertools.product(generators, sorted({1, most})):
            keys = jax.random.split(jax.random.key(0, impl=generator), chains)
            first, warm, _ = first_and_warm(partial(call, run, list(keys.reshape(threads, -1))))
            if chains == chain_counts[0] and threads == 1:
                compiling.append(first - warm)
            rates[f"{generator}, {threads} threads"] = chains * sweeps * len(fields) / warm
        figures |= _best(rates, chains)
    return {"build and compile s": building + min(compiling)} | figures


def ocean(family: str, sizes: list[int], chain_counts: list[int]) -> dict[str, float | str]:
    """The annealer held at one temperature, with a share of the reads on each core."""
    import dimod
    from dwave.samplers import SimulatedAnnealingSampler

    fields, edges, couplings = spin_model(family, sizes)
    model = dimod.BQM.from_numpy_vectors(fields, (*edges.T, couplings), 0.0, "SPIN")

    def seconds(rule, sweeps, shares):
        def run(reads):
            schedule = {"beta_schedule_type": "custom", "beta_schedule": np.ones(sweeps)}
            return SimulatedAnnealingSampler().sample(
                model, num_reads=reads, proposal_acceptance_criteria=rule, **schedule
            )

        start = time.perf_counter()
        on_threads(run, shares)
        return time.perf_counter() - start

    figures = {}
    for chains in chain_counts:
        sweeps, threads = sweeps_for(UPDATES[chains > 1], len(fields), chains), min(chains, CORES)
        shares = [chains // threads] * threads
        # The set-up of a call and of each read is taken off.
        overhead = min(seconds("Gibbs", 1, shares) for _ in range(2))
        rates = {
            f"{rule}, {threads} threads": (sum(shares) * sweeps * len(fields))
            / (seconds(rule, sweeps + 1, shares) - overhead)
            for rule in ("Gibbs", "Metropolis")
        }
        figures |= _best(rates, chains)
    return figures


def torch_device() -> str:
    """A card if PyTorch has one, on which it may then use tensor cores."""
    import torch

    torch.backends.cuda.matmul.allow_tf32 = True
    return "cuda" if torch.cuda.is_available() else "cpu"


def pytorch(sizes: list[int], chain_counts: list[int], scale: float = 1) -> dict[str, float | str]:
    """The usual float32 loop, with the better of two ways to draw and of two thread counts."""
    import torch

    device = torch_device()
    weights, visible_bias, hidden_bias = (
        torch.tensor(a, device=device) for a in rbm_weights(*sizes)
    )
    transposed = weights.T.contiguous()
    draws = {"bernoulli": torch.bernoulli, "rand": lambda p: torch.rand_like(p).lt_(p)}

    @torch.inference_mode()
    def run(draw, chains, sweeps):
        visible = torch.zeros(chains, sizes[0], device=device)
        for _ in range(sweeps):
            hidden = draw(torch.addmm(hidden_bias, visible, weights).sigmoid_())
            visible = draw(torch.addmm(visible_bias, hidden, transposed).sigmoid_())
        return visible.cpu()

    figures = {}
    for chains in chain_counts:
        sweeps, rates = sweeps_for(scale * (1e7 if chains > 1 else 1e6), sum(sizes), chains), {}
        for name, threads in itertools.product(draws, sorted({1, CORES})):
            torch.set_num_threads(threads)
            warm = first_and_warm(partial(run, draws[name], chains, sweeps))[1]
            rates[f"{name}, {threads} threads"] = chains * sweeps * sum(sizes) / warm
        figures |= _best(rates, chains)
    return figures

"""cotengra and Ocean's tree decomposition, on the models of `benchmarks.graphs`."""

import time

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import reverse_cuthill_mckee

from benchmarks.graphs import random_ising
from benchmarks.timing import first_and_warm

# cotengra's searches are random, so it is credited with the best figures of these attempts: its
# default, which refines its trees, and its plain accelerated search.
ATTEMPTS = ("auto", "auto", "auto", "random-greedy-128")


def cotengra_log_z(family: str, sizes: list[int], on_card: bool = False) -> dict[str, float]:
    """Each node is one index, and each edge one matrix with the fields folded in.

    With `on_card`, it is credited with the quicker of NumPy and its own program under `jax.jit`.
    """
    import cotengra

    fields, edges, couplings = random_ising(family, sizes)
    spins = np.array([-1.0, 1.0])
    degrees = np.bincount(edges.ravel(), minlength=len(fields))
    shares = np.exp(-np.outer(fields / np.maximum(degrees, 1), spins))
    arrays = [
        np.exp(-coupling * np.outer(spins, spins)) * np.outer(shares[a], shares[b])
        for (a, b), coupling in zip(edges, couplings, strict=True)
    ]
    isolated = np.log(shares[degrees == 0].sum(axis=1)).sum()
    inputs = [tuple(map(cotengra.get_symbol, edge)) for edge in edges.tolist()]
    dimensions = {index: 2 for pair in inputs for index in pair}

    def attempt(preset: str) -> dict[str, float]:
        start = time.perf_counter()
        search = cotengra.AutoOptimizer(cache=False) if preset == "auto" else preset
        tree = cotengra.array_contract_tree(inputs, (), dimensions, optimize=search)
        ordering = time.perf_counter() - start

        def log_z() -> float:
            if not overflows:
                return float(np.log(tree.contract(arrays)) + isolated)
            mantissa, exponent = tree.contract(arrays, strip_exponent=True)
            return float(np.log(mantissa) + exponent * np.log(10) + isolated)

        first, warm, value = first_and_warm(log_z)
        if on_card and not overflows:
            import jax

            compiled, placed = jax.jit(tree.contract), jax.device_put(arrays)
            warm = min(warm, first_and_warm(lambda: float(compiled(placed)))[1])
        width = tree.contraction_width()
        return {"width": width, "first s": ordering + first, "log Z s": warm, "log Z": value}

    # Rescaling costs cotengra a pass over each tensor, so it is on only where Z needs it.
    overflows = 0.8 * (np.abs(fields).sum() + np.abs(couplings).sum()) > np.log(np.finfo(float).max)
    attempts = list(map(attempt, ATTEMPTS))
    best = min(attempts, key=lambda figures: figures["log Z s"])
    return best | {"first s": min(figures["first s"] for figures in attempts)}


def ocean(family: str, sizes: list[int], n_samples: int) -> dict[str, float]:
    """Ocean compiles nothing, so each task runs once. Finding its order is not timed.

    On grids it is handed a diagonal sweep, which is far cheaper than its own min-fill order.
    """
    import dimod
    from dwave.samplers import TreeDecompositionSampler
    from dwave.samplers.tree.utilities import elimination_order_width, min_fill_heuristic

    fields, edges, couplings = random_ising(family, sizes)
    model = dimod.BQM.from_numpy_vectors(fields, (*edges.T, couplings), 0.0, "SPIN")
    adjacency = csr_array((np.ones(len(edges)), edges.T), shape=(len(fields),) * 2)
    sweep = reverse_cuthill_mckee(adjacency).tolist()
    width, order = min_fill_heuristic(model)
    if family == "grid":
        width, order = elimination_order_width(model, sweep), sweep
    figures = {"width": width}
    for name, n_reads, marginals in (("marginals s", 1, True), ("samples s", n_samples, False)):
        start = time.perf_counter()
        result = TreeDecompositionSampler().sample(
            model, num_reads=n_reads, elimination_order=order, beta=1.0, marginals=marginals
        )
        figures[name] = time.perf_counter() - start
    return figures | {"log Z": result.info["log_partition_function"]}

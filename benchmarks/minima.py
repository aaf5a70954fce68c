"""Problems for `minimize` and its peers, and the CPU time that it takes to reach an energy."""

import time
from functools import cache

import networkx as nx
import numpy as np


@cache
def problem(name: str) -> tuple[int, np.ndarray, np.ndarray]:
    """The nodes, edges and couplings of an Ising model without fields."""
    rng = np.random.default_rng(0)
    if name == "pegasus":
        from dwave.graphs import pegasus_graph

        graph = pegasus_graph(6)
    elif name == "glass":
        graph = nx.grid_graph([10, 10, 10], periodic=True)
    elif name == "sparse":
        graph = nx.gnm_random_graph(1000, 5000, 0)
    else:
        graph = nx.gnp_random_graph({"dense": 800, "large dense": 2000}[name], 0.5, 0)
    edges = np.array(nx.convert_node_labels_to_integers(graph).edges)
    is_cut = name not in ("glass", "pegasus")
    return len(graph), edges, np.ones(len(edges)) if is_cut else rng.choice([-1.0, 1.0], len(edges))


def time_to_target(name: str, target: float, calls: int = 20) -> dict[str, float]:
    """The mean over whole calls with default settings, after one that loads the compiled loops."""
    import jax

    import stoqjax as sx

    size, edges, couplings = problem(name)
    seconds = []
    for seed in range(calls + 1):
        # A machine of its own, so that no call finds a plan in a cache.
        key, order = jax.random.key(seed), np.random.default_rng(seed).permutation(len(edges))
        machine = sx.Ising.from_arrays(np.zeros(size), edges[order], couplings[order])
        start = time.process_time()
        sx.minimize(key, machine, target=target, progress=False)
        seconds.append(time.process_time() - start)
    warm = np.array(seconds[1:])
    return {"CPU s": warm.mean(), "error": warm.std(ddof=1) / calls**0.5, "first": seconds[0]}

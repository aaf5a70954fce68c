"""NetKet's variational RBM on the transverse-field Ising model.

NetKet is told the true answer and stopped as soon as its running mean is close enough, so it
pays nothing for deciding when to stop or for a final measurement.
"""

import time
from collections import deque

import netket as nk
import numpy as np
import optax
from jax.nn.initializers import normal

# Enough draws that the running mean's noise is below the tolerances used here.
RUNNING_MEAN_DRAWS = 4096


def time_to_accuracy(
    shape: list[int],
    periodic: bool,
    field: float,
    observable: str,
    truth: float,
    rtol: float,
    *,
    alpha: float,
    samples: int,
    learning_rate: float,
    diag_shift: float,
    sweep_size: int,
    symmetric: bool = True,
    hidden_bias: bool = False,
    momentum: float | None = None,
    init_scale: float = 0.01,
    seed: int = 0,
    limit_seconds: float = 600.0,
) -> dict[str, float | bool]:
    start = time.perf_counter()
    graph = nk.graph.Grid(shape, pbc=periodic)
    hilbert = nk.hilbert.Spin(0.5, graph.n_nodes)
    hamiltonian = nk.operator.IsingJax(hilbert, graph, h=field, J=-1.0, dtype=np.float32)
    # Without biases the state has the model's spin-flip symmetry, which speeds up learning.
    options = {
        "alpha": alpha,
        "param_dtype": np.float32,
        "use_visible_bias": False,
        "use_hidden_bias": hidden_bias,
        "kernel_init": normal(init_scale),
    }
    if symmetric:
        group = graph.translation_group() if periodic else graph.point_group()
        model = nk.models.RBMSymm(symmetries=group, **options)
    else:
        model = nk.models.RBM(**options)
    sampler = nk.sampler.MetropolisLocal(hilbert, n_chains=samples, sweep_size=sweep_size)
    state = nk.vqs.MCState(
        sampler, model, n_samples=samples, n_discard_per_chain=0, seed=seed, sampler_seed=seed
    )
    driver = nk.driver.VMC_SR(
        hamiltonian,
        optax.sgd(learning_rate),
        variational_state=state,
        diag_shift=diag_shift,
        momentum=momentum,
    )
    recent: deque[float] = deque(maxlen=RUNNING_MEAN_DRAWS // samples)
    result: dict[str, float | bool] = {}

    def keep_going(step: int, log: dict, _driver: object) -> bool:
        if observable == "energy":
            recent.append(float(log["Energy"].mean.real))
        else:
            recent.append(float(np.mean(np.mean(np.asarray(state.samples), axis=-1) ** 2)))
        value, seconds = float(np.mean(recent)), time.perf_counter() - start
        reached = len(recent) == recent.maxlen and abs(value / truth - 1) <= rtol
        result.update(seconds=seconds, value=value, reached=reached, steps=step + 1)
        return not reached and seconds < limit_seconds and bool(np.isfinite(value))

    driver.run(10**9, callback=keep_going, show_progress=False)
    return result

"""NetKet's variational RBM on the Ising model or, with no `field`, the Heisenberg model.

NetKet is told the true answer, and pays nothing for deciding when to stop or for a final
measurement. Two times are taken. "first touch" is when a short running mean first comes close
enough, which noise or divergence can cause. "seconds" is when the mean over the last fifth of the
run does and then stays so over a further third as many steps, which are not charged.
"""

import time

import netket as nk
import numpy as np
import optax
from jax.nn.initializers import normal

# Enough draws that the running mean's noise is below the tolerances used here.
RUNNING_MEAN_DRAWS = 4096


def time_to_accuracy(
    shape: list[int],
    periodic: bool,
    field: float | None,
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
    chains = {"n_chains": samples, "sweep_size": sweep_size}
    if field is None:
        hilbert = nk.hilbert.Spin(0.5, graph.n_nodes, total_sz=0)
        hamiltonian = nk.operator.Heisenberg(hilbert, graph, sign_rule=True, dtype=np.float32)
        sampler = nk.sampler.MetropolisExchange(hilbert, graph=graph, **chains)
    else:
        hilbert = nk.hilbert.Spin(0.5, graph.n_nodes)
        hamiltonian = nk.operator.IsingJax(hilbert, graph, h=field, J=-1.0, dtype=np.float32)
        sampler = nk.sampler.MetropolisLocal(hilbert, **chains)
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
    totals, times, window = [0.0], [0.0], RUNNING_MEAN_DRAWS // samples
    result: dict[str, float | bool] = {}

    def mean(first: int, last: int) -> float:
        return float((totals[last] - totals[first]) / (last - first))

    def is_close(first: int, last: int) -> bool:
        return 0 <= first < last and abs(mean(first, last) / truth - 1) <= rtol

    def keep_going(_step: int, log: dict, _driver: object) -> bool:
        if observable == "energy":
            totals.append(totals[-1] + float(log["Energy"].mean.real))
        else:
            totals.append(totals[-1] + np.mean(np.mean(np.asarray(state.samples), axis=-1) ** 2))
        times.append(time.perf_counter() - start)
        steps = len(totals) - 1
        if is_close(steps - window, steps):
            result.setdefault("first touch", times[-1])
        then = steps - max(window, steps // 4)
        reached = is_close(then - max(window, then // 5), then) and is_close(then, steps)
        seconds = times[then] if reached else times[-1]
        result.update(seconds=seconds, value=mean(max(then, 0), steps), reached=reached)
        return not reached and seconds < limit_seconds and bool(np.isfinite(log["Energy"].mean))

    driver.run(10**9, callback=keep_going, show_progress=False)
    return result

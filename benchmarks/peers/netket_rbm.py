"""NetKet's variational RBM on the Ising model or, with no `field`, the Heisenberg model.

NetKet is told the true answer, and pays nothing for deciding when to stop or for a final
measurement.
"""

import netket as nk
import numpy as np
import optax
from jax.nn.initializers import normal

from benchmarks.settling import Race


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
    race = Race(truth, rtol, samples, limit_seconds)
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

    def keep_going(_step: int, log: dict, _driver: object) -> bool:
        if observable == "energy":
            return not race.record(float(log["Energy"].mean.real))
        return not race.record(np.mean(np.mean(np.asarray(state.samples), axis=-1) ** 2))

    driver.run(10**9, callback=keep_going, show_progress=False)
    return race.result

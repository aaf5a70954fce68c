"""Annealed importance sampling for an RBM, as a plain PyTorch loop."""

import math
import time
from itertools import pairwise

import numpy as np

RUNS = 100


def torch_log_z(rbm, rows: np.ndarray) -> dict[str, float]:
    """Forward runs from the data's marginals, on the 14,500 steps of Salakhutdinov and Murray.

    The fields that weigh a step also draw it, so a step takes two products.
    """
    import torch
    from torch.nn.functional import softplus

    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    pieces = (0, 0.5, 500), (0.5, 0.9, 4000), (0.9, 1, 10_000)
    betas = [np.linspace(a, b, n, endpoint=False) for a, b, n in pieces]
    betas = np.append(np.concatenate(betas), 1.0).tolist()
    arrays = rbm.weights, rbm.visible_bias, rbm.hidden_bias, rows.mean(axis=0) * 0.99 + 0.005
    W, a, b, means = (torch.tensor(np.asarray(array), dtype=torch.float32) for array in arrays)
    base, transposed, start = torch.logit(means), W.T.contiguous(), time.perf_counter()

    def draw(log_odds):
        return torch.rand(log_odds.shape).lt_(log_odds.sigmoid_())

    with torch.inference_mode():
        visible, slope = draw(base.repeat(RUNS, 1)), a - base
        logs = torch.zeros(RUNS, dtype=torch.float64)
        for old, new in pairwise(betas):
            fields = torch.addmm(b, visible, W)
            scaled = new * fields
            logs += (softplus(scaled) - softplus(old * fields)).sum(1)
            logs += (new - old) * (visible @ slope)
            visible = draw(torch.addmm(base + new * slope, draw(scaled), transposed, alpha=new))
    seconds = time.perf_counter() - start
    logs = logs + softplus(base).sum() + len(b) * math.log(2) - float(rbm.offset)
    value = torch.logsumexp(logs, 0) - math.log(RUNS)
    error = (logs - value).exp().std() / math.sqrt(RUNS)
    figures = {"s": seconds, "log Z": float(value), "error": float(error)}
    return figures | {"sweeps/s": RUNS * (len(betas) - 1) / seconds}

"""RBM training by scikit-learn and by a PyTorch loop, both in float32 on every core."""

import time

import numpy as np

from benchmarks.datasets import exact_log_likelihood, mnist
from benchmarks.peers.gibbs import torch_device

WIDTH, HIDDEN, BATCH = 784, 500, 100


def sparse_rows(count: int) -> np.ndarray:
    """Rows as dense as MNIST's. The time of a step does not depend on their pattern."""
    return (np.random.default_rng(0).random((count, WIDTH)) < 0.13).astype(np.float32)


def sklearn_throughput(steps: int) -> dict[str, float]:
    from sklearn.neural_network import BernoulliRBM

    rows, seconds = sparse_rows(steps * BATCH), []
    for _ in range(2):
        start = time.perf_counter()
        BernoulliRBM(HIDDEN, batch_size=BATCH, n_iter=1, random_state=0).fit(rows)
        seconds.append(time.perf_counter() - start)
    return {"rows/s": len(rows) / min(seconds)}


def torch_throughput(sweeps: int, steps: int) -> dict[str, float]:
    """Persistent chains and plain gradient steps, with fused products and no autograd."""
    import torch

    torch.set_default_device(device := torch_device())
    batches = torch.from_numpy(sparse_rows(steps * BATCH)).to(device).split(BATCH)
    weights, a, b = 0.01 * torch.randn(WIDTH, HIDDEN), torch.zeros(WIDTH), torch.zeros(HIDDEN)
    chances, rate, seconds = torch.full((BATCH, HIDDEN), 0.5), 0.01 / BATCH, []

    def draw(chances: "torch.Tensor") -> "torch.Tensor":
        # Several times quicker on a CPU than torch.bernoulli.
        return torch.rand_like(chances).lt_(chances)

    for _ in range(2):
        start = time.perf_counter()
        for batch in batches:
            seen = torch.addmm(b, batch, weights).sigmoid_()
            for _ in range(sweeps):
                visible = draw(torch.addmm(a, draw(chances), weights.T).sigmoid_())
                chances = torch.addmm(b, visible, weights).sigmoid_()
            weights.addmm_(batch.T, seen, alpha=rate).addmm_(visible.T, chances, alpha=-rate)
            a.add_((batch - visible).sum(0), alpha=rate)
            b.add_((seen - chances).sum(0), alpha=rate)
        b.cpu()  # Waits for a card.
        seconds.append(time.perf_counter() - start)
    return {"rows/s": steps * BATCH / min(seconds)}


def sklearn_mnist(learning_rate: float, batch_size: int, epochs: int) -> dict[str, float]:
    from sklearn.neural_network import BernoulliRBM

    train, test = mnist("threshold")
    train = train.astype(np.float32)
    rbm = BernoulliRBM(
        16, learning_rate=learning_rate, batch_size=batch_size, n_iter=epochs, random_state=0
    )
    start = time.perf_counter()
    rbm.fit(train)
    seconds = time.perf_counter() - start
    parameters = rbm.components_.T, rbm.intercept_visible_, rbm.intercept_hidden_
    return {"s": seconds, "test": exact_log_likelihood(*parameters, test)}

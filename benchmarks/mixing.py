"""Hard models for the mixing suite, and one effective sample size for every contender."""

import numpy as np

from benchmarks.spin_models import spin_model


def hard_model(name: str, side: int) -> tuple[int, np.ndarray, np.ndarray]:
    """Nodes, edges and J of `E = sum J s s`: the critical torus, or a cubic +-1 glass at T = 1."""
    if name == "torus":
        edges = spin_model("torus", [side] * 2).factors
        return side**2, edges, np.full(len(edges), -np.log(1 + np.sqrt(2)) / 2)
    edges = spin_model("torus", [side] * 3).factors
    return side**3, edges, np.random.default_rng(0).choice([-1.0, 1.0], len(edges))


def effective_size(series: np.ndarray) -> float:
    """Of draws (chains, length), by Geyer's initial monotone sequence over all chains."""
    chains, length = series.shape
    spectrum = np.fft.rfft(series - series.mean(axis=1, keepdims=True), 2 * length)
    within = np.fft.irfft(np.abs(spectrum) ** 2)[:, :length].mean(axis=0) / length
    between = series.mean(axis=1).var(ddof=1)
    correlations = 1 - (within[0] - within) * length / (length - 1) / (within[0] + between)
    correlations[0] = 1
    pairs = correlations[: length // 2 * 2].reshape(-1, 2).sum(axis=1)
    kept = np.minimum.accumulate(pairs[: np.argmax(np.append(pairs, -1) < 0)])
    return chains * length / max(2 * kept.sum() - 1, 1)


def rates(name: str, side: int, bits: np.ndarray, seconds: float) -> dict[str, float]:
    """Effective samples a second of bits (chains, length, nodes), for the slowest quantity.

    Those are the energy and the size of the order parameter: the magnetisation on the torus, and in
    the glass the overlap with the lowest state drawn.
    """
    _, edges, couplings = hard_model(name, side)
    bits = np.asarray(bits, np.int8)
    broken = np.stack(
        [(chain[:, edges[:, 0]] ^ chain[:, edges[:, 1]]) @ couplings for chain in bits]
    )
    energies = couplings.sum() - 2 * broken
    lowest = bits[np.unravel_index(energies.argmin(), energies.shape)] * (name == "glass")
    order = np.abs(1 - 2 * (bits ^ lowest).mean(axis=2))
    size = min(effective_size(energies), effective_size(order))
    return {"ESS/s": size / seconds, "ESS": size, "s": seconds, "mean energy": energies.mean()}

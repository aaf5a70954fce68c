"""How well a machine explains rows: the exact likelihood if that is cheap, else a stand-in."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from stoqjax.arrays import Array
from stoqjax.runtime.ops import pad_rows
from stoqjax.training.compiling import Compiled
from stoqjax.training.forms import count_weights, uncentred
from stoqjax.training.network import softplus
from stoqjax.training.noise import Noise
from stoqjax.training.rows import Rows
from stoqjax.training.sums import Sum

SCORED_ROWS = 2048
_BLOCK = 256
# Terms of the pseudo-likelihood in one row, beyond which each block scores only some columns.
_TERMS_PER_ROW = 1 << 14


@dataclass(frozen=True)
class Scorer:
    """The mean log-likelihood of rows if both sums are given, else their pseudo-likelihood."""

    hidden: Sum | None
    total: Sum | None

    @property
    def name(self) -> str:
        return "log_likelihood" if self.total else "pseudo_likelihood"

    def __call__(self, machine: Any, *row_sets: Rows) -> list[float]:
        log_z = float(np.asarray(_log_totals(self.total, machine, None))[0]) if self.total else 0.0
        return [float(rows.shares @ self._rows(machine, rows.bits)) - log_z for rows in row_sets]

    def _rows(self, machine: Any, bits: np.ndarray) -> np.ndarray:
        # Every call scores the same columns with the same noise, so that scores can be compared.
        rng, width, scores = np.random.default_rng(0), bits.shape[1], []
        count = min(width, max(16, _TERMS_PER_ROW * width // max(count_weights(machine), 1)))
        for start in range(0, len(bits), _BLOCK):
            block = pad_rows(bits[start : start + _BLOCK], _BLOCK)
            if self.total:
                scores.append(_log_totals(self.hidden, machine, block))
            else:
                seed = rng.integers(1 << 32, size=2, dtype=np.uint32)
                columns = rng.permutation(width)[:count].astype(np.int32)
                scores.append(_pseudo_likelihoods(width, machine, seed, block, columns))
        return np.concatenate(scores, dtype=float)[: len(bits)]


@Compiled
@jax.default_matmul_precision("highest")
def _log_totals(plan: Sum, machine: Any, bits: Array) -> Array:
    return plan.log_totals(uncentred(machine), None if bits is None else bits.astype(float))


@Compiled
def _pseudo_likelihoods(
    width: int, machine: Any, seed: Array, bits: Array, columns: Array
) -> Array:
    network = uncentred(machine)
    states = network.infer(Noise(seed), bits.astype(float))
    return -width * softplus(network.flip_odds(states, columns)).mean(axis=1)

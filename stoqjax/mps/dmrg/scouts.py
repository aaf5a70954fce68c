"""Where the ones belong, from a rough state that may have any number of them.

Sweeps at a fixed number cannot carry a one through a barrier. A scout need not: it makes and
removes them on either side, at one chemical potential.
"""

from functools import partial

import numpy as np
from jaxtyping import Float

from stoqjax.errors import NotConverged
from stoqjax.mps import expectations
from stoqjax.mps.dmrg import starts
from stoqjax.mps.dmrg.sweeps import Sweep, Sweeper
from stoqjax.mps.dmrg.trials import Trials
from stoqjax.mps.model import Model
from stoqjax.mps.states import MPS
from stoqjax.mps.strings import PAULI
from stoqjax.mps.symmetries import NONE

_NAME, _BOND, _FLOOR = "scout", 8, 1e-6
# A transverse field, as a share of the hopping, lets every level fill or empty. Then it is removed.
_SCHEDULE = ((0.2, 1), (0.02, 1), (0.0, 2))
_BISECTIONS, _MATCH = 16, 0.25


def counts_of(state: MPS, sites: np.ndarray) -> Float[np.ndarray, " cuts"]:
    """The mean numbers of ones among the first of these sites, from none to all."""
    strings = [((place, 1),) for place in state.places[sites].tolist()]
    means = expectations.string_means(state, strings)
    return np.append(0, np.cumsum([(1 - means[string]) / 2 for string in strings]))


class Scout:
    """`counts` are its mean numbers of ones up to each cut. The ground state is below `ceiling`."""

    def __init__(self, model: Model, store: Trials) -> None:
        self._model, self._store = model, store
        self._fields, reach, self._hopping = np.zeros(model.n_sites), np.zeros(model.n_sites), 0.0
        for string, value in model.paulis.items():
            if len(string) == 1:
                self._fields[string[0][0]] = value
            else:
                reach[[place for place, _ in string]] += abs(value)
            if any(letter > 1 for _, letter in string):
                self._hopping = max(self._hopping, abs(value))
        store.put(_NAME, partial(starts.disordered, model.uncharged, 0))
        if model.ones is None:
            self.ceiling = self._anneal(0.0)
        else:
            self.ceiling = np.inf
            self._fill(model.ones, float(reach.max()))

    def state(self) -> MPS:
        return self._store.chain(_NAME).dense(self._model.order.sites, NONE)

    def _fill(self, ones: int, reach: float) -> None:
        """Bisect the uniform field, which lies within the couplings' reach of the classical one."""
        field = -float(np.sort(self._fields)[-ones])
        for _ in range(_BISECTIONS):
            self._anneal(field)
            if abs(excess := self.counts[-1] - ones) < _MATCH:
                return
            reach /= 2
            field -= np.sign(excess) * reach
        raise NotConverged(
            f"matrix products cannot tell where {ones} ones belong, since barriers part them and "
            "no chemical potential gives that number; give beta, or a field that favours one place"
        )

    def _anneal(self, field: float) -> float:
        model, store = self._model, self._store
        for share, count in _SCHEDULE:
            mpo = model.uncharged.plus(field * PAULI[1] - share * self._hopping * PAULI[2])
            sweeper = partial(Sweeper, (mpo, mpo.mirrored()), bond=_BOND)
            sweeps = store.relax(_NAME, sweeper, partial(_floor, count))
        self.counts = store.ask(lambda: counts_of(self.state(), model.order.sites))
        return sweeps[-1].energy


def _floor(count: int, done: list[Sweep]) -> float | None:
    return _FLOOR if len(done) < count else None

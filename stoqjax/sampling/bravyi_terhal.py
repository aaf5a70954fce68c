"""`walk`: samples of a frustration-free ground state, from the Hamiltonian's terms alone."""

import math
from typing import Any, NamedTuple

import numpy as np
from jax.tree_util import Partial

from stoqjax.arrays import Array, Key, positive_number, whole_number
from stoqjax.errors import InvalidInput, NotConverged, TooLarge
from stoqjax.machines.hbm import checked_states
from stoqjax.machines.topology import Topology
from stoqjax.quantum import Hamiltonian, frustration
from stoqjax.quantum.charges import share_charges
from stoqjax.quantum.projectors import GroundSpaces, ground_spaces
from stoqjax.quantum.signs import stoquastic_form
from stoqjax.runtime.hardware import hardware
from stoqjax.runtime.random import Seed, fork, generator, random_bits, seed_of
from stoqjax.runtime.runner import Runner
from stoqjax.sampling.independent import MAX_SAMPLE_BYTES
from stoqjax.sampling.kernels.protocol import Chains, Sweeping
from stoqjax.sampling.kernels.term_moves import TermMoves, Trail, local_moves, rates
from stoqjax.sampling.recorder import Ones, Recorder
from stoqjax.sampling.samples import Diagnostics, Samples
from stoqjax.stats.independence import DRAWS, Tally, watched_pairs

# Correlations between successive draws that pass: on trial, and over the whole run.
_TRIAL_LIMIT, _FINAL_LIMIT = 0.06, 0.15
# The default limit on the search for a stride: in term updates, or in steps if that is more.
_SEARCH_UPDATES, _SEARCH_STEPS = 2e9, 2e4
_DRIFT_SIGMAS = 7.0

_FRUSTRATED = "no state minimises every term, so there is no walk; use measure or ground_state"
_BAD_START = "no state that minimises every term has weight on start; give another, or none"


class WalkMatrix(NamedTuple):
    """`matrix[x, y]` is the probability of a step from x to y, for `G = 1 - beta (H - E0)`."""

    matrix: Any
    beta: float


def walk(
    key: Key,
    hamiltonian: Hamiltonian,
    n: int,
    *,
    start: Any = None,
    literal: bool = False,
    max_updates: float | None = None,
    progress: bool | None = None,
) -> Samples:
    """`n` nearly independent samples of a frustration-free ground state; or `NotConverged`.

    By default each term is replaced by the projector with its ground space, and the terms take
    turns. With `literal`, the steps are those of `walk_matrix`.

    A degenerate ground space splits the strings into classes that no walker leaves. A string of
    bits as `start` picks its class. Without one, up to 18 sites give the projection of |+>.
    So do more if |+> is a ground state; otherwise walkers in different classes raise.
    """
    seed, n = seed_of(key), whole_number(n, "n")
    spaces, n_sites = ground_spaces(stoquastic_form(hamiltonian)[0]), hamiltonian.n_sites
    limit = math.inf if max_updates is None else positive_number(max_updates, "max_updates")
    if n * n_sites > MAX_SAMPLE_BYTES:
        raise TooLarge(f"the samples are past the limit of {MAX_SAMPLE_BYTES:.0e} bits; draw fewer")
    if start is not None and (start := checked_states(start, Topology(n_sites, 0, ()))).ndim > 1:
        raise InvalidInput(f"start must be one string of {n_sites} bits")
    rng, shifts = generator(fork(seed, 0)), np.arange(n_sites)[::-1]
    count = hardware().chains(needed := 128 if n_sites < 1000 else 32, n_sites)
    is_large = n_sites > frustration.ENUMERATED_SITES
    if not spaces or (is_large and start is None and all(map(_holds_plus, spaces))):
        bits = random_bits(rng, n, n_sites) if start is None else np.tile(start, (n, 1))
        return Samples(bits.astype(np.int8), Diagnostics("exact", float(n)))
    if not is_large:
        classes = frustration.classes(n_sites, spaces)
        if not classes.dimension:
            raise InvalidInput(_FRUSTRATED)
        if start is None and classes.dimension > 1:
            strings = rng.choice(1 << n_sites, (n, 1), p=classes.state**2)
            return Samples((strings >> shifts & 1).astype(np.int8), Diagnostics("exact", float(n)))
        home = classes.amplitudes.argmax() if start is None else start.astype(int) @ (1 << shifts)
        if not classes.amplitudes[home]:
            raise InvalidInput(_BAD_START)
        # Half start anywhere in the class and half where its weight is, so no mode goes unseen.
        members = np.flatnonzero(classes.labels == classes.labels[home])
        weights = classes.amplitudes[members] ** 2 + 1 / len(members)
        bits = rng.choice(members, count, p=weights / weights.sum()) >> shifts[:, None] & 1
    elif frustration.has_frustrated_patch(n_sites, spaces):
        raise InvalidInput(_FRUSTRATED)
    elif start is None:
        # Biased starts reach ordered states of both signs, and sectors of any charge.
        bits = rng.random((n_sites, count)) < np.linspace(0, 1, count)
        spaces += _idle_flips(n_sites, spaces)
    else:
        bits = np.tile(start[:, None], count)
    with Runner(limit, progress, "walk") as runner:
        return _Walk(spaces, literal, bits, needed, start is not None, seed, runner).samples(n)


def walk_matrix(hamiltonian: Hamiltonian) -> WalkMatrix:
    """The literal walk's SciPy matrix. Rows of strings with amplitude 0 hold its repairs."""
    from scipy import sparse

    spaces, n_sites = ground_spaces(stoquastic_form(hamiltonian)[0]), hamiltonian.n_sites
    if n_sites > frustration.ENUMERATED_SITES:
        raise TooLarge(f"{n_sites} sites are past the limit of {frustration.ENUMERATED_SITES}")
    if not spaces:
        return WalkMatrix(sparse.eye_array(1 << n_sites, format="csr"), math.inf)
    if not frustration.is_shown_free(n_sites, spaces):
        raise InvalidInput(_FRUSTRATED)
    total = sum(rates(batch)[batch.which].sum() for batch in spaces)
    matrix = sparse.csr_array((1 << n_sites,) * 2)
    for batch in spaces:
        moves = local_moves(batch, literal=True) * rates(batch)[:, None, None] / total
        for sites, which in zip(batch.sites, batch.which, strict=True):
            local, spread = frustration.local_states(n_sites, sites)
            rows = sparse.csr_array(moves[which])[local].tocoo()
            targets = rows.row ^ spread[local[rows.row] ^ rows.col]
            matrix += sparse.csr_array((rows.data, (rows.row, targets)), matrix.shape)
    return WalkMatrix(matrix, float(1 / (2 * total)))


class _Walk:
    """Walkers that lengthen their stride until their draws are nearly independent."""

    def __init__(
        self,
        spaces: list[GroundSpaces],
        literal: bool,
        bits: np.ndarray,
        billed: int,
        has_start: bool,
        seed: Seed,
        runner: Runner,
    ) -> None:
        (n_sites, self.count), rng = bits.shape, generator(fork(seed, 1))
        self.kernel, self.runner = TermMoves.plan(n_sites, spaces, literal), runner
        self.n_sites, self.has_start = n_sites, has_start
        self.pairs = watched_pairs(rng, n_sites, [batch.sites for batch in spaces])
        self.spaces, self.share_charges = spaces, has_start
        self.stride, self.step_cost = 1, billed * self.kernel.updates
        self.run = runner.start(
            Sweeping(self.kernel),
            Chains.of(self.kernel, bits.astype(np.int8)),
            fork(seed, 2),
            Recorder(self.kernel, (Ones(0, n_sites),), n_sites),
            cost=self.step_cost,
        )

    def samples(self, n: int) -> Samples:
        allowance = self.runner.limit
        if allowance == math.inf:
            allowance = max(_SEARCH_UPDATES, _SEARCH_STEPS * self.step_cost)
        n_blocks, last = max(1, -(-n // (DRAWS * self.count))), None
        while self.runner.spent + DRAWS * self.stride * self.step_cost <= allowance:
            last = self._draw(1, n, _TRIAL_LIMIT)
            if last and last.diagnostics.converged:
                self.runner.reserve(n_blocks * DRAWS * self.stride * self.step_cost, "the samples")
                last = self._draw(n_blocks, n, _FINAL_LIMIT)
                if last and last.diagnostics.converged:
                    return last
            self.stride *= 2
        cause = (
            "the gap is small, or the ground space is degenerate and needs start="
            if last or not self.run.steps
            else "they still meet amplitudes of 0, so H may be frustrated, or need start="
        )
        raise NotConverged(
            f"the walkers did not mix within max_updates={allowance:.1e}: {cause}", last
        )

    def _draw(self, n_blocks: int, n: int, limit: float) -> Samples | None:
        """None if a walker met an amplitude of 0, and so was outside the ground state."""
        tally, size = Tally(self.pairs), DRAWS * self.count
        bits, climbs = np.empty((min(n, n_blocks * size), self.n_sites), np.int8), 0.0
        for number in range(n_blocks):
            self.run.change(Partial(_restarted))
            block = self.run.observe(DRAWS, self.stride)
            faults, climbed = self.run.read(_tallies)
            if faults.any():
                if self.has_start:
                    raise InvalidInput(_BAD_START)
                self.share_charges = False  # A repair may change them.
                return None
            tally.add(block)
            rows = bits[number * size : (number + 1) * size]
            rows[:] = block.bits(self.n_sites, len(rows))
            climbs = climbs + climbed.astype(float)
        self._check_charges(block.bits(self.n_sites, self.count))
        verdict = tally.verdict()
        converged = verdict.correlation <= limit
        if converged and limit == _FINAL_LIMIT:
            self._check_drift(np.asarray(climbs), n_blocks * DRAWS * self.stride)
        figures = len(bits) * verdict.ess_per_draw, verdict.r_hat, converged
        details: dict[str, Any] = {"kernel": "walk", "chains": self.count, "stride": self.stride}
        spent = float(self.runner.spent)
        return Samples(bits, Diagnostics("chains", *figures, updates=spent, **details))

    def _check_charges(self, strings: np.ndarray) -> None:
        """No statistic of a few sites can tell classes apart that differ in a long parity."""
        self.share_charges = self.share_charges or share_charges(self.spaces, strings)
        if not self.share_charges:
            raise NotConverged(
                "the walk keeps a charge, such as the number of ones or a parity, and several of "
                "its values may hold a ground state; choose one with start=, or sample "
                "ground_state(H).distribution"
            )

    def _check_drift(self, climbs: np.ndarray, steps: int) -> None:
        """Ratios of one state cancel around loops. Those of frustrated terms climb for ever."""
        noise = _DRIFT_SIGMAS * climbs.std() / math.sqrt(self.count)
        if climbs.mean() > noise + 1e-6 * steps * self.kernel.updates:
            raise InvalidInput(f"the terms' amplitude ratios disagree around loops: {_FRUSTRATED}")


def _restarted(chains: Chains) -> Chains:
    bits, faults, climbs = chains.state
    return chains._replace(state=Trail(bits, 0 * faults, 0 * climbs))


def _tallies(chains: Chains) -> tuple[Array, Array]:
    return chains.state.faults, chains.state.climbs


def _idle_flips(n_sites: int, spaces: list[GroundSpaces]) -> list[GroundSpaces]:
    """Terms -X on the sites that no term holds, where the projection of |+> is |+>."""
    idle = np.setdiff1d(np.arange(n_sites), np.concatenate([b.sites.ravel() for b in spaces]))
    return ground_spaces(Hamiltonian.from_paulis([("X", site, -1) for site in idle], n_sites))


def _holds_plus(batch: GroundSpaces) -> bool:
    """Whether |+> minimises these terms, and so is its own projection."""
    leading = np.take_along_axis(batch.amplitudes, batch.leaders, axis=1)
    return bool(leading.all()) and np.allclose(batch.amplitudes, leading, rtol=1e-9, atol=0)

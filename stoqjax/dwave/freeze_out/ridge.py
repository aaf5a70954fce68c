"""Fitting both beta and the transverse field, by inverting a test of the three statistics.

Heat and a field both raise the energy, so the states that fit lie along a ridge: for each
g = beta * field, the beta with the reads' energy. The other two then pick g. They change as g**2
near 0 and level off towards the ground state, so no error bar from a derivative would hold.
Instead the ridge is traced wherever the reads allow it, and every state near it gets a chi-square.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import interpolate, special

from stoqjax.dwave.freeze_out.matching import Match, Matcher

# Values of g. The first is as good as 0, and the last is past any annealer's A(0) / 2kT.
_RUNGS = np.array([0.05, 1.0, 2.5, 6.0, 15.0])
# The ridge is traced this many errors of the reads to either side, in steps no finer than this.
_REACH, _NEAR = 6.0, 1.5
_WIDEST_STEP, _ROUNDS, _POINTS = 0.08, 4, 200
_OFFSETS = np.linspace(-4, 4, 81)
# A polynomial stands for the noisy matches unless they reject it at this level.
_SMOOTH = 0.05


class Region(NamedTuple):
    """States near the ridge. The last ones are ground states, if the ridge was traced that far."""

    beta: Float[np.ndarray, " states"]
    field: Float[np.ndarray, " states"]
    chi_square: Float[np.ndarray, " states"]

    @property
    def best(self) -> int:
        """Of states that fit equally well, the one with the least field."""
        misfit = np.where(self.beta * self.field <= _RUNGS[-1], self.chi_square, np.inf)
        return int(np.argmax(misfit <= misfit.min() + 1e-4))


def _place(g: np.ndarray | float) -> np.ndarray:
    """From 0 to 1, as g**2 at first and as 1 / g in the end, like the statistics."""
    return 1 - 1 / np.hypot(1, g)


def _strength(place: np.ndarray | float) -> np.ndarray:
    return np.sqrt((1 - np.asarray(place)) ** -2 - 1)


class _Ridge:
    """Matches in the order of their fields. Arrays have one row for each."""

    def __init__(self, matcher: Matcher, matches: list[Match]) -> None:
        matches = sorted(matches, key=lambda match: match.field)
        fields, betas, self._excess, slopes, self._tilts, self._covariance, self.noise = map(
            np.array, zip(*matches, strict=True)
        )
        self.places, self._reads_noise = _place(fields), matcher.noise
        # Unlike beta, these stay finite in the ground state.
        self._levels, self._cooling = np.log(betas * (1 - self.places)), slopes / betas
        self._whitening = np.linalg.inv([match.root() for match in matches])
        self._pulls = np.einsum("kij,kj->ki", self._whitening, self._excess) / matcher.noise**0.5

    def _line(self, values: np.ndarray, at: np.ndarray | float) -> np.ndarray:
        columns = [np.interp(at, self.places, c) for c in values.reshape(len(values), -1).T]
        return np.stack(columns, axis=-1).reshape(np.shape(at) + values.shape[1:])

    def _grid(self) -> np.ndarray:
        steps = np.linspace(0, len(self.places) - 1, _POINTS * len(self.places))
        return np.interp(steps, np.arange(len(self.places)), self.places)

    def guess(self, place: float) -> tuple[float, float]:
        """Of beta and of its slope."""
        beta = float(np.exp(self._line(self._levels, place)) / (1 - place))
        return beta, beta * float(self._line(self._cooling, place))

    def distances(self, place: float, others: np.ndarray) -> np.ndarray:
        """In errors of the reads."""
        steps = self._line(self._pulls, others) - self._line(self._pulls, place)
        return np.linalg.norm(steps, axis=1)

    def span(self, reach: float) -> list[float]:
        """The first and last places within so many errors of the best."""
        squares = (self._line(self._pulls, grid := self._grid()) ** 2).sum(axis=1)
        return grid[squares <= squares.min() + reach**2][[0, -1]].tolist()

    def _smoothed(self) -> tuple[np.ndarray, np.ndarray]:
        """The excesses with less noise, and the share of their own noise that is left."""
        whitening, count = self._whitening / np.sqrt(self.noise)[:, None, None], len(self.places)
        scores = np.einsum("kij,kj->ki", whitening, self._excess).ravel()
        for terms in range(2, min(count, 4)):
            powers = np.vander(self.places - self.places.mean(), terms)
            design = np.einsum("kij,kp->kijp", whitening, powers).reshape(2 * count, -1)
            basis = np.linalg.qr(design)[0]
            fitted = basis @ (basis.T @ scores)
            if special.chdtrc(2 * (count - terms), np.sum((fitted - scores) ** 2)) > _SMOOTH:
                excess = np.linalg.solve(whitening, fitted.reshape(count, 2, 1))[..., 0]
                return excess, (basis**2).reshape(count, -1).sum(axis=1) / 2
        return self._excess, np.ones(count)

    def region(self) -> Region:
        ends = np.isclose(self.places[[0, -1]], _place(_RUNGS[[0, -1]]))
        grid = np.concatenate([[0.0] * int(ends[0]), self._grid(), [1.0] * int(ends[1])])
        excess, shares = self._smoothed()
        excess, levels = (
            interpolate.PchipInterpolator(self.places, values)(grid)
            for values in (excess, self._levels)
        )
        # Axes: the place on the ridge, the statistic, and the step off the ridge in energy.
        noise = (self._reads_noise + self.noise * shares)[:, None, None]
        roots = np.linalg.cholesky(self._line(self._covariance * noise, grid))
        gaps = _OFFSETS * roots[:, :1, :1]
        others = excess[..., None] + self._line(self._tilts, grid)[..., None] * gaps
        pulls = np.linalg.inv(roots) @ np.concatenate([gaps, others], axis=1)
        factors = np.maximum(1 + self._line(self._cooling, grid)[:, None] * gaps[:, 0], 1e-9)
        levels = np.exp(levels)[:, None] * factors
        with np.errstate(divide="ignore"):
            beta = levels / (1 - grid[:, None])
        field = np.sqrt(grid * (2 - grid))[:, None] / levels
        return Region(beta.ravel(), field.ravel(), (pulls**2).sum(axis=1).ravel())


def trace(matcher: Matcher) -> tuple[Region, Match]:
    """Rough matches find the stretch of the ridge that the reads allow, and fine ones cover it.

    The match without a field comes back too.
    """

    def match(place: float, known: list[Match], *, is_rough: bool) -> Match:
        g = float(_strength(place))
        guess = _Ridge(matcher, known).guess(place) if known else None
        beta, slope = guess or (matcher.beta, -1 / matcher.spread**2)
        return matcher.match(lambda _: g, beta, slope, matcher.count(is_rough=is_rough))

    rough: list[Match] = []
    for place in _place(_RUNGS):
        rough.append(match(place, rough, is_rough=True))
        ridge = _Ridge(matcher, rough)
        blur = np.sqrt(1 + ridge.noise.max() / matcher.noise)
        if ridge.span(_REACH * blur)[1] < ridge.places[-1]:
            break
    for _ in range(_ROUNDS):
        best = ridge.span(0)[0]
        if ridge.distances(best, ridge.places).min() < 2 * _NEAR * blur:
            break
        rough.append(match(best, rough, is_rough=True))
        ridge = _Ridge(matcher, rough)

    fine: list[Match] = []
    known, is_cheap = rough, matcher.count(is_rough=False) * matcher.noise > 2
    for _ in range(_ROUNDS):
        low, high = ridge.span(_REACH)
        wanted = [low, high, ridge.span(0)[0], *(ridge.span(_REACH / 2) if is_cheap else ())]
        wanted += [place for place in _place(_RUNGS) if low < place < high]
        before = len(fine)
        for place in wanted:
            done = _place(np.array([found.field for found in fine]))
            # Rough matches blur the first ends, which need only be about right.
            slack = _NEAR * (1.5 if place in (low, high) else 1)
            is_near = (ridge.distances(place, done) < slack) & (np.abs(done - place) < _WIDEST_STEP)
            is_end = np.isclose(place, _place(_RUNGS[[0, -1]])).any()
            if not (np.isclose(done, place) if is_end or len(fine) < 2 else is_near).any():
                fine.append(match(place, known, is_rough=False))
        if len(fine) == before:
            break
        least, most = min(m.field for m in fine), max(m.field for m in fine)
        known = fine + [m for m in rough if not 0.999 * least <= m.field <= 1.001 * most]
        ridge = _Ridge(matcher, known)
    return _Ridge(matcher, fine).region(), rough[0]

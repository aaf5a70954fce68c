"""The parts of a fit: the family of Hamiltonians, the data, and their relation near one point."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from stoqjax.arrays import real_array
from stoqjax.errors import InvalidInput, TooLarge
from stoqjax.quantum import Hamiltonian, Sector
from stoqjax.quantum.observables import Derived, Observable, Operators, Summands, shape_of
from stoqjax.quantum.properties import Property
from stoqjax.quantum.sectors import with_ones
from stoqjax.stats import Estimate

Vector = Float[np.ndarray, " entries"]

MAX_DERIVATIVES = 1 << 18
# Singular values below this share of the largest are rounding.
_CUTOFF = 1e-8


class Family:
    """Hamiltonians by a flat vector of parameters."""

    def __init__(self, model: Callable, start: Any, beta: float | None) -> None:
        if not callable(model):
            raise InvalidInput(
                "model must be a function from parameters to a Hamiltonian, such as "
                "lambda couplings: tfim(graph, 1.0, couplings)"
            )
        self._form: Any = jax.tree.structure(start)
        leaves = jax.tree.leaves(start)
        self.model, self.beta, self._shapes = model, beta, [np.shape(leaf) for leaf in leaves]
        self.start, self._slopes = self.flat(start), jax.jit(jax.jacfwd(self._terms, has_aux=True))
        if not len(self.start) or not np.isfinite(self.start).all():
            raise InvalidInput("start must hold one finite number or more")

    def flat(self, parameters: Any) -> Vector:
        leaves = [np.ravel(real_array(leaf, "start")) for leaf in jax.tree.leaves(parameters)]
        return np.concatenate([np.empty(0), *leaves])

    def tree(self, point: Any) -> Any:
        ends = np.cumsum([math.prod(shape) for shape in self._shapes])
        return self._form.unflatten(
            point[end - math.prod(shape) : end].reshape(shape)[()]
            for end, shape in zip(ends, self._shapes, strict=True)
        )

    def at(self, point: Any) -> Hamiltonian | Sector:
        if not isinstance(found := self.model(self.tree(point)), Hamiltonian | Sector):
            raise InvalidInput(f"model must return a Hamiltonian, not {type(found).__name__}")
        return found

    def _terms(self, point: jax.Array) -> tuple[Any, Hamiltonian]:
        hamiltonian = with_ones(self.at(point), None)[0]
        return tuple(map(jax.numpy.asarray, hamiltonian.matrices)), hamiltonian

    def tangents(self, point: Vector) -> tuple[Operators, Vector, float]:
        """dH for each parameter, in units of its largest entry; those units; and H's own scale."""
        try:
            with jax.enable_x64(True):
                slopes, here = jax.device_get(self._slopes(point))
        except jax.errors.JAXTypeError as error:
            raise InvalidInput(
                "model cannot be traced by JAX: compute its coefficients with jax.numpy, without "
                "Python branches on the parameters"
            ) from error
        units = np.max([np.abs(own).max(axis=(0, 1, 2)) for own in slopes], axis=0)
        if not np.isfinite(units).all() or not units.any():
            raise InvalidInput("the model must change with its parameters, by a finite amount")
        units, summands, fitted = np.where(units > 0, units, 1), [], []
        for sites, matrices, own in zip(here.layout.sites, here.matrices, slopes, strict=True):
            rows, entries = np.nonzero(own.any(axis=(1, 2)))
            fitted.append(matrices[own.any(axis=3)])
            if len(rows):
                scaled = own[rows, :, :, entries] / units[entries, None, None]
                summands.append(Summands(entries, sites[rows], scaled))
        largest = max(float(np.abs(matrices).max()) for matrices in here.matrices)
        least = 0.3 / self.beta if self.beta else 0.3 * (largest or 1.0)
        scale = max(float(np.sqrt(np.mean(np.concatenate(fitted) ** 2))), least)
        return Operators((len(point),), tuple(summands)), units, scale


class Data(NamedTuple):
    """Flat `values`, and `weights` that are the inverses of their errors, or else 1."""

    observables: dict[str, Observable]
    sizes: tuple[int, ...]
    values: Vector
    weights: Vector
    has_errors: bool

    @classmethod
    def of(cls, observables: Any, data: Any, errors: Any, n_sites: int, count: int) -> "Data":
        if not isinstance(observables, Mapping):
            observables, data = {"observable": observables}, {"observable": data}
        if not observables or not isinstance(data, Mapping) or observables.keys() - data.keys():
            raise InvalidInput(f"data must map each of {list(observables)} to its measured values")
        values, doubts = [], []
        for name, one in observables.items():
            if isinstance(one, Property | Derived | Sector | str):
                raise InvalidInput(
                    f"observable {name!r} cannot be fitted; give Hamiltonians, correlations, order "
                    "parameters or functions of the bits"
                )
            shape, given = shape_of(name, one, n_sites), data[name]
            error = errors.get(name) if isinstance(errors, Mapping) else errors
            if isinstance(given, Estimate):
                given, error = given.value, given.error if error is None else error
            values.append(real_array(given, f"the data of {name!r}"))
            if values[-1].shape != shape or not np.isfinite(values[-1]).all():
                raise InvalidInput(f"the data of {name!r} must be finite, and of shape {shape}")
            if error is not None:
                error = real_array(error, f"the errors of {name!r}")
                if error.shape not in ((), shape) or not ((error > 0) & (error < np.inf)).all():
                    raise InvalidInput(
                        f"the errors of {name!r} must be positive: a number, or of shape {shape}"
                    )
                doubts.append(np.broadcast_to(error, shape))
        if 0 < len(doubts) < len(values):
            raise InvalidInput("errors must be given for all observables, or for none")
        flat = np.concatenate(values, axis=None)
        if len(flat) * count > MAX_DERIVATIVES:
            raise TooLarge(
                f"{len(flat):,} data times {count:,} parameters are past the limit of "
                f"{MAX_DERIVATIVES:,}; descend on jax.grad of expectation, which has none"
            )
        weights = 1 / np.concatenate(doubts, axis=None) if doubts else np.ones(len(flat))
        return cls(dict(observables), tuple(v.size for v in values), flat, weights, bool(doubts))

    @property
    def parts(self) -> tuple:
        return tuple(self.observables.values())

    def flat(self, by_name: Mapping[str, Any]) -> Vector:
        return np.concatenate([by_name[name] for name in self.observables], axis=None)


class Linearised:
    """The `matrix` of the values' derivatives at a point, and its least-squares `inverse`.

    A parameter times its `units` is an energy. `blur` is the matrix's relative error, and `of_data`
    what the data's errors make of each parameter.
    """

    def __init__(
        self, point: Vector, found: Estimate, units: Vector, scale: float, weights: Vector
    ) -> None:
        self.point, self.units, self.scale, self._weights = point, units, scale, weights
        slopes, errors = np.asarray(found.value), np.asarray(found.error)
        self.matrix, self._errors = slopes * units[None], errors * units[None]
        self.blur = float(errors.max() / (np.abs(slopes).max() or 1))
        left, sizes, right = np.linalg.svd(weights[:, None] * slopes, full_matrices=False)
        kept = sizes > _CUTOFF * max(sizes[0], weights.min() / scale)
        self._left, self._sizes, self._right = left[:, kept], sizes[kept], right[kept]
        self.rank, self.damping, self.inverse = int(kept.sum()), 0.0, self.with_damping(0.0)
        self.is_determined = np.sum(self._right**2, axis=0) > 1 - 1e-6
        self.of_data = np.linalg.norm(self.inverse / weights[None], axis=1)

    def with_damping(self, damping: float) -> Float[np.ndarray, "parameters data"]:
        gains = self._sizes / (self._sizes**2 + damping)
        inverse = (self._right.T * gains[None]) @ self._left.T
        return inverse * self._weights[None] / self.units[:, None]

    def damped(self, misses: Vector, radius: float) -> Float[np.ndarray, "parameters data"]:
        """The least damped inverse whose step changes no term by more than the radius."""
        pulls, self.damping = self._left.T @ (self._weights * misses) * self._sizes, 0.0
        while np.abs(pulls / (self._sizes**2 + self.damping) @ self._right).max() > radius:
            self.damping = max(1.3 * self.damping, 0.05 * self._sizes[-1] ** 2)
        return self.with_damping(self.damping)

    def of_blur(self, misses: Vector) -> Vector:
        """Where the model misses the data, an error of the matrix moves the best fit."""
        roots = self.inverse / self._weights[None]
        return np.sqrt(
            (roots @ roots.T) ** 2 @ ((self._weights**2 * misses) ** 2 @ self._errors**2)
        )

"""An RBM as a scikit-learn transformer and density estimator."""

import numbers
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Bool, Float, Int8
from scipy import sparse, special

from stoqjax import inference, machines, sampling, training
from stoqjax.arrays import Key, as_bits, positive_number, whole_number
from stoqjax.errors import InvalidInput
from stoqjax.machines.labels import with_labels
from stoqjax.sampling.log_z import row_shares
from stoqjax.stats import Estimate
from stoqjax.training.data.rows import Rows

try:
    from sklearn.base import (
        BaseEstimator,
        ClassNamePrefixFeaturesOutMixin,
        DensityMixin,
        TransformerMixin,
    )
    from sklearn.utils.validation import check_is_fitted, check_random_state, validate_data
except ImportError as error:
    raise ImportError(
        "stoqjax.sklearn needs scikit-learn 1.6 or later; install it with "
        f"`pip install -U scikit-learn`, or with stoqjax's `sklearn` extra ({error})"
    ) from error

__all__ = ["RBM"]

# So many training rows are kept, to show annealing the machine's modes.
_KEPT_ROWS = 2048


class RBM(ClassNamePrefixFeaturesOutMixin, TransformerMixin, DensityMixin, BaseEstimator):
    """A restricted Boltzmann machine with `n_components` hidden nodes, trained by `stoqjax.fit`.

    Rows hold 0/1, -1/+1, booleans or 0/255. Anything else is refused, unless `binarize` gives a
    threshold above which a number is bit 1. `steps`, `batch_size` and `decay` are those of
    `stoqjax.fit`, which chooses whatever is None. `atol` limits the error of log Z, and so that of
    the scores. `verbose` shows progress bars.

    After `fit`, `machine_` is the `stoqjax.RBM`, and `history_` and `settings_` are those of its
    `Fit`. `components_`, `intercept_hidden_` and `intercept_visible_` are as in `BernoulliRBM`.
    """

    def __init__(
        self,
        n_components: int = 256,
        *,
        binarize: float | None = None,
        steps: int | None = None,
        batch_size: int | None = None,
        decay: float | None = None,
        atol: float = 0.1,
        verbose: bool = False,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.n_components = n_components
        self.binarize = binarize
        self.steps = steps
        self.batch_size = batch_size
        self.decay = decay
        self.atol = atol
        self.verbose = verbose
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Train a new machine. `sample_weight` is the `weights` of `stoqjax.fit`."""
        # A fit that fails must not leave the old machine under the new columns' names.
        self.__dict__.pop("machine_", None)
        n_hidden = whole_number(self.n_components, "n_components", 1)
        positive_number(self.atol, "atol")
        bits = self._bits(self._validated(X, reset=True))
        weights = None if sample_weight is None else np.asarray(sample_weight)
        shares = _shares(weights, len(bits))
        seed = _seed(self.random_state)
        random = np.random.RandomState(seed)
        result = training.fit(
            _key(random),
            machines.RBM.init(_key(random), bits.shape[1], n_hidden),
            bits,
            weights=weights,
            steps=self.steps,
            batch_size=self.batch_size,
            decay=self.decay,
            progress=bool(self.verbose),
        )
        rows = Rows(bits, shares).merged()
        self._kept = np.packbits(rows.sample(np.random.default_rng(seed), _KEPT_ROWS).bits, axis=1)
        self._log_z_seed = _seed(random)
        self._log_z: dict[float, Estimate] = {}
        names = tuple(getattr(self, "feature_names_in_", ()))
        machine = jax.tree.map(lambda part: np.asarray(part, float), result.model)
        self.machine_ = with_labels(machine, names if len(set(names)) == len(bits.T) else None)
        self.history_, self.settings_, self.random_state_ = result.history, result.settings, random
        return self

    def transform(self, X: Any) -> Float[np.ndarray, "rows hidden"]:
        """P(hidden node = 1 | row), in float32 for such rows and otherwise in float64."""
        X = self._validated(X)
        with jax.enable_x64(X.dtype != np.float32):
            return inference.features(self.machine_, self._bits(X))

    def score_samples(self, X: Any) -> Float[np.ndarray, " rows"]:
        """The log-probability of each row. All share the error of `log_z`."""
        bits = self._bits(self._validated(X))
        log_z = self.log_z().value
        with jax.enable_x64(True):
            return -np.asarray(inference.free_energy(self.machine_, bits)) - log_z

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The mean log-probability of the rows."""
        scores = self.score_samples(X)
        return float(_shares(sample_weight, len(scores)) @ scores)

    def log_z(self) -> Estimate:
        """log Z within `atol`. It can cost more than training, so it is found on first use."""
        check_is_fitted(self)
        atol = positive_number(self.atol, "atol")
        if atol not in self._log_z:
            key = jax.random.key(self._log_z_seed)
            rows = np.unpackbits(self._kept, axis=1, count=self.n_features_in_)
            self._log_z[atol] = sampling.estimate_log_z(
                key, self.machine_, atol, data=rows, progress=bool(self.verbose)
            )
        return self._log_z[atol]

    def sample(
        self, n_samples: int = 1, random_state: int | np.random.RandomState | None = None
    ) -> Bool[np.ndarray, "rows visible"]:
        """Nearly independent rows. Without a `random_state`, they follow from the estimator's."""
        check_is_fitted(self)
        key = _key(self.random_state_ if random_state is None else random_state)
        count = whole_number(n_samples, "n_samples")
        samples = sampling.sample(key, self.machine_, count, progress=bool(self.verbose))
        return np.asarray(samples.visible, bool)

    def gibbs(self, v: Any) -> Bool[np.ndarray, "rows visible"]:
        """One Gibbs step from each row, through the hidden nodes. A single row may be a vector."""
        is_vector = np.ndim(v) == 1
        bits = self._bits(self._validated(np.asanyarray(v)[None] if is_vector else v))
        chances = inference.features(self.machine_, bits)
        hidden = self.random_state_.uniform(size=chances.shape) < chances
        chances = special.expit(hidden @ self.components_ + self.intercept_visible_)
        visible = self.random_state_.uniform(size=chances.shape) < chances
        return visible[0] if is_vector else visible

    @property
    def components_(self) -> Float[np.ndarray, "hidden visible"]:
        return self._parameter("weights").T

    @property
    def intercept_hidden_(self) -> Float[np.ndarray, " hidden"]:
        return self._parameter("hidden_bias")

    @property
    def intercept_visible_(self) -> Float[np.ndarray, " visible"]:
        return self._parameter("visible_bias")

    @property
    def _n_features_out(self) -> int:
        return self.machine_.n_hidden

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "machine_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _parameter(self, name: str) -> np.ndarray:
        """Read-only, since a change would leave log Z behind."""
        check_is_fitted(self)
        view = np.asarray(getattr(self.machine_, name)).view()
        view.flags.writeable = False
        return view

    def _validated(self, X: Any, reset: bool = False) -> Any:
        if not reset:
            check_is_fitted(self)
        if np.ma.isMaskedArray(X) and np.ma.is_masked(X):
            raise InvalidInput("X has masked entries; drop or fill in the rows with missing values")
        return validate_data(self, X, accept_sparse="csr", reset=reset)

    def _bits(self, X: Any) -> Int8[np.ndarray, "rows visible"]:
        if (threshold := self.binarize) is not None:
            is_number = isinstance(threshold, numbers.Real) and not isinstance(threshold, bool)
            if not (is_number and np.isfinite(threshold)):
                raise InvalidInput(f"binarize must be None or a finite number, not {threshold!r}")
            # Booleans are bits already, so that `sample` and `gibbs` can be fed back.
            if X.dtype != bool:
                X = (X.toarray() if sparse.issparse(X) and threshold < 0 else X) > threshold
        try:
            return as_bits(X, "X")
        except InvalidInput as error:
            raise InvalidInput(f"{error}. Or give RBM a threshold, such as binarize=0.5") from None


def _shares(sample_weight: Any, count: int) -> Float[np.ndarray, " rows"]:
    weights = np.ones(count) if sample_weight is None else sample_weight
    return row_shares(weights, (count,), "sample_weight")


def _seed(random_state: Any) -> int:
    return int(check_random_state(random_state).randint(2**31 - 1))


def _key(random_state: Any) -> Key:
    return jax.random.key(_seed(random_state))

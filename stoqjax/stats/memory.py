"""Whether groups of chains, each with a distribution of its own, have forgotten their starts.

If a chain's means in one round predict those in the next, compared with the other chains of its
group, it has not forgotten. Averaging hides the quick noise, so this shows slow modes even where
they hold little of the variance. Unlike R-hat, it needs only two chains a group.
"""

import numpy as np
from jaxtyping import Bool, Float

# Limits on the correlation between rounds, over all groups and in one group.
_POOLED, _SINGLE = 0.25, 0.5
# The correlation of one slow mode is mostly noise, so a group also passes if the covariance is this
# share of its bits' variance.
_NEGLIGIBLE = 0.02
# A bit that is frozen at both values has a covariance of 1/4 or more.
_FROZEN = 0.2
# Chains also agree by luck, so no group passes while more than this share of the groups fail.
_STRAGGLERS = 0.03

_Means = Float[np.ndarray, "groups chains bits"]
_Groups = Bool[np.ndarray, " groups"]


class Memory:
    """Begins from each chain's means of its bits in a first round."""

    def __init__(self, means: _Means) -> None:
        self._deviations = means - means.mean(axis=1, keepdims=True)
        self._n_groups, self._has_passed = len(means), False

    def has_faded(self, means: _Means, is_valid: Bool[np.ndarray, "groups chains"]) -> _Groups:
        """Takes the means of the next round. A group with a chain that is not valid fails."""
        centres = means.mean(axis=1)
        before, now, scale = self._deviations, means - centres[:, None], 1 / (means.shape[1] - 1)
        of_bits = scale * np.einsum("gcb,gcb->gb", before, now)
        covariance = of_bits.sum(axis=1)
        variance = scale * sum(np.einsum("gcb,gcb->g", part, part) for part in (before, now)) / 2
        negligible = _NEGLIGIBLE * (1 + np.einsum("gb,gb->g", centres, 1 - centres))
        passed = covariance <= np.maximum(_SINGLE * variance, negligible)
        passed &= (of_bits.max(axis=1) < _FROZEN) & is_valid.all(axis=1)
        is_quick = covariance[passed].sum() <= _POOLED * variance[passed].sum()
        self._has_passed |= bool(is_quick and np.sum(~passed) <= _STRAGGLERS * self._n_groups)
        self._deviations = now
        return passed & self._has_passed

    def keep(self, groups: _Groups) -> None:
        """Later rounds hold only these groups."""
        self._deviations = self._deviations[groups]

"""What the runs of one call of `fit` share: the progress bar and the checkpoint."""

from stoqjax.runtime.runner import Runner as Session

__all__ = ["Session"]

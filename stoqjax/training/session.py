"""What the runs of one call of `fit` share: the progress bar and the checkpoint."""

import os
import time
from typing import Any

import jax
import numpy as np

from stoqjax.sampling.journal import Journal


class Session:
    """A resumed call starts from the top, and reads the results of its chunks from the journal."""

    def __init__(
        self, checkpoint: str | os.PathLike | None, save_seconds: float, progress: bool | None
    ) -> None:
        from tqdm.auto import tqdm

        self.journal = None if checkpoint is None else Journal(checkpoint)
        self._save_seconds, self._saved = save_seconds, time.monotonic()
        hidden = None if progress is None else not progress
        self.bar = tqdm(unit=" steps", leave=False, delay=0 if progress else 1, disable=hidden)

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *_: object) -> None:
        self.bar.close()
        if self.journal:
            self.journal.save()

    def announce(self, label: str, steps: int) -> None:
        self.bar.set_description(label, refresh=False)
        self.bar.total = self.bar.n + steps

    def record(self, run: int, request: Any, result: Any, state: Any) -> None:
        if self.journal:
            self.journal.record(run, request, result, [*map(_bytes, jax.tree.leaves(state))])
            if time.monotonic() >= self._saved + self._save_seconds:
                self.journal.save()
                self._saved = time.monotonic()

    def recall(self, run: int, chunk: int, request: Any, state: Any) -> tuple[Any, Any]:
        """A chunk's result, or None; and the state after it if that was kept, else `state`."""
        result, leaves = self.journal.recall(run, chunk, request) if self.journal else (None, None)
        if leaves is None:
            return result, state
        saved = jax.tree.unflatten(jax.tree.structure(state), leaves)
        return result, jax.tree.map(_from_bytes, saved, state)


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _bytes(leaf: Any) -> np.ndarray:
    """Optimisers may hold keys and narrow floats, which the file format has no types for."""
    return np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf).ravel().view(np.uint8)


def _from_bytes(data: np.ndarray, like: Any) -> Any:
    if _is_key(like):
        words: Any = data.view(np.uint32).reshape(*like.shape, -1)
        return jax.random.wrap_key_data(words, impl=jax.random.key_impl(like))
    return data.view(like.dtype).reshape(like.shape)

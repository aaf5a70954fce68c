"""What a sampler on the host has spent on one fit, over all resumptions of its checkpoint."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from stoqjax.runtime import devices
from stoqjax.runtime.checkpoints import Checkpoint

_OPEN: ContextVar["Ledger | None"] = ContextVar("ledger", default=None)


class Ledger:
    """The bill of each payer under each name, such as "qpu_seconds".

    Unlike a result, a bill is not replayed: it stands even if the call that ran it up failed.
    """

    def __init__(self, checkpoint: Checkpoint | None) -> None:
        self._checkpoint = checkpoint
        # The checkpoint holds this very dictionary, so each save has its latest entries.
        self.bills: dict[str, dict[str, float]] = (
            checkpoint.open("ledger").result(dict) if checkpoint else {}
        )

    @staticmethod
    def current() -> "Ledger":
        """That of the fit which is calling its sampler, however the sampler is wrapped."""
        return _OPEN.get() or Ledger(None)

    @contextmanager
    def opened(self) -> Iterator[None]:
        token = _OPEN.set(self)
        try:
            yield
        finally:
            _OPEN.reset(token)

    def enter(self, name: str, payer: str, amount: float) -> None:
        """Written at once, so that a killed process loses no part of its bill."""
        if self.bills.get(name, {}).get(payer, 0.0) == amount:
            return
        self.bills.setdefault(name, {})[payer] = amount
        # Several hosts can only save together, between chunks.
        if self._checkpoint and devices.host_count() == 1:
            self._checkpoint.save()

    def totals(self) -> dict[str, float]:
        return {name: sum(bills.values()) for name, bills in self.bills.items()}

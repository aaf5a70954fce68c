"""The bill of QPU access time, and how long the next job may be."""

from collections.abc import Callable

# A job may outlast its estimate by this factor. Until one of about its length has been timed, the
# solver's timing model is itself in doubt.
_MARGIN, _DOUBT = 1.02, 2.0


class Budget:
    """A job is charged its estimate before it is sent, and stays so until its true cost is known.

    So no timeout, interrupt or error can leave a job uncounted. All times are in seconds.
    `earlier` is what other processes spent of the limit, and `watcher` is told of each change to
    this one's own bill.
    """

    def __init__(self, limit: float) -> None:
        self.limit, self.earlier = limit, 0.0
        self.watcher: Callable[[float], None] = lambda own: None
        self._open: dict[str, float] = {}
        self._settled = self._longest = 0.0
        self._overrun = 1.0

    @property
    def spent(self) -> float:
        return self.earlier + self._settled + self.unconfirmed

    @property
    def unconfirmed(self) -> float:
        return self._overrun * sum(self._open.values())

    @property
    def room(self) -> float:
        """The largest estimate that a further job may have."""
        trusted = _DOUBT * self._longest
        held = sum(each * (_MARGIN if each <= trusted else _DOUBT) for each in self._open.values())
        left = (self.limit - self.earlier - self._settled) / self._overrun - held
        return max(left / _DOUBT, min(left / _MARGIN, trusted))

    def charge(self, job: str, estimate: float) -> None:
        self._open[job] = estimate
        self._report()

    def refund(self, job: str) -> None:
        del self._open[job]
        self._report()

    def settle(self, job: str, cost: float) -> None:
        estimate = self._open.pop(job)
        self._settled, self._longest = self._settled + cost, max(self._longest, estimate)
        if estimate:
            self._overrun = max(self._overrun, cost / estimate)
        self._report()

    def _report(self) -> None:
        self.watcher(float(self._settled + self.unconfirmed))

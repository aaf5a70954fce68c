from stoqjax.runtime.runner import Run


class Chunks:
    """Counts the chunks that runs compute, and raises KeyboardInterrupt after the one at `stop`."""

    def __init__(self, monkeypatch):
        self.count, self.stop = 0, None
        for name in "_run_looped", "_run_queued":
            monkeypatch.setattr(Run, name, self._counted(getattr(Run, name)))

    def _counted(self, compute):
        def counted(run, chunk):
            compute(run, chunk)
            self.count += 1
            if self.count == self.stop:
                raise KeyboardInterrupt

        return counted

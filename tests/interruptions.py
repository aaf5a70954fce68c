from stoqjax.qmc.world_lines.host.teams import Team
from stoqjax.runtime.runner import Run


class Chunks:
    """Counts the chunks that runs compute, and raises KeyboardInterrupt after the one at `stop`."""

    def __init__(self, monkeypatch):
        self.count, self.stop = 0, None
        for owner, name in (Run, "_run_looped"), (Run, "_run_queued"), (Team, "_chunk"):
            monkeypatch.setattr(owner, name, self._counted(getattr(owner, name)))

    def _counted(self, compute):
        def counted(*arguments):
            result = compute(*arguments)
            self.count += 1
            if self.count == self.stop:
                raise KeyboardInterrupt
            return result

        return counted

import pytest

from stoqjax.exact import engine


@pytest.fixture
def compiled(monkeypatch):
    """Sends even the smallest concrete machine to the XLA executor."""
    monkeypatch.setattr(engine, "HOST_WORK", -float("inf"))
